"""The services that a job depends on."""

from harness.preflight.checks.base import CheckCase, Findings, check, fail, ok
from harness.preflight.facts.network import Answer, Endpoint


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
    if "AUTH" in answer.detail or "NOPERM" in answer.detail:
        return "Put the right user and password in the URL"
    if "TLS" in answer.detail:
        return "Use redis:// for a server without TLS, or set SSL_CERT_FILE to its authority"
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
