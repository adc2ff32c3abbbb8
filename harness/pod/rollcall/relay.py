"""Host 0's part after the roll call. All news passes here, so all hosts hear it in one order."""

import asyncio

from harness.placement import Placement
from harness.pod.rollcall.link import CLOSE_S, Link, LinkDown
from harness.pod.rollcall.messages import Announce, Bye, Lost, Message, Outcome, Vote, encode
from harness.pod.rollcall.names import host_labels

Round = tuple[str, int]


class Relay:
    def __init__(self, placement: Placement, links: dict[int, Link]) -> None:
        self._placement = placement
        self._links = links
        self._left: set[int] = set()
        self._topics: set[str] = set()
        self._votes: dict[Round, dict[int, Vote]] = {}
        self._timers: dict[Round, list[asyncio.TimerHandle]] = {}
        self._settled: set[Round] = set()
        self._someone_lost = False

    async def serve(self) -> None:
        """Until host 0 has left, and all that was said before that has been passed on."""
        listeners = {index: asyncio.create_task(self._listen(index)) for index in self._links}
        await listeners[0]
        self._broadcast(Bye())
        await asyncio.wait(listeners.values(), timeout=CLOSE_S)
        await asyncio.gather(*(link.close() for link in self._links.values()))

    async def _listen(self, index: int) -> None:
        link = self._links[index]
        try:
            while not isinstance(message := await link.receive(), Bye):
                if isinstance(message, Announce) and message.topic not in self._topics:
                    self._topics.add(message.topic)
                    self._broadcast(message)
                elif isinstance(message, Vote):
                    self._count(index, message)
                elif isinstance(message, Lost):
                    self._lose(index, message.cause)
        except LinkDown as down:
            self._lose(index, str(down))
        self._left.add(index)
        for round_ in list(self._votes):
            self._settle_if_left(round_)
        if 0 not in self._left:
            link.finish()

    def _lose(self, index: int, cause: str) -> None:
        if not self._someone_lost:
            self._someone_lost = True
            self._broadcast(Lost(index=index, cause=cause))

    def _count(self, index: int, vote: Vote) -> None:
        round_ = vote.name, vote.repeat
        if round_ in self._settled:
            return
        votes = self._votes.setdefault(round_, {})
        votes[index] = vote
        timer = asyncio.get_running_loop().call_later(vote.timeout_s, self._expire, round_, vote)
        self._timers.setdefault(round_, []).append(timer)
        if len(votes) < len(self._links):
            self._settle_if_left(round_)
            return
        winner = min(votes, key=lambda host: (votes[host].key, host))
        self._settle(
            Outcome(name=vote.name, repeat=vote.repeat, index=winner, value=votes[winner].value)
        )

    def _settle_if_left(self, round_: Round) -> None:
        # After a loss, the hosts that wait have been told of that instead.
        if not self._someone_lost and (left := sorted(self._left - self._votes[round_].keys())):
            name, repeat = round_
            problem = left_early(self._placement, left, name)
            self._settle(
                Outcome(name=name, repeat=repeat, index=left[0], status="left", problem=problem)
            )

    def _expire(self, round_: Round, vote: Vote) -> None:
        late = sorted(self._links.keys() - self._votes[round_].keys())
        problem = came_late(self._placement, late, vote)
        self._settle(
            Outcome(
                name=vote.name, repeat=vote.repeat, index=late[0], status="late", problem=problem
            )
        )

    def _settle(self, outcome: Outcome) -> None:
        round_ = outcome.name, outcome.repeat
        self._settled.add(round_)
        del self._votes[round_]
        for timer in self._timers.pop(round_):
            timer.cancel()
        self._broadcast(outcome)

    def _broadcast(self, message: Message) -> None:
        line = encode(message)
        for link in self._links.values():
            link.send_encoded(line)


def left_early(placement: Placement, hosts: list[int], round_name: str) -> str:
    return f"{host_labels(placement, hosts)} left the job before '{round_name}'. Its log says why."


def came_late(placement: Placement, hosts: list[int], vote: Vote) -> str:
    labels = host_labels(placement, hosts)
    return f"{labels} did not reach '{vote.name}' within {vote.timeout_s:g} s of the other hosts."
