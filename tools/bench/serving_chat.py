"""SmolLM2-135M-Instruct in fp32, through the `openai` client, beside transformers.

    .venv/bin/python tools/bench/serving_chat.py [replies] [speed] [load=GUIDELLM]

replies   greedy replies over several turns, on one device and sharded over three
speed     tokens a second for one client and for eight, taking turns with `generate`
load      GUIDELLM is the `guidellm` program, which then sends requests to both of OpenAI's routes
"""

import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from statistics import median

from openai import OpenAI
from runs import header, row
from served import command

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLIENTS, TOKENS, ROUNDS = 8, 48, 3
KEYS = ("recipe=llm", f"recipe.model={SMOL}", "recipe.dtype=fp32", "recipe.context=256")
TURNS = (
    "What is the capital of France?",
    "And that of Italy?",
    "Say hello in French, with an emoji 🙂",
    "Write a Python function that adds two numbers.",
)


@cache
def reference():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32").eval()
    return model, AutoTokenizer.from_pretrained(SMOL, padding_side="left")


def generate(chats: list[list[dict]], **keys) -> list[str]:
    model, tokenizer = reference()
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    made = model.generate(**batch, max_new_tokens=TOKENS, do_sample=False, **keys)
    return tokenizer.batch_decode(made[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)


def ask(server):
    create = OpenAI(base_url=f"{server.url}/v1", api_key="none").chat.completions.create
    return partial(create, model=SMOL, temperature=0, max_completion_tokens=TOKENS)


@cache
def conversation() -> list[dict]:
    messages = []
    for content in TURNS:
        messages.append({"role": "user", "content": content})
        messages.append({"role": "assistant", "content": generate([messages])[0]})
    return messages


def same_replies(server) -> list[str]:
    """Count the turns that equal transformers', plain and streamed."""
    messages, create, plain, streamed = conversation(), ask(server), 0, 0
    for at in range(1, len(messages), 2):
        wanted, chunks = messages[at]["content"], create(messages=messages[:at], stream=True)
        streamed += "".join(chunk.choices[0].delta.content for chunk in chunks) == wanted
        plain += create(messages=messages[:at]).choices[0].message.content == wanted
    return [f"{count} of {len(TURNS)}" for count in (plain, streamed)]


def speed(server) -> None:
    create = partial(ask(server), extra_body={"ignore_eos": True})

    def ours(chats: list[list[dict]]) -> None:
        with ThreadPoolExecutor(len(chats)) as pool:
            list(pool.map(lambda messages: create(messages=messages), chats))

    def rate(complete, clients: int, number: int) -> float:
        # Only the template's system prompt is shared, as it is between real users.
        topics = [f"{number}.{clients}.{client}: {TURNS[client % 4]}" for client in range(clients)]
        began = time.perf_counter()
        complete([[{"role": "user", "content": topic}] for topic in topics])
        return clients * TOKENS / (time.perf_counter() - began)

    reference()
    header("Clients", "Our tokens a second", "transformers'", "Ratio")
    for clients in (1, CLIENTS):
        sides = (ours, partial(generate, min_new_tokens=TOKENS))
        rounds = [[rate(side, clients, number) for side in sides] for number in range(ROUNDS)]
        a, b = map(median, zip(*rounds, strict=True))
        row(clients, f"{a:.1f}", f"{b:.1f}", f"{a / b:.2f}")


def load(server, program: str, folder: Path) -> None:
    header("Route", "Completed", "Failed", "Responses other than 200")
    for route in ("/v1/completions", "/v1/chat/completions"):
        report = folder / "guidellm.json"
        flags = {
            "backend": f"kind=openai_http,target={server.url},request_format={route}",
            "profile": f"kind=concurrent,streams={CLIENTS}",
            "constraint": f"kind=max_requests,count={2 * CLIENTS}",
            "data": "kind=synthetic_text,prompt_tokens=32,output_tokens=16",
            "output": f"kind=json,path={report}",
        }
        words = [f"--{flag}={value}" for flag, value in flags.items()]
        subprocess.run([program, "run", *words], stdout=sys.stderr, check=True)
        totals = json.loads(report.read_text())["benchmarks"][0]["metrics"]["request_totals"]
        lines = server.http.get("/metrics").text.splitlines()
        others = [n for n in lines if n.startswith("harness_responses_total") and '"200"' not in n]
        # `/health` says 503 while the model loads.
        others = [line for line in others if 'protocol="tgi",status="503"' not in line]
        row(f"`{route}`", totals["successful"], totals["errored"], "; ".join(others) or "none")


def main(folder: Path, parts: dict[str, str]) -> None:
    with command(folder / "one", *KEYS, f"recipe.slots={CLIENTS}") as server:
        if "speed" in parts:
            speed(server)
        if "load" in parts:
            load(server, parts["load"], folder)
        if "replies" in parts:
            header("Devices", "Replies equal to transformers'", "Streamed")
            row(1, *same_replies(server))
    if "replies" in parts:
        sharded = ("runtime.devices=3", "recipe.tensor_parallel=3", "recipe.slots=1")
        with command(folder / "three", *KEYS, *sharded) as server:
            row(3, *same_replies(server))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        words = sys.argv[1:] or ["replies", "speed"]
        main(Path(name), dict(word.partition("=")[::2] for word in words))
