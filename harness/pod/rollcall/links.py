"""The roll call and its links as the supervisor uses them: plain calls from its main thread."""

import asyncio
import math
import threading
from collections import Counter
from collections.abc import Coroutine
from types import TracebackType
from typing import Any, TypeVar

from harness.config.job import JobConfig
from harness.config.schema import PreflightConfig
from harness.errors import HarnessError
from harness.findings import Finding
from harness.placement import Placement
from harness.pod.rollcall.member import Member
from harness.pod.rollcall.messages import JSON, Announce, Vote, encode
from harness.pod.rollcall.profile import Profile, make_profile
from harness.pod.rollcall.session import Session

T = TypeVar("T")


def roll_call(
    config: JobConfig,
    placement: Placement,
    environment: dict[str, Any],
    failure: HarnessError | None,
) -> "PodLinks":
    """Meet the other hosts, or raise `RollCallError` with the same message as they do.

    A host whose own preflight ended in `failure` attends too, so that the others learn why.
    """
    profile = make_profile(config, placement, environment, failure)
    return PodLinks(config.preflight, placement, profile)


class PodLinks:
    """A host's connection to the rest of the pod, from the roll call to the end of the run."""

    findings: list[Finding]

    def __init__(self, config: PreflightConfig, placement: Placement, profile: Profile) -> None:
        self._rounds: Counter[str] = Counter()
        self._member: Member | None = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name="pod-links", daemon=True)
        self._thread.start()
        try:
            self._call(self._attend(config, placement, profile))
        except BaseException:
            self._stop()
            raise

    def announce(self, topic: str, value: JSON) -> None:
        """Tell all hosts. On return `announced(topic)` has a value here: this or an earlier one."""
        self._call(self._session.announce(Announce(topic=topic, value=value)))

    def announced(self, topic: str) -> JSON | None:
        """The first value that any host announced under `topic`. Does not block."""
        return self._session.topics.get(topic)

    def check(self) -> None:
        """Raise `HostLost` if a host vanished without closing its links. Does not block."""
        self._session.check()

    def elect(
        self, round_name: str, key: list[float], value: JSON, timeout: float
    ) -> tuple[int, JSON]:
        """Wait for every host's call, and give all the index and value of the smallest key.

        Ties go to the lowest index. A name may be used again. Raises `HostLost` if a host is gone,
        or `DeadlineError` once any host has waited for its `timeout`.
        """
        if any(map(math.isnan, key)):
            raise ValueError(f"The key of '{round_name}' cannot be ordered: {key}")
        repeat = self._rounds[round_name]
        vote = Vote(name=round_name, repeat=repeat, key=key, value=value, timeout_s=timeout)
        encode(vote)  # a value that cannot be sent must not use up the round
        self._rounds[round_name] += 1
        return self._call(self._session.elect(vote))

    def close(self) -> None:
        """Leave in good order. Once host 0 has left, the others no longer hear each other."""
        self._close(None)

    def __enter__(self) -> "PodLinks":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # Nobody was told of a bug or an unhandled signal, so to the others this host is lost.
        expected = error is None or isinstance(error, HarnessError)
        self._close(None if expected else "a signal or an unexpected error ended its supervisor")

    def _close(self, abrupt_cause: str | None) -> None:
        if self._thread.is_alive():
            try:
                self._call(self._leave(abrupt_cause))
            finally:
                self._stop()

    async def _attend(
        self, config: PreflightConfig, placement: Placement, profile: Profile
    ) -> None:
        self._member = Member(config, placement, profile)
        link, self.findings = await self._member.attend()
        self._session = Session(placement, link)

    async def _leave(self, abrupt_cause: str | None) -> None:
        await self._session.leave(abrupt_cause)
        if self._member and self._member.hosting:
            await self._member.hosting

    def _call(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def _stop(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def _serve(self) -> None:
        self._loop.run_forever()
        self._loop.run_until_complete(self._cancel_all())
        self._loop.close()

    async def _cancel_all(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if self._member and self._member.link:
            self._member.link.abort()
        # Transports close their sockets on the loop's next turn.
        await asyncio.sleep(0)
