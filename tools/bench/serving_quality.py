"""A model in fp32: what int8 costs in perplexity, and lm-evaluation-harness on both backends.

    .venv/bin/python tools/bench/serving_quality.py [int8] [scores=LM_EVAL] [model=NAME]

The model is pythia-70m unless one is named.
LM_EVAL is the `lm_eval` program of an environment that has `lm-eval[api]`, torch, transformers and
accelerate. The text is the language reference that ships with Python.
"""

import json
import math
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean

import yaml
from runs import header, row
from served import PYTHIA, command

TEXT = " ".join(" ".join(topics.values()).split())
WINDOW, WINDOWS, QUESTIONS = 512, 24, 40
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "score": {
        "output_type": "loglikelihood",
        "doc_to_target": " {{choices[0]}}",
        "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": " {{choices[0]}}",
        "generation_kwargs": {"until": ["\n", " the"], "max_gen_toks": 1, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def perplexity(server) -> float:
    ids, scores = server.ok("/tokenize", prompt=TEXT[:200_000])["tokens"], []
    for at in range(0, WINDOW * WINDOWS, WINDOW):
        keys = {"prompt": ids[at : at + WINDOW], "max_tokens": 0, "echo": True, "logprobs": 0}
        [choice] = server.ok("/v1/completions", **keys)["choices"]
        scores += choice["logprobs"]["token_logprobs"][1:]
    return math.exp(-fmean(scores))


def write_tasks(folder: Path) -> None:
    """Which word comes next? The first choice is right."""
    words, draw = TEXT.split(), random.Random(0)
    with (folder / "questions.jsonl").open("w") as file:
        for at in draw.sample(range(30, len(words)), QUESTIONS):
            question = {"text": " ".join(words[at - 30 : at])}
            print(
                json.dumps(question | {"choices": [words[at], *draw.sample(words, 3)]}), file=file
            )
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": file.name}}}
    for name, keys in TASKS.items():
        task = {"task": name, "test_split": "test", "doc_to_text": "{{text}}"} | data | keys
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(task))


def evaluate(program: str, folder: Path, backend: str, arguments: str) -> dict[str, float]:
    flags = {"model": backend, "model_args": arguments, "tasks": ",".join(TASKS), "device": "cpu"}
    flags |= {"include_path": folder, "output_path": folder / backend}
    words = [f"--{flag}={value}" for flag, value in flags.items()]
    subprocess.run([program, *words], stdout=sys.stderr, check=True)
    results = json.loads(next((folder / backend).rglob("results*.json")).read_text())["results"]
    return {
        f"{task}: {metric['metric']}": results[task][f"{metric['metric']},none"]
        for task, keys in TASKS.items()
        for metric in keys["metric_list"]
    }


def int8(folder: Path, keys: tuple[str, ...]) -> None:
    keys += (f"recipe.context={WINDOW}",)
    with command(folder / "int8", *keys, "recipe.quantize=int8") as server:
        narrow = perplexity(server)
    with command(folder / "plain", *keys) as server:
        plain = perplexity(server)
    header("Tokens", "Perplexity in fp32", "With int8", "Change")
    row(WINDOW * WINDOWS, f"{plain:.2f}", f"{narrow:.2f}", f"{narrow / plain - 1:+.1%}")


def scores(program: str, folder: Path, model: str, keys: tuple[str, ...]) -> None:
    write_tasks(folder)
    with command(folder / "scores", *keys, "recipe.context=256") as server:
        address = f"base_url={server.url}/v1/completions,model={model}"
        ours = evaluate(program, folder, "local-completions", address)
    theirs = evaluate(program, folder, "hf", f"pretrained={model},dtype=float32")
    header("Score", "local-completions", "hf")
    for name, score in ours.items():
        row(name, f"{score:.5g}", f"{theirs[name]:.5g}")


def main(folder: Path, parts: dict[str, str]) -> None:
    model = parts.pop("model", PYTHIA)
    keys = (f"recipe.model={model}", "recipe.dtype=fp32", "recipe.slots=1")
    if "int8" in parts or not parts:
        int8(folder, keys)
    if "scores" in parts:
        scores(parts["scores"], folder, model, keys)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name), dict(word.partition("=")[::2] for word in sys.argv[1:]))
