"""Run as a program by test_on_xla: serves the same requests in several ways, and prints JSON."""

import json
import random
import sys

from tests.engines import answer, ids, make_runner, on_xla, order

CASES = {
    "1 device": (1, {}),
    "2 devices": (2, {}),
    "4 devices": (4, {}),
    "8 devices": (8, {}),
    "2 replicas": (4, {"tensor_parallel": 2, "slots": 8}),
    "cpu offload": (1, {"offload": "cpu"}),
    "disk offload": (2, {"offload": "disk"}),
    "int8": (2, {"quantize": "int8", "dtype": "bfloat16"}),
}
PROMPTS = [list(range(length, 2 * length)) for length in (1, 7, 16, 17, 40)]


def orders():
    return [
        *(order(number, prompt) for number, prompt in enumerate(PROMPTS)),
        order(10, PROMPTS[-1], temperature=1.0, seed=5),
        order(11, list(range(29)), beams=3),
        order(12, PROMPTS[-1], 0, prompt_logprobs=True),
    ]


def replies(runner):
    *generated, (scored,) = answer(runner, orders())
    return {"tokens": list(map(ids, generated)), "logprobs": [t.logprob for t in scored.prompt]}


def random_orders(count, context):
    draw = random.Random(0)
    for number in range(count):
        yield order(
            number,
            [draw.randrange(300) for _ in range(draw.randint(1, context - 6))],
            draw.randint(0, 6),
            beams=draw.choice([1, 1, 1, 2]),
            temperature=draw.choice([0, draw.random()]),
            top_k=draw.randrange(20),
            top_p=draw.random(),
            repetition_penalty=1 + draw.random(),
            logprobs=draw.choice([None, 0, 3]),
            prompt_logprobs=draw.random() < 0.2,
        )


def serve(runtime, folder, keys, extra=0):
    runner = make_runner(folder, runtime, **keys)
    runner.warm_up(lambda: None)
    warm = runtime.compiles()
    found = replies(runner)
    endings = answer(runner, list(random_orders(extra, runner.shapes.context)))

    def held(*groups):
        blocks = [runner.grid.bytes_held(tensor) for group in groups for tensor in group.values()]
        return list(map(sum, zip(*blocks, strict=True)))

    return found | {
        "endings": [updates[-1].finish for updates in endings],
        "compiles": warm,
        "late_compiles": runtime.compiles() - warm,
        "fallbacks": runtime.fallbacks(),
        "weight_bytes": held(runner.outer, *runner.layers),
        "cache_bytes": held(*runner.caches),
    }


if __name__ == "__main__":
    folder = sys.argv[1]
    results = {
        name: on_xla(devices, serve, folder, keys) for name, (devices, keys) in CASES.items()
    }
    results["lazy"] = on_xla(2, serve, folder, {}, execution="lazy")
    results["random"] = on_xla(1, serve, folder, {"context": 160, "prefill_chunk": 48}, 200)
    print(json.dumps(results))
