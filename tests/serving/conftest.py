import pytest

from tests.language_models import write_model
from tests.servers import in_process
from tests.tokenizer_files import TEMPLATE, write_like_llama2


class Oracle:
    """What transformers makes of the same model."""

    def __init__(self, folder, model):
        from transformers import AutoTokenizer

        self.folder, self.model = folder, model
        self.tokenizer = AutoTokenizer.from_pretrained(folder)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def generate(self, ids, count, **keys):
        import torch

        textless = list(range(len(self.tokenizer), self.model.config.vocab_size))
        prompt = torch.tensor([ids])
        made = self.model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=count,
            suppress_tokens=textless,
            pad_token_id=0,
            **keys,
        )
        return made[0, len(ids) :].tolist()

    def text(self, prompt, count, **keys):
        made = self.generate(self.encode(prompt), count, **keys)
        return self.tokenizer.decode(made, skip_special_tokens=True)

    def reply(self, messages, count, **variables):
        """The prompt's ids, the greedy reply's, and its text."""
        keys = {"add_generation_prompt": True, "return_dict": False} | variables
        prompt = self.tokenizer.apply_chat_template(messages, **keys)
        made = self.generate(prompt, count)
        return prompt, made, self.tokenizer.decode(made, skip_special_tokens=True)

    def logprobs(self, ids):
        """Of each token but the first."""
        import torch

        with torch.no_grad():
            scores = self.model(torch.tensor([ids])).logits[0].log_softmax(-1)
        return [scores[at, token].item() for at, token in enumerate(ids[1:])]


@pytest.fixture(scope="session")
def oracle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return Oracle(folder, write_model(folder))


@pytest.fixture(scope="session")
def server(oracle):
    with in_process(oracle.folder) as running:
        yield running


@pytest.fixture(scope="session")
def chat_oracle(tmp_path_factory):
    """A model with a tokenizer like Llama 2's, and a template."""
    model = write_model(folder := tmp_path_factory.mktemp("chat"))
    # Random bytes are seldom text, so this model leaves them out.
    model.lm_head.bias.data[3:259] = -30
    model.save_pretrained(folder)
    write_like_llama2(folder, chat_template=TEMPLATE)
    return Oracle(folder, model)


@pytest.fixture(scope="session")
def chat_server(chat_oracle):
    with in_process(chat_oracle.folder) as running:
        yield running
