"""Every host's side of the roll call: find host 0, answer its questions, hear the verdict."""

import asyncio
import socket

from harness.config.schema import PreflightConfig
from harness.console import say
from harness.findings import Finding
from harness.placement import Placement
from harness.pod.rollcall import messages
from harness.pod.rollcall.convener import CHECK, WHY, Convener
from harness.pod.rollcall.door import Door
from harness.pod.rollcall.errors import RollCallError
from harness.pod.rollcall.link import (
    CONNECT_S,
    DIAL_ERRORS,
    Link,
    LinkDown,
    describe,
    listening_socket,
)
from harness.pod.rollcall.names import host_label
from harness.pod.rollcall.ports import MeshPorts
from harness.pod.rollcall.profile import JOB_VARIABLE, Profile
from harness.pod.rollcall.relay import Relay

_RETRY_S = (0.02, 0.5)
_QUIET_S = 2.0


class Member:
    def __init__(self, config: PreflightConfig, placement: Placement, profile: Profile) -> None:
        self._config = config
        self._placement = placement
        self._profile = profile
        self._loop = asyncio.get_running_loop()
        self._started = self._loop.time()
        self._deadline = self._started + config.roll_call_s
        self._host_0 = host_label(placement, 0)
        self._awaited = ""
        self._pause = _RETRY_S[0]
        self.link: Link | None = None
        # Host 0's work for the others. It ends some time after `link` has said goodbye.
        self.hosting: asyncio.Task[None] | None = None

    async def attend(self) -> tuple[Link, list[Finding]]:
        link = await (self._dial() if self._placement.host_index else self._convene())
        mesh = MeshPorts(self._placement, self._profile.job)
        try:
            verdict = await self._answer(link, mesh)
        except LinkDown as down:
            if self.hosting:
                await self.hosting
            raise self._error(
                f"{self._host_0} vanished during the roll call: {down}.",
                f"The log of {self._host_0} may say why. Start all hosts again.",
            ) from None
        finally:
            mesh.release()
        if verdict.culprit:
            if self.hosting:
                await self.hosting
            raise RollCallError(verdict.findings, verdict.culprit)
        return link, verdict.findings

    async def _answer(self, link: Link, mesh: MeshPorts) -> messages.Verdict:
        while True:
            match message := await link.receive():
                case messages.Verdict():
                    return message
                case messages.Describe():
                    link.send(messages.Description(facts=self._profile.describe(message.aspect)))
                case messages.Listen():
                    link.send(await mesh.listen())
                case messages.Dial():
                    link.send(await mesh.dial(message.ports))
                case messages.Waiting():
                    self._tell(message.hosts, message.left_s)
                case messages.TurnedAway():
                    raise self._duplicate()

    async def _dial(self) -> Link:
        port, cause = self._config.roll_call_port, "timed out"
        while (left := self._deadline - self._loop.time()) > 0:
            try:
                return await asyncio.wait_for(self._knock(), min(max(left, 1), 2 * CONNECT_S))
            except DIAL_ERRORS as error:
                cause = describe(error)
            except LinkDown as down:
                cause = str(down)
            if self.link:
                self.link.abort()
            await self._wait_for(self._host_0)
        raise self._error(
            f"{self._host_0} did not answer the roll call on port {port} within "
            f"{self._config.roll_call_s:g} s: {cause}.",
            "Start the same command on every host, as `pod` does. If it is running there, "
            f"allow TCP port {port} to host 0, or raise preflight.roll_call_s.",
        )

    async def _knock(self) -> Link:
        address = self._placement.hosts[0], self._config.roll_call_port
        _, link = await self._loop.create_connection(Link, *address)
        self._introduce(link)
        try:
            answer = await link.receive()
        except LinkDown:
            answer = None
        if isinstance(answer, messages.Waiting):
            self._tell(answer.hosts, answer.left_s)
            return link
        if not isinstance(answer, messages.TurnedAway):
            raise LinkDown("what listens there is not this roll call")
        if answer.reason == "duplicate":
            raise self._duplicate()
        # The other job may yet make way for ours.
        raise LinkDown(f"the job there has another {JOB_VARIABLE} or list of hosts")

    async def _convene(self) -> Link:
        port = self._config.roll_call_port
        while True:
            try:
                listener = listening_socket(self._placement.hosts[0], port)
                break
            except OSError as error:
                if self._loop.time() > self._deadline:
                    raise self._error(
                        f"{self._host_0} cannot open port {port} for the roll call: "
                        f"{describe(error)}.",
                        "End the program that holds it (`ss -ltnp` names it), or give every host "
                        "another preflight.roll_call_port.",
                    ) from error
                await self._wait_for(f"port {port} ({describe(error)})")
        ours, theirs = socket.socketpair()
        self.hosting = asyncio.create_task(self._host(listener, theirs))
        _, link = await self._loop.create_connection(Link, sock=ours)
        self._introduce(link)
        return link

    async def _host(self, listener: socket.socket, own_end: socket.socket) -> None:
        door = Door(self._placement, self._profile, self._deadline)
        try:
            with listener:
                await door.gather(listener, own_end)
            verdict = await Convener(self._config, self._placement, door).verdict()
            links = {index: seat.link for index, seat in door.seats.items()}
            for link in links.values():
                link.send(verdict)
            if verdict.culprit:
                await asyncio.gather(*(link.close() for link in links.values()))
            else:
                await Relay(self._placement, links).serve()
        finally:
            for seat in door.seats.values():
                seat.link.abort()

    def _introduce(self, link: Link) -> None:
        self.link = link
        hello = messages.Hello(
            job=self._profile.job,
            index=self._placement.host_index,
            waited_s=self._loop.time() - self._started,
            failed=self._profile.failure is not None,
            digests=self._profile.digests,
        )
        link.send(hello)

    async def _wait_for(self, what: str) -> None:
        now = self._loop.time()
        if self._profile.failure is not None or now - self._started > _QUIET_S:
            self._tell(what, self._deadline - now)
        await asyncio.sleep(self._pause)
        self._pause = min(2 * self._pause, _RETRY_S[1])

    def _tell(self, awaited: str, left_s: float) -> None:
        if awaited and awaited != self._awaited:
            self._awaited = awaited
            text = f"Roll call: waiting up to {max(left_s, 1):.0f} s for {awaited}"
            if self._profile.failure is not None:
                text += ", so that every host learns of this failure. Ctrl-C ends the wait"
            say(f"{text}.")

    def _duplicate(self) -> RollCallError:
        label = host_label(self._placement, self._placement.host_index)
        return self._error(
            f"Another process answered the roll call as {label}, and this one gave way.",
            "Give each host its own index, and start the command once on each.",
            label,
        )

    def _error(self, found: str, fix: str, host: str = "") -> RollCallError:
        return RollCallError([Finding(CHECK, "fail", found, WHY, fix)], host or self._host_0)
