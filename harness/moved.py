"""Import paths and class names that a release offered, and where they are now.

An old path gives a module that holds the contents of the new one. Our own code uses none of them.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pkgutil import resolve_name
from types import ModuleType
from typing import Any


def _each(old: str, new: str, names: str) -> dict[str, str]:
    return {f"{old}.{name}": f"{new}.{name}" for name in names.split()}


# A package takes its modules with it. `module:Name` is one name that has left its module.
MOVED = {
    "harness.launch.attempts": "harness.launch.run",
    "harness.launch.probe:await_import": "harness.launch.launcher:Launcher.await_import",
    "harness.launch.record": "harness.launch.metrics",
    "harness.launch.record:Record": "harness.launch.metrics:RunMetrics",
    "harness.launch.job": "harness.job",
    "harness.launch.peers": "harness.pod.peers",
    "harness.launch.pod": "harness.pod",
    "harness.launch.pod.job": "harness.pod.command",
    **_each("harness.launch", "harness.runtime", "channel keeper process_tree stacks"),
    "harness.preflight.checks.base:Case": "harness.preflight.checks.base:CheckCase",
    "harness.preflight.facts.chips:Generation": "harness.preflight.facts.chips:ChipGeneration",
    "harness.preflight.facts.resources:Limit": "harness.preflight.facts.resources:ResourceLimit",
    "harness.preflight.findings": "harness.findings",
    "harness.preflight.logs": "harness.explain",
    "harness.preflight.rollcall": "harness.pod.rollcall",
    "harness.launch.pod.host_log": "harness.pod.remote",
    "harness.launch.pod.host_rows": "harness.pod.fan_out",
    "harness.launch.pod.job:Job": "harness.pod.command:PodCommand",
    "harness.launch.pod.job:plan_job": "harness.pod.command:plan_command",
    "harness.preflight.logs.catalogue:Rank": "harness.explain.catalogue:Tier",
    "harness.preflight.logs.folder": "harness.explain.reader",
    "harness.preflight.logs.lines": "harness.explain.matching",
    "harness.preflight.rollcall.convener": "harness.pod.rollcall.verdict",
    "harness.preflight.rollcall.door": "harness.pod.rollcall.rendezvous",
    "harness.preflight.rollcall.door:Door": "harness.pod.rollcall.rendezvous:Rendezvous",
    "harness.preflight.rollcall.door:Seat": "harness.pod.rollcall.rendezvous:Arrival",
    "harness.preflight.rollcall.names": "harness.pod.rollcall.errors",
    "harness.preflight.rollcall.relay": "harness.pod.rollcall.exchange",
    "harness.preflight.rollcall.session": "harness.pod.rollcall.exchange",
    "harness.runtime.grid:COPIES": "harness.runtime.grid:REPLICAS",
    "harness.runtime.launcher": "harness.runtime.fork_server",
    "harness.runtime.probe": "harness.runtime.known_answers",
    "harness.runtime.reporter": "harness.runtime.worker",
    "harness.runtime.xla.lockstep:Turns": "harness.runtime.xla.lockstep:Lockstep",
    "harness.runtime.xla.mesh": "harness.runtime.xla.spmd",
    "harness.serving.budget": "harness.serving.front.service",
    "harness.serving.service:Service": "harness.serving.front.service:ServingPolicy",
    "harness.serving.wire:Record": "harness.serving.wire:WireModel",
    "harness.training.schedule": "harness.training.optimizer",
    "harness.serving.engine.shapes": "harness.models.shapes",
    "harness.serving.front:Front": "harness.serving.front.admission:Front",
    **_each(
        "harness.serving",
        "harness.serving.front",
        "checks completion dispatcher http metrics queues request self_check server service text",
    ),
    "harness.training.checkpoint": "harness.checkpoint",
    "harness.training.checkpoint.planning": "harness.launch.resume",
    **_each("harness.training.checkpoint", "harness.training", "restore save"),
    "harness.training.compiles": "harness.runtime.compiles",
    **_each(
        "recipes.gptj",
        "harness.models",
        "architecture convert loading model plan reference sharding weights",
    ),
    "recipes.gptj.plan.checks": "recipes.gptj.checks",
    "recipes.gptj.runner": "harness.serving.engine.model_runner",
    "harness.qualify.config:Judging": "harness.qualify.config:VerdictConfig",
    "harness.qualify.measured:CaseFigures": "harness.qualify.measured:CaseMetrics",
    "harness.qualify.measured:Stored": "harness.qualify.measured:FiniteModel",
    "harness.qualify.noise:Gate": "harness.qualify.noise:Threshold",
    "harness.qualify.noise:GATES": "harness.qualify.noise:THRESHOLDS",
    "harness.qualify.overlay": "harness.launch.overlay",
    "harness.qualify.reports:Report": "harness.qualify.reports.report:Report",
    "harness.qualify.reports.junit": "harness.qualify.reports.render",
    "harness.qualify.reports.page": "harness.qualify.reports.render",
    "harness.qualify.reports.text": "harness.qualify.reports.render",
    "harness.qualify.runner:Runner": "harness.qualify.runner:CommandRunner",
    "harness.qualify.suite": "harness.qualify.config",
    "harness.serving.completion:Piece": "harness.serving.front.completion:Delta",
    "harness.serving.engine.scheduler": "harness.serving.engine.engine",
    "harness.serving.engine.runner:Row": "harness.serving.engine.runner:BatchRow",
    "harness.serving.engine.shapes:Shape": "harness.models.shapes:Bucket",
    "harness.serving.http.adapter:Protocol": "harness.serving.front.http.middleware:HttpProtocol",
    "harness.serving.http.gate": "harness.serving.front.http.middleware",
    "harness.serving.http.gate:Gate": "harness.serving.front.http.middleware:GuardMiddleware",
    "harness.serving.queues.embedded": "harness.serving.front.queues.base",
    "harness.serving.queues.streams:Result": "harness.serving.front.queues.streams:TicketUpdate",
    "harness.serving.queues.taker": "harness.serving.front.queues.shared",
    "harness.serving.queues.taker:Taker": "harness.serving.front.queues.shared:Consumer",
    "harness.serving.request:Model": "harness.serving.front.request:ModelInfo",
    "harness.serving.sequence": "harness.serving.front.dispatcher",
    "harness.training.export.onnx_file:Report": "harness.training.export.onnx_file:ExportReport",
    "recipes.dlrm.criteo.layout": "recipes.dlrm.criteo.source",
    "recipes.dlrm.initial": "recipes.dlrm.model",
    "recipes.dlrm.interaction": "recipes.dlrm.model",
    "recipes.dlrm.recipe:HeldOut": "recipes.dlrm.recipe:DlrmEvaluation",
    "recipes.dlrm.scores": "recipes.dlrm.recipe",
    "recipes.dlrm.sources": "recipes.dlrm.data",
    "recipes.dlrm.spec:Data": "recipes.dlrm.spec:DlrmData",
    "recipes.dlrm.spec:Model": "recipes.dlrm.spec:DlrmModel",
    "recipes.gptj.architecture:FAMILY_NAMES": "harness.models.families:FAMILY_NAMES",
    "recipes.gptj.weights.config:CODEGEN_BLOCKS": "harness.models.families.codegen:BLOCKS",
    "recipes.gptj.attention": "harness.models.attention",
    "recipes.gptj.model:rotate": "harness.models.attention:rotate",
    "recipes.gptj.layers": "harness.models.loading",
    "recipes.gptj.layers:Spill": "harness.models.loading:DiskOffload",
    "recipes.gptj.layers:Streamed": "harness.models.loading:StreamedLayers",
    "recipes.gptj.loading:Cut": "harness.models.loading:HostWeight",
    "recipes.gptj.plan.changes": "harness.models.plan.memory",
    "recipes.gptj.weights.stored:Stored": "harness.models.weights.stored:StoredTensor",
    "recipes.resnet50.recipe:HeldOut": "recipes.resnet50.recipe:ResNetEvaluation",
    "recipes.resnet50.spec:Data": "recipes.resnet50.spec:ResNetData",
    "recipes.resnet50.spec:Model": "recipes.resnet50.spec:ResNetModel",
}


def _new_path(path: str) -> str | None:
    moved = [old for old in MOVED if f"{path}.".startswith(f"{old}.")]
    old = max(moved, key=len, default=None)
    return old and MOVED[old] + path.removeprefix(old)


def _with_old_names(module: ModuleType) -> ModuleType:
    def look_up(name: str) -> Any:
        if new := MOVED.get(f"{module.__name__}:{name}"):
            return resolve_name(new)
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    vars(module)["__getattr__"] = look_up
    return module


class _OldPaths:
    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        if not name.startswith(("harness.", "recipes.")):
            return None
        if _new_path(name):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        if not any(old.startswith(f"{name}:") for old in MOVED):
            return None
        spec: Any = PathFinder.find_spec(name, path)
        if spec:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: execute(_with_old_names(module))
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        new = import_module(str(_new_path(module.__name__)))
        kept = {name: item for name, item in vars(new).items() if not name.startswith("__")}
        # A submodule is found through its own old path, which may have old names too.
        own = f"{new.__name__}."
        vars(module).update({n: item for n, item in kept.items() if own + n not in sys.modules})
        _with_old_names(module)


def keep_old_paths() -> None:
    sys.meta_path.insert(0, _OldPaths())
