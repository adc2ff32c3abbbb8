"""DLRM's parts that need no device."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from harness.errors import ConfigError
from harness.placement import Placement
from recipes.dlrm.criteo import ROW
from recipes.dlrm.data import Features
from recipes.dlrm.model import initial_weights
from recipes.dlrm.recipe import ClickScores
from tests.jobs import TINY_DLRM, config_of
from tests.recipes.dlrm.plain_dlrm import batches_of

ODD_WIDTH = config_of(*TINY_DLRM, "recipe.model.width=3", "recipe.model.bottom=[3,3]").recipe


@pytest.mark.parametrize(
    ("name", "rows", "top_inputs", "tables"),
    [("dlrm_kaggle", 33_762_577, 367, "2.16 GB"), ("dlrm_terabyte", 187_767_399, 479, "96.1 GB")],
)
def test_published_sizes(name, rows, top_inputs, tables):
    config = config_of(f"recipe={name}")
    model = config.recipe.model
    assert (model.total_rows, model.layers["top.0"][0]) == (rows, top_inputs)
    needs = config.recipe.needs(config, Placement(device="cpu", reason="", devices=8, processes=1))
    assert tables in needs.summary
    assert 1 < needs.device_bytes / (rows * model.width * 4 / 8) < 1.1
    assert needs.process_bytes > 700e6, "a save holds about 530 MB beside the shuffle"


@given(st.integers(0, 53), st.integers(0, 53))
def test_table_rows_do_not_depend_on_the_split(a, b):
    _, rows = initial_weights(ODD_WIDTH, 5)
    start, stop = sorted((a, b))
    assert torch.equal(rows(start, stop), rows(0, 53)[start:stop])


def test_each_table_fills_its_own_range():
    spec = config_of(*TINY_DLRM, "recipe.model.tables=[10000,400]").recipe
    large, small = initial_weights(spec, 0)[1](0, 10400).split([10000, 400])
    for table, limit in ((large, 0.01), (small, 0.05)):
        assert 0.99 * limit < table.max() <= limit
        assert 0.99 * limit < -table.min() <= limit


def test_criteo_rows_become_features():
    rows = np.zeros(1, ROW)
    rows["dense"][0, :3] = -2, 0, 6
    rows["sparse"][0, :2] = 2**32 - 1, 10008
    features = Features(config_of("recipe=dlrm").recipe.model)(rows)
    assert features["dense"][0, :3] == pytest.approx([0, 0, np.log(7)])
    assert features["ids"][0, :3, 0].tolist() == [(2**32 - 1) % 10007, 10007 + 1, 2 * 10007]


def test_an_epoch_holds_every_training_row_once_and_no_held_out_row():
    def keys(batches):
        return sorted(
            (*dense, *ids.ravel())
            for batch in batches
            for dense, ids, weight in zip(
                batch["dense"], batch["ids"], batch["weights"], strict=True
            )
            if weight
        )

    shuffled = batches_of(config_of(*TINY_DLRM))
    in_order = batches_of(config_of(*TINY_DLRM, "recipe.data.shuffle=false"))
    second_epoch = [batch for batch, _ in zip(shuffled.training(17), range(17), strict=False)]
    first_epoch = [batch for batch, _ in zip(in_order.training(0), range(17), strict=False)]
    assert len(keys(second_epoch)) == 400
    assert keys(second_epoch) == keys(first_epoch)
    assert not np.array_equal(second_epoch[0]["ids"], first_epoch[0]["ids"])
    assert [batch["weights"].sum() for batch in second_epoch] == pytest.approx([1] * 17)


@pytest.mark.parametrize("spread", [0.0, 0.05, 3.0])
def test_auc_agrees_with_scikit_learn(spread):
    random = np.random.default_rng(0)
    labels = (random.random(20_000) < 0.25).astype(np.float32)
    logits = ((labels + random.normal(size=len(labels))) * spread - 0.1).astype(np.float32)
    scores = ClickScores()
    for part in np.array_split(np.arange(len(labels)), 7):
        scores.add(logits[part], labels[part])
    assert scores.metrics()["auc"] == pytest.approx(roc_auc_score(labels, logits), abs=1e-5)


def test_auc_is_absent_with_one_class():
    scores = ClickScores()
    scores.add(np.float32([0.5, -1]), np.float32([0, 0]))
    assert "auc" not in scores.metrics()
    assert scores.metrics()["accuracy"] == 0.5


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("recipe.model.width=8", "must end in width=8"),
        ("recipe.model.top=[4,2]", "must end in 1"),
        ("recipe.model.rows=100000000", "over the"),
        ("recipe.model.rows=null", "set rows"),
    ],
)
def test_a_model_that_does_not_fit_together_is_refused(override, words):
    with pytest.raises(ConfigError, match=words):
        config_of("recipe=dlrm", override)
