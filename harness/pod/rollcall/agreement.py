"""Which hosts are the odd ones out, and how they differ from the rest."""

from collections import defaultdict

from harness.findings import Finding
from harness.placement import Placement
from harness.pod.rollcall.errors import Judged, host_labels
from harness.pod.rollcall.messages import Facts, Hello

CHECK = "mesh.agreement"
_FIXES = {
    "versions": "Install the same versions on every host; preflight.pins=FILE holds them there.",
    "config": "Start every host with the same arguments.",
    "code": "Copy the same code to every host, as `pod install=true` does.",
    "topology": "Give every host the same list of hosts, and the same runtime variables.",
}
_SHOWN_GROUPS = 3
_SHOWN_FACTS = 5

# Hosts with the same digest form a group. The largest comes first.
Groups = list[list[int]]


def split_hosts(hellos: dict[int, Hello]) -> dict[str, Groups]:
    """The groups of hosts, for each aspect in which there are several."""
    splits = {}
    for aspect in _FIXES:
        groups = defaultdict(list)
        for index, hello in sorted(hellos.items()):
            groups[hello.digests.get(aspect)].append(index)
        if len(groups) > 1:
            # The sort is stable, so host 0's side wins a tie.
            splits[aspect] = sorted(groups.values(), key=len, reverse=True)
    return splits


def examples(groups: Groups) -> set[int]:
    """Only one host of each group that is shown is asked for details."""
    return {group[0] for group in groups[: 1 + _SHOWN_GROUPS]}


def judge_agreement(
    placement: Placement, count: int, splits: dict[str, Groups], facts: dict[str, dict[int, Facts]]
) -> Judged:
    problems, odd_hosts = [], []
    for aspect, (usual, *odd) in splits.items():
        expected = facts[aspect].get(usual[0], {})
        others = host_labels(placement, usual) if len(usual) == 1 else f"{len(usual):,} other hosts"
        for group in odd[:_SHOWN_GROUPS]:
            differences = _differences(facts[aspect].get(group[0], {}), expected)
            problems.append(
                f"{host_labels(placement, group)} differ{'s' * (len(group) == 1)} from {others} "
                f"in {aspect}{differences}."
            )
        if rest := sorted(index for group in odd[_SHOWN_GROUPS:] for index in group):
            problems.append(
                f"There are more differences in {aspect} on {host_labels(placement, rest)}."
            )
        odd_hosts.append(odd[0][0])
    if not problems:
        found = f"Versions, config, code and topology agree on {count:,} hosts."
        return Finding(CHECK, "ok", found), None
    why = "Hosts that differ compile different programs, and hang or compute wrong results."
    fix = " ".join(_FIXES[aspect] for aspect in splits)
    return Finding(CHECK, "fail", "\n".join(problems), why, fix), odd_hosts[0]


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
