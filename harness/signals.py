"""Signals that end a command. Each one raises `Signalled`, except while signals are put off."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

from harness.errors import Interrupted

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# A dropped terminal and `timeout` send their signal twice, and the second must not cut the
# clean-up short.
_ECHO_S = 1.0


class Signalled(BaseException):
    """Not an Exception, so that no library's catch-all can swallow it."""

    def __init__(self, number: int) -> None:
        self.number = number


@dataclass
class _State:
    raising: bool = False
    number: int | None = None
    heard_at: float = 0.0
    in_one_piece: bool = False
    owed: int | None = None

    def note(self, number: int) -> bool:
        """Return whether the signal is news, and not the echo of the last one."""
        now = time.monotonic()
        if self.number and now - self.heard_at < _ECHO_S:
            return False
        self.number, self.heard_at = number, now
        return True


_state = _State()


def received() -> int | None:
    """The signal that has asked this command to end, if one has."""
    return _state.number


def interruption(number: int, outcome: str = "") -> Interrupted:
    return Interrupted(f"Stopped by {signal.Signals(number).name}. {outcome}".strip(), number)


def raise_on_signals() -> None:
    """From now on, and at once if one came while they were held."""
    for number in _ENDING:
        # `nohup` ignores SIGHUP on purpose.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _handle)
    _state.raising = True
    if _state.number:
        raise Signalled(_state.number)


def hold_signals() -> None:
    """Only note them, so that the result is written whole and the exit code stays its own."""
    _state.raising = False


def ignore_signals() -> None:
    """For the very end: Python drops its handlers while it exits, and a signal would then kill."""
    for number in _ENDING:
        if signal.getsignal(number) is _handle:
            signal.signal(number, signal.SIG_IGN)


@contextmanager
def deferring(ask_to_stop: Callable[[], None]) -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into a request, so that there is time to save or to drain."""

    def defer(number: int, frame: FrameType | None) -> None:
        _state.note(number)
        ask_to_stop()

    before = {
        number: signal.signal(number, defer)
        for number in (signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def in_one_piece() -> Iterator[None]:
    """For short work in the main thread that cannot block. A signal raises when it is done."""
    _state.in_one_piece = True
    try:
        yield
    finally:
        _state.in_one_piece = False
        if number := _state.owed:
            _state.owed = None
            raise Signalled(number)


def _handle(number: int, frame: FrameType | None) -> None:
    # Ctrl-C is a person who will not wait, so it is never an echo of another signal.
    impatient = number == signal.SIGINT != _state.number
    if (_state.note(number) or impatient) and _state.raising:
        if not _state.in_one_piece:
            raise Signalled(number)
        _state.owed = number
