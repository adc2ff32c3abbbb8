"""One request to a host's agent, through the transport's process."""

import json
import os
import selectors
import signal
import subprocess
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.pod import agent
from harness.pod.transport import Host, cannot_start

# gcloud may first have to spread its key, and tries for a minute by itself.
CONNECT_S = 180.0
SILENCE_S = 10 * agent.BEAT_S
_POLL_S = 0.1
_SOURCE = Path(agent.__file__).read_text()
_MARK = agent.MARK.encode()

Reply = dict[str, Any]


class Dropped(Exception):
    """The connection ended before the answer did. The text is what the transport said."""


def ask(
    host: Host, request: dict[str, Any], give_up: Callable[[], bool]
) -> Generator[Reply, None, None]:
    """The agent's replies, up to and including the last. Raises `Dropped` or `agent.Refused`."""
    # The call comes last, so a program that arrives in part does nothing. Nor does a transport
    # that runs its command again by itself, as gcloud does: it has no input left.
    program = f"{_SOURCE}\nserve({json.dumps(request)!a})\n".encode()
    try:
        process = subprocess.Popen(
            host.command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            # Ctrl-C at the terminal must not cut the connections that carry the order to stop.
            start_new_session=True,
        )
    except OSError as error:
        raise cannot_start(host.command, error) from error
    with process:
        try:
            yield from _replies(process, program, give_up)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


def _replies(
    process: "subprocess.Popen[bytes]", program: bytes, give_up: Callable[[], bool]
) -> Iterator[Reply]:
    chatter: deque[str] = deque(maxlen=6)
    deadline = time.monotonic() + CONNECT_S
    for line in _lines(process, program):
        if line is None:
            if give_up() or time.monotonic() > deadline:
                raise Dropped("\n".join(chatter) or "It did not answer.")
        elif line.startswith(_MARK):
            deadline = time.monotonic() + SILENCE_S
            try:
                reply = json.loads(line.removeprefix(_MARK))
            except ValueError:
                break
            if "refused" in reply:
                raise agent.Refused(reply["refused"])
            yield reply
            if "done" in reply:
                return
        elif line.strip():
            chatter.append(line.decode(errors="replace").strip()[:500])
    raise Dropped("\n".join(chatter) or "The connection closed without a word.")


def _lines(process: "subprocess.Popen[bytes]", program: bytes) -> Iterator[bytes | None]:
    """Whole lines of both outputs while `program` is fed in, and None after every wait."""
    assert process.stdin and process.stdout and process.stderr
    unsent = memoryview(program)
    partial = {process.stdout.fileno(): b"", process.stderr.fileno(): b""}
    os.set_blocking(process.stdin.fileno(), False)
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdin, selectors.EVENT_WRITE)
        for descriptor in partial:
            selector.register(descriptor, selectors.EVENT_READ)
        while partial:
            for key, _ in selector.select(_POLL_S):
                if key.fileobj is process.stdin:
                    try:
                        unsent = unsent[os.write(key.fd, unsent) :]
                    except BrokenPipeError:
                        unsent = unsent[:0]
                    if not unsent:
                        selector.unregister(process.stdin)
                        process.stdin.close()
                elif data := os.read(key.fd, agent.CHUNK_BYTES):
                    *lines, partial[key.fd] = (partial[key.fd] + data).split(b"\n")
                    yield from lines
                else:
                    selector.unregister(key.fd)
                    yield partial.pop(key.fd)
            yield None
