"""Host 0's side of the roll call: questions to the hosts that came, and one verdict for all."""

import asyncio
from contextlib import suppress

from harness.config.schema import PreflightConfig
from harness.findings import Finding
from harness.placement import Placement
from harness.pod.rollcall import agreement, ports
from harness.pod.rollcall.door import Door
from harness.pod.rollcall.link import LinkDown, MessageT
from harness.pod.rollcall.messages import (
    Describe,
    Description,
    Dial,
    Dialled,
    Facts,
    Listen,
    Listening,
    Message,
    Verdict,
)
from harness.pod.rollcall.names import host_label, host_labels
from harness.pod.rollcall.profile import JOB_VARIABLE
from harness.preflight.report import apply_skips

CHECK = "mesh.roll_call"
WHY = "A slice runs only when all of its hosts do."
_ANSWER_S = 30.0
_SHOWN_FAILURES = 3

Judged = tuple[Finding, int | None]


class Convener:
    def __init__(self, config: PreflightConfig, placement: Placement, door: Door) -> None:
        self._config = config
        self._placement = placement
        self._door = door
        self._seats = dict(sorted(door.seats.items()))

    async def verdict(self) -> Verdict:
        failures = await self._failures()
        agreed = await self._agreement()
        reached = await self._ports(ready=not (failures or self._door.absent() or self._gone()))
        judged = [self._attendance(failures), agreed, reached]
        culprit = next((index for _, index in judged if index is not None), None)
        return Verdict(
            findings=[finding for finding, _ in judged],
            culprit=None if culprit is None else host_label(self._placement, culprit),
        )

    async def _failures(self) -> dict[str, list[int]]:
        """Hosts whose own preflight failed, by message."""
        failed = [index for index, seat in self._seats.items() if seat.hello.failed]
        answers = await asyncio.gather(*(self._describe(index, "failure") for index in failed))
        failures: dict[str, list[int]] = {}
        for index, facts in zip(failed, answers, strict=True):
            _, message = facts.get("failure", ("", "Its own log says why."))
            failures.setdefault(message, []).append(index)
        return failures

    async def _agreement(self) -> Judged:
        if self._skips(agreement.CHECK):
            return Finding(agreement.CHECK, "skip", "Listed in preflight.skip."), None
        gone = self._gone()
        hellos = {index: seat.hello for index, seat in self._seats.items() if index not in gone}
        if len(hellos) < 2:
            return Finding(agreement.CHECK, "skip", "There is no host to compare with."), None
        return await agreement.judge_agreement(self._placement, hellos, self._describe)

    async def _ports(self, ready: bool) -> Judged:
        if self._skips(ports.CHECK):
            return Finding(ports.CHECK, "skip", "Listed in preflight.skip."), None
        count = self._placement.host_count
        if ready:
            listening = await self._ask_all(dict.fromkeys(self._seats, Listen()), Listening)
            if len(listening) == count:
                orders: dict[int, Message] = {
                    index: Dial(ports={p: listening[p].ports for p in ports.peers_of(index, count)})
                    for index in self._seats
                }
                dialled = await self._ask_all(orders, Dialled)
                if len(dialled) == count and not self._gone():
                    return ports.judge_ports(self._placement, listening, dialled)
        return Finding(ports.CHECK, "skip", "Not every host was ready to be dialled."), None

    def _attendance(self, failures: dict[str, list[int]]) -> Judged:
        problems, fixes = [], []
        for message, hosts in list(failures.items())[:_SHOWN_FAILURES]:
            problems.append(f"The preflight failed on {self._labels(hosts)}:\n{message}")
        failed = [index for hosts in failures.values() for index in hosts]
        if rest := [i for hosts in list(failures.values())[_SHOWN_FAILURES:] for i in hosts]:
            problems.append(f"It failed for other reasons on {self._labels(rest)}.")
        if failed:
            fixes.append(f"Mend {self._labels(sorted(failed))}, and start all hosts again.")
        if gone := self._gone():
            cause = self._seats[gone[0]].link.cause
            problems.append(f"{self._labels(gone)} vanished during the roll call: {cause}.")
            fixes.append(f"The log of {self._labels(gone[:1])} may say why. Start all hosts again.")
        if absent := self._door.absent():
            problems.append(self._absence(absent))
            fixes.append(
                "Start the same command on every host, as `pod` does. If it is running there, "
                f"allow TCP port {self._config.roll_call_port} to host 0, or raise "
                "preflight.roll_call_s."
            )
        if not problems:
            return Finding(CHECK, "ok", f"All {len(self._seats):,} hosts answered."), None
        finding = Finding(CHECK, "fail", "\n".join(problems), WHY, " ".join(fixes))
        return finding, [*failed, *gone, *absent][0]

    def _absence(self, absent: list[int]) -> str:
        wait = self._config.roll_call_s
        text = f"{self._labels(absent)} did not answer the roll call within {wait:g} s."
        if foreign := [index for index in absent if index in self._door.foreign]:
            text += (
                f" A caller that claimed to be host {foreign[0]} was turned away, because its "
                f"{JOB_VARIABLE} or its list of hosts is another."
            )
        if self._door.contested:
            text += f" Two callers claimed to be host {min(self._door.contested)}."
        return text

    def _skips(self, check: str) -> bool:
        return apply_skips([Finding(check, "ok", "")], self._config.skip)[0].status == "skip"

    def _gone(self) -> list[int]:
        return [index for index, seat in self._seats.items() if seat.link.closed.is_set()]

    def _labels(self, indices: list[int]) -> str:
        return host_labels(self._placement, indices)

    async def _describe(self, index: int, aspect: str) -> Facts:
        answers = await self._ask_all({index: Describe(aspect=aspect)}, Description)
        return answers[index].facts if answers else {}

    async def _ask_all(
        self, questions: dict[int, Message], kind: type[MessageT]
    ) -> dict[int, MessageT]:
        """A host that does not answer is left out, and counts as gone from then on."""
        answers = {}

        async def ask(index: int) -> None:
            link = self._seats[index].link
            link.send(questions[index])
            with suppress(LinkDown):
                answers[index] = await link.expect(kind, _ANSWER_S)

        await asyncio.gather(*map(ask, questions))
        return dict(sorted(answers.items()))
