"""The entries of `preflight.services`: what each names, and whether it answers."""

import re
import socket
import ssl
from dataclasses import dataclass, field
from urllib.parse import parse_qs, unquote, urlsplit

from harness.errors import ConfigError
from harness.preflight.facts.network import (
    TIMEOUT_S,
    Answer,
    Endpoint,
    classify,
    connect,
    dial,
    parse_endpoint,
)

_DEFAULT_PORTS = {
    "http": 80,
    "https": 443,
    "redis": 6379,
    "rediss": 6379,
    "postgres": 5432,
    "postgresql": 5432,
    "mysql": 3306,
    "amqp": 5672,
}


@dataclass(frozen=True)
class Service:
    scheme: str
    endpoint: Endpoint
    # Redis's AUTH arguments: a password, or a user and a password.
    credentials: tuple[str, ...] = field(default=(), repr=False)

    @property
    def is_redis(self) -> bool:
        return self.scheme in ("redis", "rediss")

    def __str__(self) -> str:
        """Without user, path and query, any of which may be a secret."""
        return f"{self.scheme}://{self.endpoint}" if self.scheme else str(self.endpoint)


def parse_services(entries: list[str]) -> list[Service]:
    services = []
    for number, text in enumerate(entries, 1):
        service = _parse(text.strip())
        if service is None:
            # The text itself may hold a password in a place where none is expected.
            raise ConfigError(
                f"Entry {number} of preflight.services names no host and port. Write host:port, or "
                "a URL such as redis://host:6379 with special characters in its password "
                "percent-encoded."
            )
        services.append(service)
    return services


def _parse(text: str) -> Service | None:
    try:
        url = urlsplit(text if "://" in text else f"//{text}")
        port = _DEFAULT_PORTS.get(url.scheme) if url.port is None else url.port
    except ValueError:
        return None
    endpoint = parse_endpoint(str(Endpoint(url.hostname or "", port or 0)))
    # An unescaped `/`, `?` or `#` in a password makes its start look like the host and port.
    cut_short = "@" not in url.netloc and "@" in text and not url.scheme.startswith("http")
    if endpoint is None or cut_short:
        return None
    password = unquote(url.password or "") or parse_qs(url.query).get("password", [""])[0]
    credentials = tuple(filter(None, (unquote(url.username or ""), password))) if password else ()
    return Service(url.scheme, endpoint, credentials)


def ask(service: Service) -> Answer:
    if not service.is_redis:
        return dial(service.endpoint)
    try:
        with connect(service.endpoint) as link:
            if service.scheme == "redis":
                return _ping(link, service.credentials)
            context = ssl.create_default_context()
            with context.wrap_socket(link, server_hostname=service.endpoint.host) as secured:
                return _ping(secured, service.credentials)
    except (OSError, UnicodeError) as error:
        return classify(error)


def _ping(link: socket.socket, credentials: tuple[str, ...]) -> Answer:
    exchanges: list[tuple[tuple[str, ...], bytes]] = [(("PING",), b"+PONG")]
    if credentials:
        exchanges.insert(0, (("AUTH", *credentials), b"+OK"))
    with link.makefile("rb") as replies:
        for words, expected in exchanges:
            try:
                link.sendall(_encode(words))
                reply = replies.readline(512).strip()
            except TimeoutError:
                return Answer("rejected", f"{words[0]} timed out after {TIMEOUT_S:g} s")
            except ConnectionError:
                reply = b""
            if reply != expected:
                # Only the error's code: the rest of a reply can repeat the password.
                code = re.match(rb"-([A-Z]+)\b", reply)
                said = code[1].decode() if code else "no Redis reply"
                return Answer("rejected", f"{words[0]} gets {said}")
    return Answer("open", "PING")


def _encode(words: tuple[str, ...]) -> bytes:
    encoded = [word.encode(errors="surrogateescape") for word in words]
    return b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%s\r\n" % (len(w), w) for w in encoded)
