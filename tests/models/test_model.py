"""The model and the engine on the eager runtime, against transformers."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.engines import answer, cached_logits, ids, make_runner, order
from tests.language_models import CONTEXT, VOCABULARY, pythia_folder, save_model, write_model

TOKENS = np.random.default_rng(0).integers(1, VOCABULARY, CONTEXT).tolist()


@pytest.fixture(scope="module")
def gptj(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gptj")
    return folder, write_model(folder)


@torch.no_grad()
def their_logits(model, tokens):
    return model(torch.tensor([tokens])).logits[0]


def their_tokens(model, prompt, count, **keys):
    prompts = torch.tensor([prompt])
    mask = torch.ones_like(prompts)
    made = model.generate(prompts, attention_mask=mask, max_new_tokens=count, **keys)
    return made[:, len(prompt) :].tolist()


@pytest.mark.parametrize(
    ("keys", "error"),
    [({"dtype": "bfloat16"}, 0.03), ({"dtype": "float16"}, 0.004), ({"quantize": "int8"}, 0.06)],
)
def test_narrow_weights_stay_close_to_fp32(gptj, keys, error):
    folder, model = gptj
    logits = cached_logits(make_runner(folder, **keys), TOKENS)
    assert logits.dtype == np.float32
    assert 0 < np.abs(logits - their_logits(model, TOKENS).numpy()).mean() < error


def test_greedy_text_of_pythia_equals_that_of_transformers():
    folder = pythia_folder()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    texts = ["The capital of France is", "def fibonacci(n):\n", "It was a dark, cold night. " * 6]
    prompts = [tokenizer(text).input_ids for text in texts]
    expected = [their_tokens(model, prompt, 16)[0] for prompt in prompts]
    orders = [order(n, prompt, 16, stop_ids=[0]) for n, prompt in enumerate(prompts)]
    runner = make_runner(folder)
    assert len(prompts[-1]) > 2 * runner.shapes.chunk
    assert [ids(*answer(runner, [one])) for one in orders] == expected
    assert list(map(ids, answer(runner, orders))) == expected


def test_logprobs_are_the_models_own_for_the_prompt_too(gptj):
    folder, model = gptj
    keys = {"logprobs": 3, "prompt_logprobs": True, "temperature": 0.5, "logit_bias": [(9, 5)]}
    orders = [order(0, TOKENS[:33], 4, **keys), order(1, TOKENS[:33], 0, **keys)]
    updates, (scored,) = answer(make_runner(folder), orders)
    tokens = updates[0].prompt + [token for update in updates for token in update.tokens]
    sequence = TOKENS[:33] + ids(updates)
    assert [token.id for token in tokens] == sequence[1:]
    for token, row in zip(tokens, their_logits(model, sequence[:-1]).log_softmax(-1), strict=True):
        assert token.logprob == pytest.approx(row[token.id].item(), abs=1e-4)
        assert [other for other, _ in token.top] == row.topk(3).indices.tolist()
    assert (scored.prompt, scored.tokens, scored.finish) == (updates[0].prompt, [], "length")


@pytest.mark.parametrize("length_penalty", [0.0, 1.0, 2.0])
@pytest.mark.parametrize("stops", [1, 25])
def test_beams_equal_those_of_transformers(gptj, length_penalty, stops):
    folder, model = gptj
    prompt, stop_ids = TOKENS[:27], list(range(stops))
    keys = {"length_penalty": length_penalty, "repetition_penalty": 1.2}
    search = {"num_beams": 4, "num_return_sequences": 4, "eos_token_id": stop_ids}
    expected = their_tokens(model, prompt, 40, pad_token_id=VOCABULARY, **search, **keys)
    ((update,),) = answer(
        make_runner(folder), [order(0, prompt, 40, beams=4, stop_ids=stop_ids, **keys)]
    )
    unpadded = [[token for token in beam if token != VOCABULARY] for beam in expected]
    assert [[token.id for token in beam.tokens] for beam in update.beams] == unpadded


def test_an_overflow_is_an_error_that_spares_its_neighbour_and_the_slots_next_user(tmp_path):
    model = write_model(tmp_path)
    with torch.no_grad():
        model.transformer.wte.weight[7] = 1e5  # past the largest fp16
    save_model(model, tmp_path)
    runner = make_runner(tmp_path, dtype="float16", slots=2)
    (clean,) = answer(runner, [order(0, [1, 2])])
    orders = [order(1, [1, 2, *[7] * 20]), order(2, [1, 2]), order(3, [1, 2])]
    (failed,), beside, after = answer(runner, orders)
    assert (failed.finish, failed.tokens) == ("error", [])
    assert "not finite" in failed.error
    assert ids(beside) == ids(after) == ids(clean)
