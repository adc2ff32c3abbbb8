"""Through the unchanged `openai` client, against transformers."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.language_models import END_ID, END_OF_TEXT

PROMPT = "The capital of France is"


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


@pytest.fixture
def complete(client):
    def call(prompt=PROMPT, **keys):
        return client.completions.create(model="any", prompt=prompt, **{"temperature": 0} | keys)

    return call


def test_greedy_text_and_usage(complete, oracle):
    reply = complete()
    assert reply.choices[0].text == oracle.text(PROMPT, 16)
    assert reply.choices[0].finish_reason == "length"
    assert reply.usage.prompt_tokens == len(oracle.encode(PROMPT))
    assert reply.usage.completion_tokens == 16


def test_the_model_may_be_left_out_and_is_listed(server, client, oracle):
    assert server.text(prompt=PROMPT, temperature=0) == oracle.text(PROMPT, 16)
    assert [model.id for model in client.models.list()] == [str(oracle.folder)]


def test_each_prompt_of_a_list_gets_what_it_gets_alone(complete, oracle):
    prompts = ["a", PROMPT, "def main():\n    print(" * 5, "🤗 한국어", "Rome", "again"]
    wanted = [oracle.text(prompt, 16) for prompt in prompts]
    for given in (prompts, [oracle.encode(prompt) for prompt in prompts]):
        choices = complete(given).choices
        assert [(choice.index, choice.text) for choice in choices] == list(enumerate(wanted))


@pytest.mark.parametrize("seed", range(4))
def test_a_stream_adds_up_to_the_plain_reply(complete, seed):
    keys = {"temperature": 1.5, "seed": seed, "max_tokens": 60, "n": 2, "stop": ["e t", "z"]}
    texts = ["", ""]
    *chunks, last = complete(stream=True, stream_options={"include_usage": True}, **keys)
    for chunk in chunks:
        texts[chunk.choices[0].index] += chunk.choices[0].text
    plain = complete(**keys)
    assert texts == [choice.text for choice in plain.choices]
    assert (last.choices, last.usage.total_tokens) == ([], plain.usage.total_tokens)


def test_a_stop_string_cuts_the_text_and_ends_the_decoding(server, complete):
    whole = complete(max_tokens=40).choices[0].text
    stop = whole[5:8]
    reply = complete(max_tokens=100, stop=[stop, *"§±¶¬µ"])
    assert reply.choices[0].text == whole[: whole.index(stop)]
    assert reply.choices[0].finish_reason == "stop"
    assert reply.usage.completion_tokens < 12
    assert server.metric("harness_sequences_running") == 0


def test_a_seed_repeats_whatever_else_is_in_the_batch(complete):
    def sample(seed):
        return complete(temperature=1, top_p=0.9, seed=seed, max_tokens=24).choices[0].text

    alone = [sample(seed) for seed in range(8)]
    with ThreadPoolExecutor(8) as clients:
        assert list(clients.map(sample, range(8))) == alone
    assert len(set(alone)) == 8


def test_best_of_returns_the_likeliest_per_token(complete):
    keys = {"temperature": 1, "seed": 3, "logprobs": 0}
    everyone = complete(n=5, **keys).choices
    everyone.sort(key=lambda c: -sum(c.logprobs.token_logprobs) / len(c.logprobs.tokens))
    best = complete(n=2, best_of=5, **keys).choices
    assert [choice.text for choice in best] == [choice.text for choice in everyone[:2]]


@pytest.mark.parametrize(
    "keys", [{"num_beams": 3, "length_penalty": 0.7}, {"repetition_penalty": 1.7}]
)
def test_options_beyond_openais_act_as_in_transformers(complete, oracle, keys):
    assert complete(extra_body=keys).choices[0].text == oracle.text(PROMPT, 16, **keys)


def test_logit_bias_can_force_the_end_of_text(complete):
    [choice] = complete(logit_bias={str(END_ID): 100}, logprobs=1).choices
    assert (choice.text, choice.finish_reason) == ("", "stop")
    assert choice.logprobs.tokens == [END_OF_TEXT]


def test_a_bad_word_never_comes(complete, oracle):
    [token] = oracle.encode("x")
    keys = {"logit_bias": {str(token): 100}}
    assert complete(**keys).choices[0].text == "x" * 16
    assert "x" not in complete(**keys, extra_body={"bad_words": ["x"]}).choices[0].text


def test_scoring_as_lm_evaluation_harness_asks_for_it(complete, oracle):
    prompts = [oracle.encode(PROMPT), oracle.encode("🤗 Once upon a time there was " * 3)]
    choices = complete(prompts, max_tokens=1, logprobs=1, echo=True, seed=1234).choices
    for ids, choice in zip(prompts, choices, strict=True):
        first, *scores = choice.logprobs.token_logprobs
        assert first is None
        assert scores == pytest.approx(oracle.logprobs(ids + oracle.generate(ids, 1)), abs=1e-4)
        assert len(choice.logprobs.top_logprobs) == len(ids) + 1
        assert choice.text.startswith(oracle.tokenizer.decode(ids))
        assert scores[-1] in choice.logprobs.top_logprobs[-1].values()


def test_a_prompt_can_be_scored_with_no_new_token(complete, oracle):
    [choice] = complete(max_tokens=0, logprobs=10, echo=True).choices
    assert choice.text == PROMPT
    wanted = oracle.logprobs(oracle.encode(PROMPT))
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(wanted, abs=1e-4)


def test_tokenizer_routes(server, oracle):
    assert server.http.get("/tokenizer_info").json()["eos_token"] == END_OF_TEXT
    tokens = server.ok("/tokenize", prompt="héllo 🤗", add_special_tokens=False)["tokens"]
    assert tokens == oracle.encode("héllo 🤗")
    assert server.ok("/detokenize", tokens=tokens) == {"prompt": "héllo 🤗"}


def test_the_context_may_be_filled_but_not_passed(complete, oracle):
    ids = [5] * 100
    assert complete(ids, max_tokens=28, extra_body={"ignore_eos": True}).usage.total_tokens == 128
    with pytest.raises(openai.BadRequestError, match=r"128 .* 129: 100 in the prompt and 29 new"):
        complete(ids, max_tokens=29)
    cut = complete([7] * 500 + ids, max_tokens=8, extra_body={"truncate_prompt_tokens": 100})
    assert cut.choices[0].text == complete(ids, max_tokens=8).choices[0].text
