"""The one exchange between hosts: host 0 gathers a value from each, and sends a decision back.

A round is one such exchange. All pass through host 0, so all hosts hear them in one order.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter, ValidationError

from harness.pod.rollcall.link import CLOSE_S, MALFORMED, Link, LinkDown
from harness.pod.rollcall.messages import Bye, Contribution, Decision, Reduction, encode

# The round in which host 0 announces the first host to vanish, as its index and the cause.
LOST = "lost"


@dataclass
class _Round:
    awaited: set[int]
    op: Reduction = "all"
    parts: dict[int, Contribution] = field(default_factory=dict)
    timers: list[asyncio.TimerHandle] = field(default_factory=list)
    # The timeout that ended the round, if one did.
    expired_s: float | None = None
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    def end(self, expired_s: float | None = None) -> None:
        self.expired_s = expired_s
        self.ended.set()
        while self.timers:
            self.timers.pop().cancel()


class Coordinator:
    """Host 0's end of the exchange. It decides "first" and "min" rounds by itself."""

    def __init__(self, links: dict[int, Link]) -> None:
        self._links = links
        self._left: set[int] = set()
        self._rounds: dict[str, _Round] = defaultdict(lambda: _Round(set(links)))
        self._reductions: list[asyncio.Task[None]] = []
        self._listeners = {index: asyncio.create_task(self._listen(index)) for index in links}

    async def gather(self, name: str, kind: Any) -> dict[int, Any]:
        """The values of an "all" round, by host. A host without a valid one is disconnected."""
        round_, values, adapter = self._rounds[name], {}, TypeAdapter(kind)
        await round_.ended.wait()
        for index, link in sorted(self._links.items()):
            if part := round_.parts.get(index):
                with suppress(ValidationError):
                    values[index] = adapter.validate_python(part.value)
            if index not in values:
                late = f"it did not answer within {round_.expired_s or 0:g} s"
                link.abort(MALFORMED if part else late)
                await link.closed.wait()
        return values

    def scatter(self, name: str, value_for: Callable[[int], Any]) -> None:
        for index, link in self._links.items():
            link.send(Decision(name=name, value=value_for(index)))

    def broadcast(self, name: str, value: Any) -> None:
        line = encode(Decision(name=name, value=value))
        for link in self._links.values():
            link.send_encoded(line)

    async def serve(self) -> None:
        """Until host 0 has left, and all that was said before that has been passed on."""
        await self._listeners[0]
        for link in self._links.values():
            link.send(Bye())
        await asyncio.wait(self._listeners.values(), timeout=CLOSE_S)

    async def _listen(self, index: int) -> None:
        link = self._links[index]
        try:
            while not isinstance(message := await link.receive(), Bye):
                if isinstance(message, Contribution):
                    self._collect(index, message)
            cause = message.cause
        except LinkDown as down:
            cause = str(down)
        if cause:
            self._collect(index, Contribution(name=LOST, op="first", value=[index, cause]))
        self._left.add(index)
        for round_ in self._rounds.values():
            self._end_if_ready(round_)
        if 0 not in self._left:
            link.finish()

    def _collect(self, index: int, part: Contribution) -> None:
        round_ = self._rounds[part.name]
        if round_.ended.is_set():
            return
        if not round_.parts and part.op != "all":
            self._reductions.append(asyncio.create_task(self._reduce(part.name, round_)))
        round_.op, round_.parts[index] = part.op, part
        round_.awaited.discard(index)
        loop = asyncio.get_running_loop()
        round_.timers.append(loop.call_later(part.timeout_s, round_.end, part.timeout_s))
        self._end_if_ready(round_)

    def _end_if_ready(self, round_: _Round) -> None:
        spoilt = round_.op == "min" and round_.awaited & self._left
        ready = round_.op == "first" or spoilt or round_.awaited <= self._left
        if ready and not round_.ended.is_set():
            round_.end()

    async def _reduce(self, name: str, round_: _Round) -> None:
        await round_.ended.wait()
        parts, round_.parts = round_.parts, {}
        if round_.op == "first":
            self.broadcast(name, parts.popitem()[1].value)
        elif round_.awaited:
            missing = sorted(round_.awaited & self._left or round_.awaited)
            self.broadcast(name, {"missing": missing, "expired_s": round_.expired_s})
        else:
            winner = min(parts, key=lambda index: (parts[index].key, index))
            self.broadcast(name, {"winner": winner, "value": parts[winner].value})


class Client:
    """Every host's end of the exchange, host 0's too. Only the background thread changes it."""

    def __init__(self, link: Link) -> None:
        # By the name of their round.
        self.decisions: dict[str, Any] = {}
        self.link = link
        self._said_bye = False
        self._news = asyncio.Event()
        self._listener = asyncio.create_task(self._listen())

    async def exchange(self, part: Contribution, patience_s: float) -> None:
        """Send `part`, and wait for its round to be in `decisions`, unless it never can be."""
        if part.name not in self.decisions and not self._said_bye:
            self.link.send(part)

        async def wait() -> None:
            endings = {part.name, LOST} if part.op == "min" else {part.name}
            while not (endings & self.decisions.keys() or self._listener.done()):
                self._news.clear()
                await self._news.wait()

        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(wait(), patience_s)

    async def leave(self, cause: str) -> None:
        self._say_bye(cause)
        await asyncio.wait([self._listener], timeout=2 * CLOSE_S)

    async def _listen(self) -> None:
        try:
            while True:
                match message := await self.link.receive():
                    case Decision():
                        self.decisions.setdefault(message.name, message.value)
                    case Bye():
                        self._say_bye()
                self._news.set()
        except LinkDown as down:
            if not self._said_bye:
                self.decisions.setdefault(LOST, [0, str(down)])
        finally:
            self._news.set()

    def _say_bye(self, cause: str = "") -> None:
        if not self._said_bye:
            self._said_bye = True
            self.link.send(Bye(cause=cause))
