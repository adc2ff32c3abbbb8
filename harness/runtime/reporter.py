"""A rank's line to the supervisor."""

import select
from typing import Any

from harness.runtime.channel import Channel, Message


class Reporter:
    def __init__(self, channel: Channel, rank: int | None) -> None:
        self._channel = channel
        self.rank = rank
        self.phase = "startup"
        self.step: int | None = None

    def send(self, kind: str, **fields: Any) -> None:
        self._channel.send(kind, rank=self.rank, **fields)

    def orders(self, wait_s: float = 0) -> list[Message]:
        """What the supervisor has sent to this rank."""
        if not select.select([self._channel.connection], [], [], wait_s)[0]:
            return []
        return self._channel.receive() or []

    def at(self, phase: str, step: int | None = None) -> None:
        """The heartbeat. The phase chooses the deadline, and both go into any failure."""
        self.phase, self.step = phase, step or self.step
        self.send("at", phase=phase, step=self.step)

    def note(self, text: str, warning: bool = False) -> None:
        self.send("note", text=text, warning=warning)

    def metrics(self, values: dict[str, Any], group: str | None = None) -> None:
        """For result.json. With a group they are TensorBoard scalars too."""
        self.send("metrics", values=values, group=group)
