"""One queue for several servers, in Redis.

Each server plays two parts. As a `SharedQueue` it puts its clients' sequences and reads their
results, and since it keeps every token, it can put again whatever Redis loses. As a `Taker` it
runs anyone's sequences on its own engine.
"""

import asyncio
import hashlib
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import count
from pathlib import Path

from redis.exceptions import RedisError

from harness.config.serve import ServeConfig
from harness.console import say, warn
from harness.serving.front.dispatcher import Dispatcher
from harness.serving.front.queues.base import full
from harness.serving.front.queues.streams import Result, Streams
from harness.serving.front.queues.taker import Taker
from harness.serving.front.request import Model, ServingError
from harness.serving.front.sequence import Sequence

_RETRY_S = 0.25
# Open requests wait for Redis for this many of `serve.claim_s`.
_PATIENCE_CLAIMS = 6
_OUTAGE = (RedisError, OSError)


def queue_name(model: Model) -> str:
    """Servers share work only if they would give the same answers."""
    traits = (Path(model.name).name, model.dtype, model.quantize, model.context, model.vocabulary)
    return hashlib.sha256(repr(traits).encode()).hexdigest()[:12]


class SharedQueue:
    def __init__(self, config: ServeConfig, model: Model, dispatcher: Dispatcher) -> None:
        self.capacity = config.max_waiting
        self.trouble: str | None = None
        self._streams = Streams(str(config.queue), queue_name(model), config.claim_s)
        self._taker = Taker(self._streams, dispatcher, config.claim_s / 4)
        self._claim_s = config.claim_s
        self._troubled_at = self._checked_at = 0.0
        self._tickets = count(1)
        self._open: dict[int, Sequence] = {}
        # Of the open tickets that are known to have reached Redis.
        self._entries: dict[int, str] = {}
        self._unplaced: set[int] = set()
        self._unwanted: asyncio.Queue[str] = asyncio.Queue()

    async def put(self, sequences: list[Sequence]) -> None:
        if self.trouble:
            raise ServingError(503, self.trouble)
        # A client that leaves now must not leave entries that nobody knows of.
        if refusal := await asyncio.shield(self._admit(sequences)):
            raise refusal

    def cancel(self, sequence: Sequence) -> None:
        sequence.done = True
        for ticket in [ticket for ticket, other in self._open.items() if other is sequence]:
            self._close(ticket)

    async def run(self) -> None:
        turns = (self._read_results, self._remove_unwanted, self._taker.take, self._taker.report)
        tasks = [asyncio.create_task(self._repeat(turn)) for turn in turns]
        try:
            await asyncio.gather(*tasks)
        finally:
            # redis-py can swallow a cancellation that arrives together with a reply.
            while running := [task for task in tasks if task.cancel()]:
                await asyncio.wait(running, timeout=_RETRY_S)
            with suppress(*_OUTAGE):
                await self._streams.leave()
            await self._streams.close()

    async def _repeat(self, turn: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                await turn()
            except _OUTAGE as error:
                self._note_outage(error)
                await asyncio.sleep(_RETRY_S)

    def _note_outage(self, error: Exception) -> str:
        if not self.trouble:
            self._troubled_at = time.monotonic()
            warn(f"Redis failed: {error}\nNew requests get 503 until it is back.")
        self.trouble = "The shared queue, in Redis, cannot be reached. Try again shortly."
        if time.monotonic() - self._troubled_at > _PATIENCE_CLAIMS * self._claim_s:
            for ticket in list(self._open):
                if sequence := self._close(ticket):
                    sequence.fail(self.trouble)
        return self.trouble

    async def _admit(self, sequences: list[Sequence]) -> ServingError | None:
        tickets = [self._register(sequence) for sequence in sequences]
        try:
            waiting = await self._place(tickets, self.capacity)
            refusal = None if waiting is None else full(waiting, self.capacity)
        except _OUTAGE as error:
            refusal = ServingError(503, self._note_outage(error))
        for ticket in tickets if refusal else ():
            self._close(ticket)
        return refusal

    def _register(self, sequence: Sequence) -> int:
        ticket = next(self._tickets)
        if not sequence.done:
            self._open[ticket] = sequence
        return ticket

    async def _place(self, tickets: list[int], most: int = 0) -> int | None:
        """How many are waiting, if there was no room."""
        tickets = [ticket for ticket in tickets if ticket in self._open]
        entries = await self._streams.put([self._open[t].remainder(t) for t in tickets], most)
        if isinstance(entries, int):
            return entries
        for ticket, entry in zip(tickets, entries, strict=True):
            if ticket in self._open:
                self._entries[ticket] = entry
            else:
                self._unwanted.put_nowait(entry)
        return None

    def _close(self, ticket: int) -> Sequence | None:
        if entry := self._entries.pop(ticket, None):
            self._unwanted.put_nowait(entry)
        return self._open.pop(ticket, None)

    def _start_over(self, ticket: int) -> None:
        """From the last token and under a new ticket, so that stragglers are passed over."""
        if sequence := self._close(ticket):
            self._unplaced.add(self._register(sequence))

    async def _read_results(self) -> None:
        if self.trouble or time.monotonic() - self._checked_at > self._claim_s / 4:
            await self._find_lost()
        if self._unplaced:
            tickets, self._unplaced = sorted(self._unplaced), set()
            try:
                await self._place(tickets)
            except _OUTAGE:
                for ticket in tickets:
                    self._start_over(ticket)
                raise
        self._deliver(await self._streams.results(wait=True))

    async def _find_lost(self) -> None:
        self._checked_at = time.monotonic()
        await self._streams.keep_alive()
        entries = dict(self._entries)
        missing = await self._streams.missing(list(entries.values()))
        # An entry also goes when its sequence ends, so its last results are read first.
        self._deliver(await self._streams.results(wait=False))
        for ticket, entry in entries.items():
            if entry in missing:
                self._start_over(ticket)
        if self.trouble:
            self.trouble = None
            say("Redis is back.")

    def _deliver(self, results: list[Result]) -> None:
        for result in results:
            if (sequence := self._open.get(result.ticket)) is None:
                continue
            if result.at != len(sequence.generated):
                self._start_over(result.ticket)
                continue
            if result.update.finish:
                self._entries.pop(result.ticket, None)
                del self._open[result.ticket]
            sequence.record(result.update)

    async def _remove_unwanted(self) -> None:
        await self._streams.remove([await self._unwanted.get()])
