"""What PJRT's worker processes inherit, and the ports that they listen on."""

from collections.abc import Iterator

from harness.preflight.checks.base import Case, Findings, check, fail, fail_if, listed, ok, warn
from harness.preflight.findings import Finding
from harness.preflight.placing import limited_to_one_chip
from harness.preflight.topology import count_chips, grid_size, whole_number

# Away from a TPU, variables are judged for the commonest host.
_USUAL_PROCESSES = 4


@check("mesh.inherited")
def inherited(case: Case) -> Findings:
    """No variable that xmp.spawn gives each worker is already set to something that cannot suit
    them all. An inherited value wins in every worker."""
    facts, placement = case.facts, case.placement
    if case.on_xrt:
        return
    placed = case.on_tpu and bool(facts.chips)
    if placed:
        local, hosts = placement.processes, placement.host_count
    else:
        local = 1 if limited_to_one_chip(facts) else len(facts.chips) or _USUAL_PROCESSES
        hosts = len(facts.roster.addresses) if facts.roster and local > 1 else 1
    whole_host = placed and case.config.runtime.mode == "spmd"
    chips = count_chips(facts.chips, facts.topology) if whole_host else 1
    if wrong := dict(_unsuitable(case.env, local, local * (hosts or 1), chips)):
        yield fail_if(
            placed,
            "; ".join(f"{case.setting(name)} {problem}" for name, problem in wrong.items()),
            "torch_xla fills these in for each TPU worker only where they are unset. Start-up "
            'then hangs, or fails with "Expected 4 worker addresses, got 1" or the like.',
            f"unset {' '.join(wrong)}",
        )
    yield ok("no inherited variable gets in the workers' way")


def _unsuitable(
    env: dict[str, str], local: int, total: int, chips: int
) -> Iterator[tuple[str, str]]:
    def length(text: str) -> int:
        return len(text.split(","))

    # Name, how to count what it says, what the job has, and of what.
    counted = (
        ("TPU_PROCESS_ADDRESSES", length, total, "processes"),
        ("TPU_PROCESS_BOUNDS", grid_size, total, "processes"),
        ("PJRT_LOCAL_PROCESS_COUNT", whole_number, local, "processes per host"),
        ("TPU_CHIPS_PER_PROCESS_BOUNDS", grid_size, chips, "chips per process"),
        ("TPU_VISIBLE_CHIPS", length, chips, "chips per process"),
        ("TPU_VISIBLE_DEVICES", length, chips, "chips per process"),
    )
    for name, count, expected, unit in counted:
        if name in env and count(env[name]) != expected:
            yield name, f"gives {count(env[name]) or 'no number'} as the {unit}, not {expected}"
    individual = (
        "CLOUD_TPU_TASK_ID",
        "PJRT_LOCAL_PROCESS_RANK",
        "TPU_PROCESS_PORT",
        "TPU_VISIBLE_CHIPS",
        "TPU_VISIBLE_DEVICES",
    )
    for name in individual:
        if name in env and local > 1:
            yield name, f"would be the same in all {local} workers"


@check("mesh.multislice")
def multislice(case: Case) -> Findings:
    """`MEGASCALE_` variables, which join several slices, are consistent. More than one slice is a
    warning, since the harness checks and counts only this one."""
    env = case.env
    names = sorted(name for name in env if name.startswith("MEGASCALE_"))
    if not names:
        return
    slices = whole_number(env.get("MEGASCALE_NUM_SLICES", "1"))
    index = whole_number(env.get("MEGASCALE_SLICE_ID", "0" if slices == 1 else None))
    shown = [name for name in ("MEGASCALE_NUM_SLICES", "MEGASCALE_SLICE_ID") if name in env]
    found = listed(map(case.setting, shown))
    why = "If the values are left from an earlier job, start-up waits for ever for another slice."
    fix = f"Correct them on every host; or for one slice, unset {' '.join(names)}"
    if slices is None or index is None or index >= slices:
        problem = "MEGASCALE_SLICE_ID must be a number below MEGASCALE_NUM_SLICES"
        yield fail_if(case.on_tpu, f"{found}: {problem}", why, fix)
    elif slices > 1 and not env.get("MEGASCALE_COORDINATOR_ADDRESS"):
        yield fail_if(case.on_tpu, f"{found}, without MEGASCALE_COORDINATOR_ADDRESS", why, fix)
    elif slices > 1:
        yield warn(f"{found}: the other slices cannot be checked from here", why, fix)
    yield ok("the MEGASCALE_ variables describe one slice")


def port_problem(case: Case, port: int, otherwise: str) -> Finding:
    owner = case.claims.listeners[port]
    stop = f"kill {owner.pid}" if owner else f"find it with `sudo ss -ltnp sport = :{port}`"
    return fail(
        f"port {port} is in use by {owner or 'a process that this user cannot see'}",
        'A worker must listen there. It would fail with "Address already in use", and the others '
        "would wait for it.",
        f"Stop that process if it is yours ({stop}), {otherwise}",
    )


@check("mesh.ports")
def ports(case: Case) -> Findings:
    """The ports that this host's workers will listen on are free. The owner of a taken one is
    named."""
    needed = case.placement.mesh_ports
    otherwise = "or wait for it" if case.on_tpu else "or choose another preflight.roll_call_port"
    for port in needed:
        if port in case.claims.listeners:
            yield port_problem(case, port, otherwise)
    if len(needed) == 1:
        yield ok(f"port {needed[0]} is free")
    elif needed:
        yield ok(f"ports {needed[0]} to {needed[-1]} are free")
