"""Runs sequences from the shared queue on this server's engine, and reports their tokens."""

import asyncio
import time
from contextlib import suppress
from functools import partial

from harness.serving.front.dispatcher import Dispatcher
from harness.serving.front.queues.streams import Result, Streams, Work
from harness.serving.front.sequence import Sequence
from harness.serving.wire import Update


class Taker:
    def __init__(self, streams: Streams, dispatcher: Dispatcher, beat_s: float) -> None:
        self._streams = streams
        self._dispatcher = dispatcher
        self._beat_s = beat_s
        self._claimed_at = self._renewed_at = 0.0
        self._held: dict[str, tuple[Work, Sequence]] = {}
        self._outbox: list[tuple[Work, Result | None]] = []
        self._has_results, self._has_room = asyncio.Event(), asyncio.Event()
        dispatcher.on_change = self._has_room.set

    async def take(self) -> None:
        """Only as much as there are free slots, so that the rest goes to whoever is free first."""
        while not self._dispatcher.ready or len(self._dispatcher) >= self._dispatcher.slots:
            self._has_room.clear()
            await self._has_room.wait()
        room, taken = self._dispatcher.slots - len(self._dispatcher), []
        if time.monotonic() - self._claimed_at > self._beat_s:
            self._claimed_at = time.monotonic()
            await self._streams.keep_alive()
            taken = await self._streams.claim(room)
        for work in taken or await self._streams.take(room):
            self._drop(work.entry)
            sequence = Sequence(work.order, partial(self._collect, work))
            self._held[work.entry] = (work, sequence)
            self._dispatcher.add(sequence)

    async def report(self) -> None:
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._has_results.wait(), self._beat_s)
        self._has_results.clear()
        reports, self._outbox = self._outbox, []
        if time.monotonic() - self._renewed_at >= self._beat_s:
            self._renewed_at = time.monotonic()
            reports += [(work, None) for work, _ in self._held.values()]
        # If the report fails, Redis may or may not have it. Whoever claims the work goes by Redis.
        lost = [work.entry for work, _ in reports]
        try:
            lost = await self._streams.report(reports) if reports else []
        finally:
            for entry in lost:
                self._drop(entry)

    def _collect(self, work: Work, update: Update) -> None:
        _, sequence = self._held.pop(work.entry) if update.finish else self._held[work.entry]
        at = len(sequence.generated) - len(update.tokens)
        self._outbox.append((work, Result(ticket=work.order.id, at=at, update=update)))
        self._has_results.set()

    def _drop(self, entry: str) -> None:
        self._outbox = [report for report in self._outbox if report[0].entry != entry]
        if held := self._held.pop(entry, None):
            self._dispatcher.cancel(held[1])
