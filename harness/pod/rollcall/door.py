"""Host 0's port: admits the hosts of this job, and keeps everyone else from mattering."""

import asyncio
import resource
import socket
from contextlib import suppress
from dataclasses import dataclass

from harness.placement import Placement
from harness.pod.rollcall.link import CONNECT_S, Link, LinkDown
from harness.pod.rollcall.messages import (
    HELLO_BYTES,
    MESSAGE_BYTES,
    Hello,
    TurnedAway,
    Waiting,
)
from harness.pod.rollcall.names import host_labels
from harness.pod.rollcall.profile import Profile

_STRANGERS = 128
_REMIND_S = (2.0, 15.0)
# Without a job id, a host that differs may be left over from an earlier start. Its successor
# gets this long to take its place.
SUCCESSOR_S = 2.0


@dataclass(frozen=True)
class Seat:
    link: Link
    hello: Hello
    # On host 0's clock, so that the hosts' clocks need not agree.
    started: float


class Door:
    def __init__(self, placement: Placement, profile: Profile, deadline: float) -> None:
        self.seats: dict[int, Seat] = {}
        # Indices that a host of another job claimed, and that two hosts of this one did.
        self.foreign: set[int] = set()
        self.contested: set[int] = set()
        self._placement = placement
        self._profile = profile
        self._deadline = deadline
        self._loop = asyncio.get_running_loop()
        self._strangers: dict[Link, asyncio.Task[None]] = {}
        self._full = asyncio.Event()
        self._open = True

    def absent(self) -> list[int]:
        return [index for index in range(self._placement.host_count) if index not in self.seats]

    async def gather(self, listener: socket.socket, own_end: socket.socket) -> None:
        """Until every host has answered, or the deadline. The port is free again afterwards."""
        _allow_open_files(4 * (self._placement.host_count + _STRANGERS))
        await self._loop.connect_accepted_socket(self._new_link, own_end)
        # Host 0 takes its own seat before anyone else can.
        await asyncio.gather(*self._strangers.values())
        server = await self._loop.create_server(
            self._new_link, sock=listener, backlog=max(self._placement.host_count, _STRANGERS)
        )
        try:
            pause = _REMIND_S[0]
            while not self._full.is_set() and (left := self._deadline - self._loop.time()) > 0:
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._full.wait(), min(pause, left))
                if not self._full.is_set() and pause < left:
                    waiting = self._waiting()
                    for seat in self.seats.values():
                        seat.link.send(waiting)
                pause = _REMIND_S[1]
            doubtful = not all(self._fits(seat) for seat in self.seats.values())
            if self._full.is_set() and doubtful and not self._profile.has_job_id:
                await asyncio.sleep(SUCCESSOR_S)
        finally:
            self._open = False
            server.close()
            for link in self._strangers:
                link.abort()

    def _new_link(self) -> Link:
        return Link(HELLO_BYTES, self._greet)

    def _greet(self, link: Link) -> None:
        if not self._open:
            link.abort()
            return
        # The oldest makes room. If that was one of ours, it dials again.
        if len(self._strangers) >= self._placement.host_count + _STRANGERS:
            oldest = next(iter(self._strangers))
            oldest.abort()
            del self._strangers[oldest]
        self._strangers[link] = self._loop.create_task(self._admit(link))

    async def _admit(self, link: Link) -> None:
        try:
            hello = await link.expect(Hello, CONNECT_S)
            loser = self._seat(Seat(link, hello, self._loop.time() - hello.waited_s))
            if loser is not link:
                self._strangers.pop(link, None)
            if loser:
                await loser.close()
        except LinkDown:
            pass
        finally:
            self._strangers.pop(link, None)

    def _seat(self, seat: Seat) -> Link | None:
        """Returns the link that has no seat now, if there is one."""
        index, count = seat.hello.index, self._placement.host_count
        if not self._open:
            return seat.link
        if seat.hello.job != self._profile.job or index >= count:
            self.foreign.add(min(index, count))
            seat.link.send(TurnedAway(reason="other job"))
            return seat.link
        loser = self.seats.get(index)
        if loser and not loser.link.closed.is_set():
            self.contested.add(index)
            if index == 0 or (self._fits(loser), loser.started) > (self._fits(seat), seat.started):
                seat.link.send(TurnedAway(reason="duplicate"))
                return seat.link
            loser.link.send(TurnedAway(reason="duplicate"))
        seat.link.limit = MESSAGE_BYTES
        self.seats[index] = seat
        if len(self.seats) == count:
            self._full.set()
        # Naming the absent takes a pass over all hosts, so only a host that must tell its user now
        # gets the names.
        seat.link.send(self._waiting() if seat.hello.failed else Waiting(hosts="", left_s=0))
        return loser.link if loser else None

    def _fits(self, seat: Seat) -> bool:
        hello = seat.hello
        return hello.digests == self._profile.digests and not seat.link.closed.is_set()

    def _waiting(self) -> Waiting:
        hosts = host_labels(self._placement, self.absent())
        return Waiting(hosts=hosts, left_s=self._deadline - self._loop.time())


def _allow_open_files(count: int) -> None:
    """The usual soft limit of 1,024 is too low for the largest pods."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(count, hard), hard))
