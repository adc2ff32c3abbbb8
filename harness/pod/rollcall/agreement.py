"""Which hosts are the odd ones out, and how they differ from the rest."""

from collections import defaultdict
from collections.abc import Awaitable, Callable

from harness.findings import Finding
from harness.placement import Placement
from harness.pod.rollcall.messages import Facts, Hello
from harness.pod.rollcall.names import host_labels

CHECK = "mesh.agreement"
_FIXES = {
    "versions": "Install the same versions on every host; preflight.pins=FILE holds them there.",
    "config": "Start every host with the same arguments.",
    "code": "Copy the same code to every host, as `pod install=true` does.",
    "topology": "Give every host the same list of hosts, and the same runtime variables.",
}
_SHOWN_GROUPS = 3
_SHOWN_FACTS = 5


async def judge_agreement(
    placement: Placement,
    hellos: dict[int, Hello],
    describe: Callable[[int, str], Awaitable[Facts]],
) -> tuple[Finding, int | None]:
    """The finding, and the host at fault. Only one host of each kind is asked for details."""
    problems, fixes, odd_hosts = [], [], []
    for aspect, fix in _FIXES.items():
        groups = defaultdict(list)
        for index, hello in sorted(hellos.items()):
            groups[hello.digests.get(aspect)].append(index)
        # The sort is stable, so host 0's side wins a tie.
        usual, *odd = sorted(groups.values(), key=len, reverse=True)
        if not odd:
            continue
        expected = await describe(usual[0], aspect)
        others = host_labels(placement, usual) if len(usual) == 1 else f"{len(usual):,} other hosts"
        for group in odd[:_SHOWN_GROUPS]:
            differences = _differences(await describe(group[0], aspect), expected)
            problems.append(
                f"{host_labels(placement, group)} differ{'s' * (len(group) == 1)} from {others} "
                f"in {aspect}{differences}."
            )
        if rest := sorted(index for group in odd[_SHOWN_GROUPS:] for index in group):
            problems.append(
                f"There are more differences in {aspect} on {host_labels(placement, rest)}."
            )
        fixes.append(fix)
        odd_hosts.append(odd[0][0])
    if not problems:
        found = f"Versions, config, code and topology agree on {len(hellos):,} hosts."
        return Finding(CHECK, "ok", found), None
    why = "Hosts that differ compile different programs, and hang or compute wrong results."
    return Finding(CHECK, "fail", "\n".join(problems), why, " ".join(fixes)), odd_hosts[0]


def _differences(odd: Facts, usual: Facts) -> str:
    clauses = []
    for name in sorted(odd.keys() | usual.keys()):
        (digest, value), (usual_digest, usual_value) = (
            facts.get(name, ("", "absent")) for facts in (odd, usual)
        )
        if value != usual_value:
            clauses.append(f"{name} is {value}, not {usual_value}")
        elif digest != usual_digest:
            clauses.append(f"{name} differs in a part that is not shown")
    if len(clauses) > _SHOWN_FACTS:
        clauses[_SHOWN_FACTS:] = [f"and {len(clauses) - _SHOWN_FACTS:,} more"]
    return f": {'; '.join(clauses)}" if clauses else ""
