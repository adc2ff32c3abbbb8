"""What a host has heard since the roll call. The background thread alone changes it."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from harness.errors import DeadlineError
from harness.placement import Placement
from harness.pod.rollcall.errors import HostLost
from harness.pod.rollcall.link import CLOSE_S, Link, LinkDown
from harness.pod.rollcall.messages import JSON, Announce, Bye, Lost, Outcome, Vote
from harness.pod.rollcall.names import host_label
from harness.pod.rollcall.relay import Round, came_late, left_early

_ECHO_S = 2.0


class Session:
    def __init__(self, placement: Placement, link: Link) -> None:
        self.topics: dict[str, JSON] = {}
        self._placement = placement
        self._link = link
        self._lost: Lost | None = None
        self._outcomes: dict[Round, Outcome] = {}
        self._said_bye = False
        self._news = asyncio.Event()
        self._listener = asyncio.create_task(self._listen())

    def check(self) -> None:
        if self._lost:
            host = host_label(self._placement, self._lost.index)
            raise HostLost(
                f"{host} was lost: {self._lost.cause}. Look at its log, and at whether the "
                "machine was pre-empted, ran out of memory or lost its network.",
                host=host,
            )

    async def announce(self, news: Announce) -> None:
        # Host 0 decides which value is first. If it does not, this host still hears itself.
        if news.topic not in self.topics:
            self._send(news)
            await self._until(lambda: news.topic in self.topics, _ECHO_S)
            self.topics.setdefault(news.topic, news.value)

    async def elect(self, vote: Vote) -> tuple[int, JSON]:
        round_ = vote.name, vote.repeat
        self._send(vote)
        await self._until(
            lambda: round_ in self._outcomes or self._lost is not None, vote.timeout_s + CLOSE_S
        )
        outcome = self._outcomes.pop(round_, None)
        if outcome is None:
            self.check()
            host = host_label(self._placement, 0)
            if self._listener.done():
                raise HostLost(left_early(self._placement, [0], vote.name), host=host)
            raise DeadlineError(came_late(self._placement, [0], vote), host=host)
        if outcome.status != "elected":
            kind = HostLost if outcome.status == "left" else DeadlineError
            raise kind(outcome.problem, host=host_label(self._placement, outcome.index))
        return outcome.index, outcome.value

    async def leave(self, abrupt_cause: str | None) -> None:
        if abrupt_cause:
            self._send(Lost(index=self._placement.host_index, cause=abrupt_cause))
        self._say_bye()
        await self._until(lambda: False, 2 * CLOSE_S)

    async def _listen(self) -> None:
        try:
            while True:
                match message := await self._link.receive():
                    case Announce():
                        self.topics.setdefault(message.topic, message.value)
                    case Outcome():
                        self._outcomes[message.name, message.repeat] = message
                    case Lost():
                        self._lost = self._lost or message
                    case Bye():
                        self._say_bye()
                self._news.set()
        except LinkDown as down:
            if not self._said_bye:
                self._lost = self._lost or Lost(index=0, cause=str(down))
        finally:
            self._news.set()

    def _send(self, message: Announce | Vote | Lost | Bye) -> None:
        if not self._said_bye:
            self._link.send(message)

    def _say_bye(self) -> None:
        self._send(Bye())
        self._said_bye = True

    async def _until(self, condition: Callable[[], bool], timeout_s: float) -> None:
        """Returns also when the time is up, or when nothing more can be heard."""

        async def wait() -> None:
            while not (condition() or self._listener.done()):
                self._news.clear()
                await self._news.wait()

        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(wait(), timeout_s)
