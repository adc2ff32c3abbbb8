"""The services that a job depends on."""

from harness.preflight.checks.base import CheckCase, Findings, check, fail, ok
from harness.preflight.facts.network import Answer, Endpoint

# By the words in the detail of a rejection.
_REDIS_FIXES = {
    "AUTH": "Put the right user and password in the URL",
    "TLS": "Use redis:// for a server without TLS, or name its authority with ?ssl_ca_certs=FILE",
    "options": "After the ?, use only options of redis-py's from_url, such as ssl_ca_certs",
    "ACL": "Allow the user `~xla-harness:* +@read +@write +@scripting +@transaction +@connection`",
    "NOPERM": "Put the right user and password in the URL",
    "replica": "Name the primary in the URL",
    "cluster": "Use a Redis without cluster mode",
    "memory": "Free some of its memory, or raise its maxmemory",
    "database": "End the URL with /0, or with another database that it has",
    "lacks": "Use Redis 5 or later, with streams and scripting",
}


def remedy(endpoint: Endpoint, answer: Answer) -> str:
    """What to try, by the way in which a connection failed."""
    if answer.state == "refused":
        return (
            f"Nothing listens on port {endpoint.port} there: start the server, or correct the port"
        )
    if answer.state == "unresolved":
        return f"Correct the name (try `getent hosts {endpoint.host}`), or use the IP address"
    if answer.state != "rejected":
        return f"Check that the host is up, and that the firewall allows tcp:{endpoint.port}"
    for words, fix in _REDIS_FIXES.items():
        if words in answer.detail:
            return fix
    return f"Check that port {endpoint.port} is Redis's, and that it has finished loading"


@check("services.reachable", itemised=True)
def reachable(case: CheckCase) -> Findings:
    """Each entry of `preflight.services` accepts a connection, and Redis answers PING. Refused,
    timed out and unresolved are told apart."""
    for service, answer in case.facts.services:
        found = f"{service} {answer}"
        if answer.is_open:
            yield ok(found)
        else:
            why = "The job needs it, and would fail only after its workers had started."
            yield fail(found, why, remedy(service.endpoint, answer))
