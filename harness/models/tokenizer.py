"""A model's tokenizer, put together from its files as transformers does it."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from harness.errors import InputError
from harness.models.weights.config import read_json

_WHOLE, _VOCABULARY, _MERGES = "tokenizer.json", "vocab.json", "merges.txt"
_WAY_OUT = (
    f"transformers writes a {_WHOLE} with "
    "AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)."
)
_NAMED = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "mask_token")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# The classes that split a text as GPT-2 does. vocab.json and merges.txt do not say how to.
_LIKE_GPT2 = ("GPT2Tokenizer", "CodeGenTokenizer")


def load_tokenizer(folder: Path | str) -> Tokenizer:
    """Load the tokenizer, which adds the start token if `add_special_tokens` is set."""
    folder = Path(folder)
    whole = (folder / _WHOLE).exists()
    if not whole and not ((folder / _VOCABULARY).exists() and (folder / _MERGES).exists()):
        raise InputError(f"{folder} has no {_WHOLE}, nor {_VOCABULARY} and {_MERGES}. {_WAY_OUT}")
    settings = read_tokenizer_settings(folder)
    try:
        return _from_whole(folder, settings) if whole else _from_merges(folder, settings)
    except InputError:
        raise
    except Exception as error:  # the library raises nothing narrower
        files = folder / _WHOLE if whole else f"{folder / _VOCABULARY} with {_MERGES}"
        raise InputError(f"{files} cannot be loaded: {error}. {_WAY_OUT}") from error


def read_tokenizer_settings(folder: Path) -> dict[str, Any]:
    """Read tokenizer_config.json, and the file in which older models name their special tokens."""
    settings = _read_if_there(folder / "tokenizer_config.json")
    if "added_tokens_decoder" in settings:
        return settings
    return settings | _read_if_there(folder / "special_tokens_map.json")


def named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """Return the text of `bos_token`, `eos_token` and the like."""
    texts = {name: _content(settings.get(name)) for name in _NAMED}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _read_if_there(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _class_name(settings: dict[str, Any], default: str = "") -> str:
    return str(settings.get("tokenizer_class") or default).removesuffix("Fast")


def _from_whole(folder: Path, settings: dict[str, Any]) -> Tokenizer:
    tokenizer = Tokenizer.from_str((folder / _WHOLE).read_text("utf-8-sig"))
    # A tokenizer that was saved after training may still cut and pad to that run's length.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if _class_name(settings) == "LlamaTokenizer" and tokenizer.pre_tokenizer is None:
        # Llama 2's file puts a space after every special token, and before a text that has one.
        scheme = "always" if settings.get("legacy") else "first"
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(
            prepend_scheme="never" if settings.get("add_prefix_space") is False else scheme,
            split=False,
        )
    return tokenizer


def _from_merges(folder: Path, settings: dict[str, Any]) -> Tokenizer:
    if (name := _class_name(settings, _LIKE_GPT2[0])) not in _LIKE_GPT2:
        raise InputError(f"{folder} has no {_WHOLE}, which a {name:.60} needs. {_WAY_OUT}")
    lines = (folder / _MERGES).read_text("utf-8-sig").split("\n")
    merges = [tuple(line.split()) for line in lines if line.strip() and line[:8] != "#version"]
    tokenizer = Tokenizer(models.BPE(read_json(folder / _VOCABULARY), merges))
    spaced = bool(settings.get("add_prefix_space"))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=spaced)
    tokenizer.decoder = decoders.ByteLevel()
    named = dict.fromkeys(_NAMED[:3], "<|endoftext|>") | named_tokens(settings)
    _add_tokens(tokenizer, folder, settings, list(named.values()))
    if settings.get("add_bos_token"):
        start = tokenizer.token_to_id(named["bos_token"])
        tokenizer.post_processor = processors.TemplateProcessing(
            single=["start", "$A"],
            special_tokens=[{"id": "start", "ids": [start], "tokens": [named["bos_token"]]}],
        )
    return tokenizer


def _add_tokens(
    tokenizer: Tokenizer, folder: Path, settings: dict[str, Any], named: list[str]
) -> None:
    """Add tokens in the order of their ids, since each new one takes the next id."""
    special = [*named, *map(_content, settings.get("additional_special_tokens") or [])]
    older = _read_if_there(folder / "added_tokens.json")
    added = {number: {"content": text} for text, number in older.items()}
    added |= {int(key): token for key, token in settings.get("added_tokens_decoder", {}).items()}
    listed = [token for _, token in sorted(added.items())]
    known = {token["content"] for token in listed}
    for token in listed + [{"content": text} for text in special if text not in known]:
        flags = {flag: token[flag] for flag in _FLAGS if flag in token}
        flags["special"] = flags.get("special") or token["content"] in special
        tokenizer.add_tokens([AddedToken(token["content"], **flags)])
