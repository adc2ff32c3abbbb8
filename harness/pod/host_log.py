"""The local copy of what one host prints."""

from collections import deque
from contextlib import suppress
from pathlib import Path

from harness.console import relay
from harness.redact import redact

# A line this long is written out unfinished.
_LONGEST_LINE = 1 << 20


class HostLog:
    def __init__(self, path: Path, shown: bool) -> None:
        self.path = path
        # Bytes taken so far, which is where a new connection goes on.
        self.offset = 0
        self.last_lines: deque[str] = deque(maxlen=12)
        self._shown = shown
        self._partial = b""
        with suppress(OSError):
            path.write_bytes(b"")

    def add(self, data: bytes) -> None:
        """Whole lines only, because half a secret cannot be recognised."""
        self.offset += len(data)
        data = self._partial + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if len(data) - end > _LONGEST_LINE:
            end = len(data)
        self._partial = data[end:]
        text = redact(data[:end].decode(errors="replace"))
        self.last_lines.extend(line[:500] for line in text.splitlines() if line.strip())
        # Neither a full disk nor a closed terminal may cost us the job.
        with suppress(OSError), self.path.open("ab") as file:
            file.write(text.encode())
        if self._shown:
            with suppress(OSError):
                relay("stdout", text)

    def finish(self) -> None:
        if self._partial:
            self.add(b"\n")
