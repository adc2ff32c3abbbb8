"""Writing model.onnx. It gets that name only once onnxruntime has given the right answers."""

import logging
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import onnxruntime
import torch

from harness import __version__
from harness.checkpoint.storage import Folder
from harness.config.job import RecipeSpec
from harness.errors import ConfigError, WrongResultError
from harness.training.export.exportable import Arrays, Exportable
from harness.training.restore import Checkpoint

MODEL = "model.onnx"
# torch puts the weights here once they near protobuf's limit of 2 GB.
WEIGHTS = f"{MODEL}.data"
OPSET = 18
# torch.export would take a batch of 1 for a constant. The checks use other sizes than the trace.
_TRACED_BATCH = 2
BATCH_SIZES = (1, 3, 8)


@dataclass(frozen=True, kw_only=True)
class ExportReport:
    files: list[str]
    # By name: type, shape and meaning.
    inputs: dict[str, str]
    outputs: dict[str, str]
    batch_sizes: tuple[int, ...] = BATCH_SIZES
    tolerance: float
    difference: float
    size: int


def export(spec: RecipeSpec, folder: Folder, output: Path) -> ExportReport:
    assert spec.export
    checkpoint = Checkpoint(folder)
    model = resolve_name(spec.export)(spec, checkpoint)
    origin = {"recipe": spec.name, "step": str(checkpoint.manifest.position.step)}
    return write_verified(model, output, origin)


def write_verified(model: Exportable, output: Path, origin: dict[str, str]) -> ExportReport:
    staged = output / ".unverified"
    try:
        shutil.rmtree(staged, ignore_errors=True)
        staged.mkdir()
        _write(model, staged / MODEL, origin)
        # An earlier export would pass for this one, whether this one is right or wrong.
        for name in (MODEL, WEIGHTS):
            (output / name).unlink(missing_ok=True)
        report = _verify(model, staged)
        for name in reversed(report.files):
            (staged / name).replace(output / name)
        return report
    except OSError as error:
        raise ConfigError(
            f"{output / MODEL} cannot be written: {error.strerror or error}. Make room there, or "
            "choose another output."
        ) from error
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _write(model: Exportable, path: Path, origin: dict[str, str]) -> None:
    # The exporter warns of optional packages, and of inputs that share their batch axis.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "# The axis name: batch")
    sample = model.sample(_TRACED_BATCH, np.random.default_rng(0))
    batch = torch.export.Dim("batch")
    program = torch.onnx.export(
        model.module.eval(),
        tuple(torch.from_numpy(sample[name]) for name in model.inputs),
        input_names=list(model.inputs),
        output_names=list(model.outputs),
        dynamic_shapes=tuple({0: batch} for _ in model.inputs),
        opset_version=OPSET,
        dynamo=True,
        verbose=False,
    )
    assert program
    graph, meanings = program.model.graph, model.inputs | model.outputs
    for value in (*graph.inputs, *graph.outputs):
        value.doc_string = meanings[str(value.name)]
    # Stack traces, with this machine's paths.
    for node in graph:
        node.metadata_props.clear()
    program.model.metadata_props.update({"harness": __version__} | origin | model.metadata)
    program.save(path)


def _verify(model: Exportable, staged: Path) -> ExportReport:
    with _running("load the file"):
        session = onnxruntime.InferenceSession(staged / MODEL, providers=["CPUExecutionProvider"])
    random, names, worst = np.random.default_rng(1), list(model.outputs), 0.0
    for size in BATCH_SIZES:
        inputs = model.sample(size, random)
        with torch.no_grad():
            expected = model.reference(inputs)
        with _running(f"run the file at batch size {size}"):
            found = dict(zip(names, session.run(names, inputs), strict=True))
        worst = max(worst, _difference(expected, found, model.tolerance, size))
    files = [name for name in (MODEL, WEIGHTS) if (staged / name).exists()]
    return ExportReport(
        files=files,
        size=sum((staged / name).stat().st_size for name in files),
        inputs=_described(session.get_inputs(), model.inputs),
        outputs=_described(session.get_outputs(), model.outputs),
        difference=worst,
        tolerance=model.tolerance,
    )


def _difference(expected: Arrays, found: Arrays, tolerance: float, size: int) -> float:
    worst = 0.0
    for name, values in found.items():
        wanted, where = expected[name], f"`{name}` at batch size {size}"
        if not np.isfinite(wanted).all():
            raise _wrong(f"The trained model itself gives non-finite {where}: it has diverged")
        if values.shape != wanted.shape:
            raise _wrong(f"{where} has shape {values.shape} in the file, not {wanted.shape}")
        difference = float(np.abs(values - wanted).max() / max(1, np.abs(wanted).max()))
        if not difference <= tolerance:
            raise _wrong(
                f"The file differs from the trained model by {difference:.2g} in {where}, and "
                f"{tolerance:g} is allowed"
            )
        worst = max(worst, difference)
    return worst


@contextmanager
def _running(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's errors share no other base
        raise _wrong(f"onnxruntime cannot {what}: {error}") from error


def _wrong(problem: str) -> WrongResultError:
    return WrongResultError(f"{problem}. No {MODEL} was kept.", phase="verify")


def _described(values: list[onnxruntime.NodeArg], meanings: dict[str, str]) -> dict[str, str]:
    def form(value: onnxruntime.NodeArg) -> str:
        kind = value.type.removeprefix("tensor(").removesuffix(")")
        return f"{kind}[{', '.join(map(str, value.shape))}]"

    return {value.name: f"{form(value)}, {meanings[value.name]}" for value in values}
