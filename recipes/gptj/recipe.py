"""The worker's side of the language model server: load, compile, serve."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from tokenizers import Tokenizer

from harness.runtime.worker import Worker
from harness.serving.engine.engine import Engine
from harness.serving.engine.loop import serve
from harness.serving.engine.shapes import Shapes
from recipes.gptj.layers import keep_layers
from recipes.gptj.loading import Cut, Loader
from recipes.gptj.reference import greedy_tokens
from recipes.gptj.runner import ModelRunner
from recipes.gptj.spec import GptjSpec
from recipes.gptj.weights.reader import Weights


def main(worker: Worker) -> None:
    spec, prepared, reporter = worker.config.recipe, worker.job.prepared, worker.reporter
    assert isinstance(spec, GptjSpec)
    weights, grid = Weights(prepared["folder"]), worker.runtime.grid(prepared["tensor_parallel"])
    make_loader = partial(
        Loader, weights, getattr(torch, prepared["dtype"]), int8=bool(spec.quantize)
    )
    loader, count = make_loader(grid.shards), weights.architecture.layers

    def read_layers() -> Iterator[Iterator[Cut]]:
        for number in range(count):
            reporter.at("startup")
            yield loader.layer(number)

    shapes = Shapes(
        slots=prepared["slots"] // grid.copies,
        context=prepared["context"],
        chunk=prepared["prefill_chunk"],
        copies=grid.copies,
    )
    layers = keep_layers(grid, read_layers(), count, spec.offload, Path(prepared["offload_folder"]))
    runner = ModelRunner(grid, shapes, loader, layers)
    reporter.at("compile")
    runner.warm_up(lambda: reporter.at("compile"))
    vocabulary = _ids_with_text(weights)
    serve(worker, Engine(runner, vocabulary), partial(greedy_tokens, make_loader(), vocabulary))


def _ids_with_text(weights: Weights) -> int:
    """Models pad their embedding past the tokenizer's last id, and those rows must not be chosen."""
    known = Tokenizer.from_file(str(weights.folder / "tokenizer.json")).get_vocab().values()
    return min(weights.architecture.vocabulary, 1 + max([*known, *weights.architecture.eos_ids]))
