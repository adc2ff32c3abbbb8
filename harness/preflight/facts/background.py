"""Slow look-ups side by side, each given up at its deadline."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Generic, TypeVar

T = TypeVar("T")


class Background(Generic[T]):
    """A daemon thread, because an executor would wait at exit for a resolver that hangs."""

    def __init__(self, work: Callable[[], T], seconds: float, late: T) -> None:
        self._future: Future[T] = Future()
        self._deadline = time.monotonic() + seconds
        self._late = late
        threading.Thread(target=self._run, args=(work,), daemon=True).start()

    def result(self) -> T:
        done, _ = wait([self._future], max(0, self._deadline - time.monotonic()))
        return self._future.result() if done else self._late

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._future.set_result(work())
        except Exception as error:
            self._future.set_exception(error)
