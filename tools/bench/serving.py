"""The server through HTTP, on a GPT-J of 8 layers and width 768 in fp32.

    .venv/bin/python tools/bench/serving.py [speed] [variants] [soak]

speed      beside transformers' eager `generate`, taking turns
variants   sharding, offload and int8 beside the plain engine
soak       5,000 requests, with disconnects and bad ones among them
"""

import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import torch
from runs import header, row
from served import SMALL, command, eventually, write_gptj

CLIENTS = 16
VARIANTS = {
    "plain": [],
    "sharded over 2 devices": ["runtime.devices=2"],
    "2 replicas": ["runtime.devices=2", "recipe.tensor_parallel=1"],
    "`offload=cpu`": ["recipe.offload=cpu"],
    "`offload=disk`": ["recipe.offload=disk"],
    "`quantize=int8`": ["recipe.quantize=int8"],
}
draw = random.Random(0)


def ids(count: int) -> list[int]:
    return [draw.randrange(50_000) for _ in range(count)]


MIXED = [(ids(draw.randint(8, 128)), draw.randint(16, 96)) for _ in range(2 * CLIENTS)]


def seconds(function, *arguments) -> float:
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def ask(server, prompt: list[int], count: int) -> str:
    return server.text(prompt=prompt, max_tokens=count, temperature=0, ignore_eos=True)


def generate(model, prompts: list[list[int]], count: int) -> None:
    longest = max(map(len, prompts))
    padded = torch.tensor([[50256] * (longest - len(prompt)) + prompt for prompt in prompts])
    mask = (padded != 50256).long()
    model.generate(
        padded, attention_mask=mask, max_new_tokens=count, eos_token_id=[], pad_token_id=50256
    )


def token_ms(complete, count: int = 64) -> float:
    prompt = ids(16)
    return 1000 * (seconds(complete, prompt, count + 1) - seconds(complete, prompt, 1)) / count


def rate(complete, clients: int, requests=MIXED) -> float:
    with ThreadPoolExecutor(clients) as pool:
        elapsed = seconds(lambda: list(pool.map(lambda request: complete(*request), requests)))
    return sum(count for _, count in requests) / elapsed


def padded_rate(model) -> float:
    batches = [MIXED[at : at + CLIENTS] for at in range(0, len(MIXED), CLIENTS)]
    elapsed = sum(
        seconds(generate, model, [prompt for prompt, _ in batch], max(n for _, n in batch))
        for batch in batches
    )
    return sum(count for _, count in MIXED) / elapsed


def bandwidth_ms() -> float:
    """The best time to read as many bytes as one token needs: every weight but the embedding."""
    values = torch.ones((SMALL.parameters - SMALL.vocabulary * SMALL.width) // 1024, 1024)
    ways = (values.sum, partial(values.mv, torch.ones(1024)))
    return 1000 * min(seconds(way) for way in ways for _ in range(10))


def in_turns(rounds: int, *measures) -> list[float]:
    samples = [[measure() for measure in measures] for _ in range(rounds)]
    return [median(column) for column in zip(*samples, strict=True)]


def speed(folder: Path) -> None:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.float32).eval()

    def theirs(prompt: list[int], count: int) -> None:
        generate(model, [prompt], count)

    with command(folder / "run", f"recipe.model={folder}/model") as server:
        ours = partial(ask, server)
        header("Work", "Ours", "Baseline", "Ratio", "Target")
        a, b = in_turns(5, partial(token_ms, ours), partial(token_ms, theirs))
        row("a token, one request", f"{a:.1f} ms", f"{b:.1f} ms", f"{b / a:.2f} as fast", "1.5")
        limit = bandwidth_ms()
        row("the same", f"{a:.1f} ms", f"{limit:.1f} ms (bandwidth)", f"{limit / a:.0%} of it", "")
        a, b = in_turns(9, *(partial(seconds, side, ids(128), 1) for side in (ours, theirs)))
        times = f"{1000 * a:.0f} ms", f"{1000 * b:.0f} ms"
        row("first token, 128-token prompt", *times, f"{a / b:.2f} as long", "at most 1.5")
        a, padded = in_turns(3, partial(rate, ours, CLIENTS), partial(padded_rate, model))
        for name, b, target in (
            ("transformers, one at a time", rate(theirs, 1, MIXED[:CLIENTS]), "3"),
            ("ours, one at a time", rate(ours, 1, MIXED[:CLIENTS]), "3"),
            ("transformers, padded batches", padded, "1"),
        ):
            row(
                "tokens a second, 16 clients",
                f"{a:.0f}",
                f"{b:.0f} ({name})",
                f"{a / b:.2f}",
                target,
            )


def variants(folder: Path) -> None:
    header("Engine", "A token", "Against plain", "Tokens a second, 16 clients", "Against plain")
    plain = None
    for name, keys in VARIANTS.items():
        keys = [f"recipe.model={folder}/model", "recipe.context=256", *keys]
        with command(folder / "run", *keys, f"recipe.offload_folder={folder}") as server:
            ours = partial(ask, server)
            token = median(token_ms(ours, 16) for _ in range(3))
            many = rate(ours, CLIENTS, MIXED[:CLIENTS])
        plain = plain or (token, many)
        row(
            name,
            f"{token:.1f} ms",
            f"{plain[0] / token:.2f}",
            f"{many:.0f}",
            f"{many / plain[1]:.2f}",
        )


def soak(folder: Path, count: int = 5000) -> None:
    with command(folder / "run", f"recipe.model={folder}/model", "recipe.context=256") as server:
        prompts = [ids(draw.randint(1, 24)) for _ in range(50)]
        wanted = [ask(server, prompt, 3) for prompt in prompts]
        assert len(set(wanted)) > 45, "crossed replies would not show"

        def one(number: int) -> str:
            kind, which = number % 10, number // 10 % len(prompts)
            which = (which + 7 * kind) % len(prompts)
            keys = {"prompt": prompts[which], "temperature": 0, "ignore_eos": True}
            if kind == 0:
                refused = server.post("/v1/completions", **keys, max_tokens=9999).status_code == 400
                return "refused" if refused else "wrong"
            if kind == 1:
                next(server.stream("/v1/completions", **keys, max_tokens=200, stream=True))
                return "left"
            reply = (server.text if kind % 2 else server.streamed_text)(**keys, max_tokens=3)
            return "right" if reply == wanted[which] else "wrong"

        outcomes, memory = Counter(), []
        with ThreadPoolExecutor(CLIENTS) as pool:
            for start in range(0, count, count // 5):
                outcomes.update(pool.map(one, range(start, start + count // 5)))
                memory.append(sum(p.memory_full_info().pss for p in server.processes()) / 1e6)
        eventually(lambda: server.metric("harness_sequences_running") == 0)
        late = server.metric("harness_compiles_after_warmup")
    header("Right", "Refused", "Left early", "Lost or crossed", "Late compiles", "MB, by fifths")
    counts = (outcomes[name] for name in ("right", "refused", "left", "wrong"))
    row(*counts, int(late), ", ".join(f"{size:.0f}" for size in memory))


if __name__ == "__main__":
    parts = {"speed": speed, "variants": variants, "soak": soak}
    with tempfile.TemporaryDirectory() as name:
        write_gptj(Path(name, "model"), SMALL, torch.float32)
        for part in sys.argv[1:] or parts:
            parts[part](Path(name))
