"""What hosts say to each other: one JSON object to a line, checked on arrival."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from harness.findings import Finding

# A caller gets this much until it has shown that it belongs to the job.
HELLO_BYTES = 4096
# Holds 16,000 characters of any text, however JSON escapes them.
MESSAGE_BYTES = 256 * 1024

JSON = Any
HostIndex = Annotated[int, Field(ge=0, lt=2**20)]
Port = Annotated[int, Field(ge=1, le=65535)]
# Name -> digest of the value, and the value as it may be shown.
Facts = dict[str, tuple[str, str]]


class BadMessage(Exception):
    """The other end does not speak this protocol."""


class Message(BaseModel):
    # Unknown fields are ignored, so that another version gets as far as being told that it differs.
    model_config = ConfigDict(frozen=True, defer_build=True)


class Ping(Message):
    pass


# The roll call, in order.


class Hello(Message):
    job: str
    index: HostIndex
    waited_s: float
    failed: bool
    digests: dict[str, str]


class TurnedAway(Message):
    reason: Literal["other job", "duplicate"]


class Waiting(Message):
    """Admits a host, and later repeats who is still awaited."""

    hosts: str
    left_s: float


class Describe(Message):
    """Asks for what is behind a digest, or with `failure` for the preflight's message."""

    aspect: str


class Description(Message):
    facts: Facts


class Listen(Message):
    pass


class Listening(Message):
    ports: list[Port]
    # Port -> why it could not be opened.
    unusable: dict[Port, str]


class Dial(Message):
    ports: dict[HostIndex, list[Port]]


class Dialled(Message):
    # Host, port and cause.
    failures: list[tuple[HostIndex, Port, str]]


class Verdict(Message):
    findings: list[Finding]
    # The host at fault, if the roll call failed.
    culprit: str | None


# During the run.


class Announce(Message):
    topic: str
    value: JSON


class Vote(Message):
    name: str
    # How often this host has used the name before.
    repeat: int
    key: list[float]
    value: JSON
    timeout_s: float


class Outcome(Message):
    name: str
    repeat: int
    # The winner, or else the first host that did not vote.
    index: HostIndex
    value: JSON = None
    status: Literal["elected", "late", "left"] = "elected"
    problem: str = ""


class Lost(Message):
    index: HostIndex
    cause: str


class Bye(Message):
    """The sender has no more to say. Sent by host 0, it asks for the same in return."""


_KINDS = {kind.__name__: kind for kind in Message.__subclasses__()}


def encode(message: Message) -> bytes:
    keys = {"roll_call": type(message).__name__, **message.model_dump()}
    line = json.dumps(keys, separators=(",", ":")).encode()
    if len(line) > MESSAGE_BYTES:
        raise ValueError(f"A message between hosts holds {MESSAGE_BYTES} bytes, not {len(line)}.")
    return line + b"\n"


def decode(line: bytes) -> Message:
    try:
        keys = json.loads(line)
        return _KINDS[keys["roll_call"]].model_validate(keys)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise BadMessage from error
