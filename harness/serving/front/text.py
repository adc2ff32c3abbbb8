"""From tokens to text, a piece at a time: whole characters only, and stop strings."""

from pathlib import Path

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from harness.errors import InputError


def load_tokenizer(folder: str) -> Tokenizer:
    path = Path(folder, "tokenizer.json")
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{path} is not a usable tokenizer: {error}. Fetch it again.") from error
    # A tokenizer that was saved after training may still cut and pad to that run's length.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def token_text(tokenizer: Tokenizer, token: int) -> str:
    """Decode one token alone, so a part of a character reads U+FFFD."""
    return tokenizer.decode([token], skip_special_tokens=False)


class Decoder:
    """The pieces that `add` and `flush` return add up to the text of all the tokens."""

    def __init__(self, tokenizer: Tokenizer, skip_special: bool = True) -> None:
        self._tokenizer = tokenizer
        self._skip_special = skip_special
        self._stream = DecodeStream(skip_special_tokens=skip_special)
        self._ids: list[int] = []
        self._given = 0

    def add(self, token: int) -> str:
        """Return a token's new text, which is empty while a character is incomplete."""
        self._ids.append(token)
        piece = self._stream.step(self._tokenizer, token) or ""
        self._given += len(piece)
        return piece

    def flush(self) -> str:
        """Return the bytes of a character that was never completed, as U+FFFD."""
        return self._tokenizer.decode(self._ids, self._skip_special)[self._given :]


class StopFilter:
    """Passes text on up to the first stop string, holding back what may be the start of one."""

    def __init__(self, stops: list[str], keep: bool) -> None:
        self._stops = [stop for stop in stops if stop]
        self._keep = keep
        self._held = ""
        self.stopped = False

    def add(self, piece: str, last: bool = False) -> str:
        text, given = self._held + piece, len(self._held) if self._keep else 0
        # The stop that is complete first, so that the cut does not depend on where tokens end.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.stopped = True
            end, start = min(found)
            return text[given : end if self._keep else start]
        safe = len(text) if last else self._first_possible_start(text)
        self._held = text[safe:]
        return piece if self._keep else text[:safe]

    def _first_possible_start(self, text: str) -> int:
        for start in range(len(text)):
            tail = text[start:]
            if any(stop.startswith(tail) for stop in self._stops):
                return start
        return len(text)
