"""Exported files, fed as the docs say, give the metrics that training reported."""

import json

import numpy as np
import onnx
import pytest
from PIL import Image
from sklearn.metrics import log_loss
from torchvision import transforms

from recipes.dlrm.data import open_source
from recipes.resnet50.images.listing import list_images
from tests.recipes.resnet50.small import SMALL, write_colours
from tests.support import run_harness
from tests.training.export.exporting import TABLES, TINY_DLRM, export_here, open_model
from tests.training.export.training import train_here, worker_for

pytestmark = pytest.mark.slow

BAGS = ("recipe.model.bag_size=3", "recipe.model.self_interaction=true")
AS_THEY_ARE = ("recipe.data.generator=upstream", "recipe.model.interaction=cat")


@pytest.mark.parametrize("keys", [BAGS, AS_THEY_ARE], ids=["counts in bags", "plain features"])
def test_dlrm_gives_the_held_out_loss_of_its_run(tmp_path, keys):
    metrics = train_here(tmp_path / "run", *TINY_DLRM, *keys)
    export_here(tmp_path / "run", tmp_path / "out")
    spec = worker_for(*TINY_DLRM, *keys)[0].config.recipe
    rows = open_source(spec, [], seed=0, batch=128)(800, 1000)
    inputs = {"dense": rows["dense"].astype(np.float32), "ids": rows["sparse"].astype(np.int64)}
    if keys == BAGS:
        inputs["in_bag"] = (np.arange(3) < rows["bag"][:, :, None]).astype(np.float32)
    else:
        inputs["ids"] = inputs["ids"][:, :, 0]
    (click,) = open_model(tmp_path / "out").run(["probability"], inputs)
    losses = -rows["label"] * np.log(click) - (1 - rows["label"]) * np.log1p(-click)
    assert losses.mean() == pytest.approx(metrics["log_loss"], rel=1e-5)


def test_the_command_needs_no_torch_xla_and_takes_hashes(tmp_path, dlrm_run):
    (tmp_path / "torch_xla.py").write_text("raise SystemExit('torch_xla was imported')")
    output, env = tmp_path / "out", {"PYTHONPATH": str(tmp_path)}
    done = run_harness(output, "export", f"checkpoint='{dlrm_run}'", env=env)
    assert done.metrics["max_difference"] < 1e-5
    assert done.result["export"]["step"] == 4
    assert done.result["export"]["files"] == ["model.onnx"]
    assert "int64[batch, 3]" in done.text and "Warning" not in done.text
    onnx.checker.check_model(output / "model.onnx", full_check=True)
    assert b"recipes/dlrm" not in (output / "model.onnx").read_bytes()

    hashes = np.array([0xFFFFFFF0, 0x80000001, 12345])
    ids = np.stack([hashes, hashes.astype(np.int32), hashes % TABLES, hashes + 1])
    (logit,) = open_model(output).run(["logit"], {"dense": np.ones((4, 5), "f4"), "ids": ids})
    assert logit[1:3] == pytest.approx([logit[0]] * 2)
    assert logit[3] != pytest.approx(logit[0])


def test_resnet_gives_the_held_out_loss_of_its_run_without_the_folder(tmp_path):
    folder = write_colours(tmp_path / "colours")
    keys = f"recipe.data.path='{folder}'", "recipe.data.augment=false", "train.lr=0.002"
    metrics = train_here(tmp_path / "run", *SMALL, *keys, "train.epochs=2")
    prepare = transforms.Compose(
        [
            transforms.Resize((40, 40)),
            transforms.ToTensor(),
            transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )
    held_out = list_images(str(folder)).held_out
    images = np.stack([prepare(Image.open(held_out.path(n))) for n in range(len(held_out))])
    folder.rename(tmp_path / "elsewhere")

    export_here(tmp_path / "run", tmp_path / "out")
    session = open_model(tmp_path / "out")
    odds = np.exp(session.run(["logits"], {"images": images})[0])
    loss = log_loss(held_out.labels, odds / odds.sum(1, keepdims=True))
    assert loss == pytest.approx(metrics["log_loss"], rel=1e-3)
    names = session.get_modelmeta().custom_metadata_map["class_names"]
    assert json.loads(names) == ["blue", "green", "red"]
