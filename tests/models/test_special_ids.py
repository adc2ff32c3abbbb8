import json

import pytest

from harness.errors import InputError
from harness.models.special_ids import with_special_ids
from harness.models.weights.config import read_architecture
from tests.language_models import END_ID, TOKENIZER_IDS, VOCABULARY, write_tokenizer

END_OF_TURN = TOKENIZER_IDS
# What CodeGen's first revisions have. In its tokenizer and in ours, they are ordinary characters.
LEFT_OVER = {"bos_token_id": 1, "eos_token_id": 2}


def special_ids(folder, config, generation=None, *, named=True):
    tokenizer = write_tokenizer(folder)
    tokenizer.add_special_tokens(["<|end_of_turn|>"])
    if not named:
        (folder / "tokenizer_config.json").unlink()
    keys = {"model_type": "codegen", "vocab_size": VOCABULARY} | config
    (folder / "config.json").write_text(json.dumps(keys))
    if generation is not None:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    model = with_special_ids(read_architecture(folder), folder, tokenizer)
    return model.bos_id, model.eos_ids


@pytest.mark.parametrize("generation", [None, LEFT_OVER])
def test_the_tokenizer_is_believed_over_ids_that_are_text(tmp_path, generation):
    assert special_ids(tmp_path, LEFT_OVER, generation) == (END_ID, (END_ID,))


@pytest.mark.parametrize(
    ("ends", "expected"),
    [
        ([END_OF_TURN, END_ID, VOCABULARY], (END_ID, END_OF_TURN)),
        # Somebody chose to end at this character, since config.json does not have it.
        (17, (END_ID, 17)),
        (None, (END_ID,)),
    ],
)
def test_the_ends_of_generation_config_count(tmp_path, ends, expected):
    assert special_ids(tmp_path, {"eos_token_id": END_ID}, {"eos_token_id": ends})[1] == expected


def test_the_config_counts_where_the_tokenizer_names_nothing(tmp_path):
    config = {"bos_token_id": END_OF_TURN, "eos_token_id": [2, END_ID]}
    assert special_ids(tmp_path, config, named=False) == (END_OF_TURN, (END_ID,))


@pytest.mark.parametrize("ends", ["</s>", [1, None], True])
def test_an_end_that_is_no_id_is_refused(tmp_path, ends):
    with pytest.raises(InputError, match=r"generation_config\.json: eos_token_id is"):
        special_ids(tmp_path, {}, {"eos_token_id": ends})
