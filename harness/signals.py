"""Signals that end a command."""

import signal
from types import FrameType
from typing import NoReturn

from harness.errors import Interrupted


class Signalled(BaseException):
    """Not an Exception, so that no library's catch-all can swallow it."""

    def __init__(self, number: int) -> None:
        self.number = number


def interruption(number: int, outcome: str = "") -> Interrupted:
    return Interrupted(f"Stopped by {signal.Signals(number).name}. {outcome}".strip(), number)


def raise_on_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # `nohup` ignores SIGHUP on purpose.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _raise)


def _raise(number: int, frame: FrameType | None) -> NoReturn:
    raise Signalled(number)
