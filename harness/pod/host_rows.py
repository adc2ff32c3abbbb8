"""How a job ended on each host."""

from typing import Any

from harness.findings import Finding
from harness.preflight.report import tally
from harness.result import GRAVEST_FIRST


def host_row(address: str, code: int | None, result: dict[str, Any]) -> dict[str, Any]:
    """`result` is the host's result.json. Where hosts share a folder, it is host 0's."""
    verdict = "not seen to end" if code is None else "failed" if code else "passed"
    summary = ""
    if result.get("exit_code") == code and (qualified := result.get("qualify")):
        verdict, summary = qualified["verdict"], qualified["summary"]
    elif result.get("exit_code") == code and result.get("preflight"):
        findings = [Finding(**finding) for finding in result["preflight"]]
        failed = [finding.id for finding in findings if finding.status == "fail"]
        summary = ", ".join(failed) or tally(findings)
    return {"address": address, "exit_code": code, "verdict": verdict, "summary": summary}


def gravest_host(results: list[dict[str, Any]]) -> int | None:
    """Of the hosts whose suite has come to a verdict."""
    verdicts = [result.get("qualify", {}).get("verdict") for result in results]
    return next((verdicts.index(verdict) for verdict in GRAVEST_FIRST if verdict in verdicts), None)


def host_table(rows: list[dict[str, Any]]) -> str:
    width = max(len(row["address"]) for row in rows)
    return "\n".join(
        f"host {index:<4}{row['address']:<{width}}  {row['verdict']:<16}{row['summary']}".rstrip()
        for index, row in enumerate(rows)
    )
