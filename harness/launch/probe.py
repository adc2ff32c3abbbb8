"""The `probe.` checks: what only a real import and real collectives can show."""

import time
from contextlib import suppress

import psutil

from harness.findings import Finding
from harness.job import Job
from harness.launch import faults
from harness.launch.launcher import Launcher
from harness.launch.supervisor import Supervisor
from harness.launch.watch import Limit
from harness.runtime import stacks
from harness.runtime.channel import Message
from harness.runtime.process_tree import descendants

# Each is also a phase of the probe, so a crash or a hang falls to the check that was running.
_DEVICE_CHECKS = ("probe.devices", "probe.numpy", "probe.collectives")
_WHY = "Every worker would fail in the same way."


def await_import(launcher: Launcher, limit: Limit) -> Finding:
    deadline = time.monotonic() + limit.seconds
    while time.monotonic() < deadline:
        for event in launcher.poll():
            match event["kind"]:
                case "ready":
                    return Finding("probe.import", "ok", event["found"])
                case "import_failed":
                    launcher.logs.record(None, event["traceback"])
                    return _failed("probe.import", event["found"], launcher)
                case "launcher_ended":
                    ending = faults.how_it_ended(event["status"], out_of_memory=False)
                    return _failed("probe.import", f"the import {ending}", launcher)
    return _failed("probe.import", f"the import hung past {limit}{_where(launcher)}", launcher)


def _where(launcher: Launcher) -> str:
    """The launcher writes its stack to the host's log."""
    for process in descendants(launcher.keeper.pid)[:1]:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(stacks.DUMP_SIGNAL)
    for _ in range(10):
        launcher.poll()
    current = [stack for stack in stacks.parse(launcher.logs.recent()).values() if stack.current]
    return f", at:\n{current[0]}" if current else ""


def probe_devices(supervisor: Supervisor, job: Job, limit: Limit) -> list[Finding]:
    found: dict[str, str] = {}

    def note(event: Message) -> None:
        if event["kind"] == "probed":
            found.setdefault(event["id"], event["found"])

    fault = supervisor.run(job, {"startup": limit, "train": limit}, note)
    if fault and fault.error.kind == "signal":
        raise fault.error
    if supervisor.preempted:
        raise faults.preemption()
    phase = fault.error.phase if fault else None
    at_fault = phase if phase in _DEVICE_CHECKS else "probe.devices"
    findings = []
    for check in _DEVICE_CHECKS:
        if fault and check == at_fault:
            findings.append(_failed(check, fault.error.message, supervisor.launcher))
        elif check in found:
            findings.append(Finding(check, "ok", found[check]))
        else:
            findings.append(Finding(check, "skip", "the probe did not get this far"))
    return findings


def _failed(check: str, found: str, launcher: Launcher) -> Finding:
    if cause := launcher.logs.likely_cause():
        shown = found if cause.line in found else f"{found}\n{cause.line}"
        return Finding(check, "fail", shown, cause.cause, cause.fix)
    fix = f"read {launcher.logs.host_log}; if the host is only slow, raise preflight.probe_s"
    return Finding(check, "fail", found, _WHY, fix)
