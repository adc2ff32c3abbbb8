"""The supervisor of a recipe that serves: it holds the port, and keeps an engine behind it."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from harness.console import say, warn
from harness.errors import HarnessError, PreflightError, WorkerError
from harness.explain import describe
from harness.job import Job
from harness.launch.launcher import Launcher
from harness.launch.probe import await_import
from harness.launch.progress import Progress
from harness.launch.record import Record
from harness.launch.setup import Setup
from harness.launch.supervisor import watchdog_limits
from harness.launch.watch import Watch
from harness.result import Result
from harness.runtime.channel import Message
from harness.serving import wire
from harness.serving.front.admission import Front
from harness.serving.front.budget import RestartBudget
from harness.serving.front.checks import listen, unusable_port
from harness.serving.front.request import ModelInfo
from harness.serving.front.self_check import start_self_check
from harness.serving.front.server import Server
from harness.signals import interruption
from harness.units import plural

# How long an engine that was told to stop has to report its counters.
_STOP_S = 10.0
_TICK_S = 0.05
_FROM_OUTSIDE = (-signal.SIGKILL, -signal.SIGTERM)


def serve(job: Job, setup: Setup, result: Result) -> None:
    """Serve until a signal, the end of the self-check, or the end of the restart budget."""
    config = job.config.serve
    assert config, "the preflight refuses a server without its keys"
    front = Front(config, ModelInfo.from_prepared(job.prepared))
    try:
        listener = listen(config)
    except OSError as error:
        finding = unusable_port(config, error)
        raise PreflightError(f"{finding.found}\nfix: {finding.fix}", phase="startup") from error
    server = Server(front, listener)
    service = Service(job, setup, server, result.started)
    try:
        with listener, server:
            say(f"Listening on http://{server.endpoint}. /health is 503 until the model is ready.")
            service.run()
    finally:
        result.metrics |= service.metrics()


class Service:
    def __init__(self, job: Job, setup: Setup, server: Server, started: float) -> None:
        self._job = job
        self._server = server
        self._front = server.front
        self._config = server.front.config
        self._launcher = setup.supervisor.launcher
        self._memory = setup.supervisor.memory
        self._limits = watchdog_limits(job.config.watchdog)
        self._started = started
        self._record, self._progress = Record(started, job.placement.devices), Progress()
        self._figures: dict[str, Any] = {"restarts": 0}
        self._resources = ExitStack()
        self._terminated = False
        self._drain_until: float | None = None
        self._self_check: Future[list[list[int]]] | None = None
        self._failed_at: float | None = None
        # Of the present engine.
        self._serving_since: float | None = None
        self._killed_from_outside = False

    def metrics(self) -> dict[str, object]:
        memory = {"peak_rss_mb": self._memory.peak / 1e6} if self._memory.peak else {}
        return self._record.metrics() | self._front.metrics.summary() | self._figures | memory

    def run(self) -> None:
        budget = RestartBudget(self._job.config.watchdog.restarts, self._config.refill_s)
        with self._resources, self._draining_on_sigterm():
            while not self._finished() and (error := self._run_engine()):
                self._recover(error, budget)
        if self._terminated:
            left = len(self._front.open)
            cut = f"{plural(left, 'request')} did not end within serve.drain_s."
            raise interruption(signal.SIGTERM, cut if left else "Every open request was answered.")
        if self._self_check:
            self._figures["greedy_tokens"] = replies = self._self_check.result()
            say(f"All {len(replies)} prompts got the same tokens as from eager PyTorch.")

    @contextmanager
    def _draining_on_sigterm(self) -> Iterator[None]:
        before = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_terminated", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, before)

    def _finished(self) -> bool:
        self._server.check()
        if not self._terminated:
            return bool(self._self_check and self._self_check.done())
        if self._drain_until is None:
            self._drain_until = time.monotonic() + self._config.drain_s
            self._front.draining = True
            say(f"Draining {plural(len(self._front.open), 'open request')}.")
            return False  # one may be in the middle of its admission
        return not self._front.open or time.monotonic() > self._drain_until

    def _run_engine(self) -> HarnessError | None:
        """One engine's life. Returns what ended it, unless the service has finished."""
        launcher = self._launcher
        launcher.prompt = True
        self._serving_since, self._killed_from_outside = None, False
        # Writing to an engine that has hung blocks, which the event loop must never do.
        sender = ThreadPoolExecutor(1, "orders")
        on_event = partial(self._handle, sender)
        watch = Watch(launcher, self._job, self._limits, self._memory, on_event)
        try:
            while watch.advance():
                if self._finished():
                    self._stop(watch, sender)
                    return None
        finally:
            # With the channel to this engine in hand, no order can reach the next one.
            self._server.call(self._front.dispatcher.engine_down, self._suspicious(watch))
            launcher.end_job()
            if not launcher.alive:  # then nothing else ends an engine that holds the devices
                with suppress(ProcessLookupError):
                    os.killpg(launcher.keeper.pid, signal.SIGKILL)
            sender.shutdown(cancel_futures=True)
            watch.collect_logs()
        error = watch.fault.error if watch.fault else WorkerError("The engine returned.")
        cause = launcher.logs.likely_cause() if error.kind in ("worker", "deadline") else None
        error.message += f"\n{describe(cause)}" if cause else ""
        return error

    def _handle(self, sender: ThreadPoolExecutor, event: Message) -> None:
        if event["kind"] == "step":
            self._server.call(self._front.dispatcher.take, wire.Step.model_validate(event))
            return
        self._record.add(event)
        self._progress.add(event)
        match event["kind"]:
            case "serving":
                self._engine_up(partial(self._send, sender))
            case "counters":
                self._front.metrics.late_compiles.set(event["values"]["compiles_after_warmup"])
            case "process_ended" | "job_ended" | "launcher_ended":
                outside = event["status"] in _FROM_OUTSIDE and not self._memory.ran_out()
                self._killed_from_outside |= outside

    def _send(self, sender: ThreadPoolExecutor, order: wire.Order) -> None:
        # The event loop may learn of an engine's end only after its sender has been shut down.
        with suppress(RuntimeError):
            sender.submit(wire.send, partial(self._launcher.order, 0), order)

    def _engine_up(self, send: Callable[[wire.Order], None]) -> None:
        self._serving_since = now = time.monotonic()
        self._server.call(self._front.dispatcher.engine_up, send)
        if self._failed_at is not None:
            outage_s, self._failed_at = now - self._failed_at, None
            longest = max(outage_s, self._figures.get("longest_restart_s", 0))
            self._figures["longest_restart_s"] = longest
            say(f"The engine is back after {outage_s:.1f} s.")
            return
        self._figures["ready_s"] = now - self._started
        say(f"Serving {self._front.model.name} at {self._server.url}")
        if self._config.self_check:
            self._self_check = start_self_check(self._server)

    def _stop(self, watch: Watch, sender: ThreadPoolExecutor) -> None:
        """An engine that is still loading has nothing to report, and is simply ended."""
        if self._serving_since is None:
            return
        self._send(sender, wire.Stop())
        deadline = time.monotonic() + _STOP_S
        while watch.advance() and time.monotonic() < deadline:
            pass

    def _suspicious(self, watch: Watch) -> bool:
        """Whether a request could have ended this engine."""
        return watch.fault is not None and not self._killed_from_outside

    def _recover(self, error: HarnessError, budget: RestartBudget) -> None:
        """Make ready for the next engine, or raise if there is to be none."""
        # A model that has never loaded would only fail again, after as long a wait.
        has_worked = "ready_s" in self._figures
        if not has_worked and not self._killed_from_outside:
            self._server.stop_error = "The model could not be loaded. The server's log says why."
            raise error
        now = time.monotonic()
        pause_s = budget.spend(now - (self._serving_since or now))
        if pause_s is None:
            self._server.stop_error = "The engine has failed too often, and the server is stopping."
            spent = f"watchdog.restarts={self._job.config.watchdog.restarts} is used up."
            raise WorkerError(f"{error.message}\n{spent}", rank=error.rank, phase=error.phase)
        if has_worked:
            self._failed_at = self._failed_at or now
        self._figures["restarts"] += 1
        self._front.metrics.restarts.inc()
        self._launcher.logs.record(None, error.message)
        warn(f"{error.message}\nThe engine restarts in {pause_s:g} s, and open requests go on.")
        while time.monotonic() < now + pause_s and not self._finished():
            time.sleep(_TICK_S)
        if not self._launcher.alive and not self._finished():
            self._replace_launcher()

    def _replace_launcher(self) -> None:
        launcher = Launcher(self._job.config, self._job.placement, self._launcher.logs)
        self._launcher = self._resources.enter_context(launcher)
        imported = await_import(launcher, self._limits["startup"])
        if imported.status == "fail":
            raise WorkerError(f"{imported.found}\nfix: {imported.fix}", phase="import")
