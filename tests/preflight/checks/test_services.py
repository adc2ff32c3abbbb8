import socketserver
import threading

import pytest

from harness.errors import ConfigError
from harness.preflight.facts.services import parse_services


@pytest.fixture
def redis(machine):
    """The port of a server that speaks as much of Redis's protocol as AUTH and PING need."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            allowed = False
            while header := self.rfile.readline():
                lines = [self.rfile.readline().strip() for _ in range(2 * int(header[1:]))]
                command, *arguments = lines[1::2]
                if command == b"AUTH":
                    allowed = arguments[-1] == b"s3cr/t"
                    self.wfile.write(b"+OK\r\n" if allowed else b"-WRONGPASS %s\r\n" % lines[-1])
                else:
                    self.wfile.write(b"+PONG\r\n" if allowed else b"-NOAUTH required\r\n")

    server = machine.enter_context(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    machine.callback(server.shutdown)
    return server.server_address[1]


def test_every_outcome_is_told_apart(machine, redis):
    # A name with an empty label fails before any resolver is asked.
    expected = {
        f"127.0.0.1:{machine.listener()}": ("ok", "answers"),
        f"http://me:hunter2@127.0.0.1:{machine.closed_port()}/?key=hunter2": ("fail", "refused"),
        f"127.0.0.1:{machine.black_hole()}": ("fail", "timed out"),
        "a..b:80": ("fail", "unresolved"),
        f"redis://:s3cr%2Ft@127.0.0.1:{redis}/0": ("ok", "answers PING"),
        f"redis://me:hunter2@127.0.0.1:{redis}": ("fail", "AUTH gets WRONGPASS"),
        f"redis://127.0.0.1:{redis}": ("fail", "PING gets NOAUTH"),
        f"redis://127.0.0.1:{machine.listener()}": ("fail", "timed out"),
    }
    verdict = machine.examine({"preflight.services": list(expected)})

    findings = [finding for finding in verdict.findings if finding.id == "services.reachable"]
    failures_first = sorted(expected.values(), key=lambda outcome: outcome[0])
    for finding, (status, words) in zip(findings, failures_first, strict=True):
        assert (finding.status, words in finding.found) == (status, True), finding
    assert "hunter2" not in str(findings)
    assert "s3cr" not in str(findings)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("redis://localhost", "redis://localhost:6379"),
        ("HTTPS://[::1]/health", "https://[::1]:443"),
        (" grpc://127.0.0.1:8470 ", "grpc://127.0.0.1:8470"),
    ],
)
def test_forms(text, shown):
    assert str(parse_services([text])[0]) == shown


@pytest.mark.parametrize(
    "text",
    ["localhost", "localhost:0", "localhost:http", "redis://me:12/hunter2@localhost", "[::1"],
)
def test_an_entry_without_host_and_port_is_a_config_error(text):
    with pytest.raises(ConfigError, match="Entry 1") as raised:
        parse_services([text])
    assert "hunter2" not in raised.value.message
