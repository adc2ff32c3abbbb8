"""Only a file that gives the right answers gets the name model.onnx."""

import errno
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.onnx._internal.exporter import _onnx_program

from harness.errors import ConfigError, WrongResultError
from harness.training.export.exportable import Exportable
from harness.training.export.onnx_file import write_verified
from tests.training.export.exporting import open_model

pytestmark = pytest.mark.slow

LAYER = torch.nn.Linear(3, 500)


def right(inputs):
    return {"y": inputs["x"] @ LAYER.weight.detach().numpy().T + LAYER.bias.detach().numpy()}


LINEAR = Exportable(
    module=LAYER,
    inputs={"x": "three numbers"},
    outputs={"y": "more numbers"},
    sample=lambda batch, random: {"x": random.random((batch, 3), np.float32)},
    reference=right,
)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda y: y + 0.01 * (len(y) > 3), "differs from the trained model .* batch size 8"),
        (lambda y: y * np.nan, "non-finite"),
        (lambda y: y[:1], "has shape"),
    ],
)
def test_a_difference_exits_6_and_leaves_no_model(tmp_path, change, message):
    (tmp_path / "model.onnx").write_text("an earlier export")
    model = replace(LINEAR, reference=lambda inputs: {"y": change(right(inputs)["y"])})
    with pytest.raises(WrongResultError, match=message) as caught:
        write_verified(model, tmp_path, {})
    assert caught.value.exit_code == 6
    assert list(tmp_path.iterdir()) == []


def test_large_weights_go_beside_the_model_and_stale_ones_go_away(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_onnx_program, "_LARGE_MODEL_THRESHOLD", 1000)
        assert write_verified(LINEAR, tmp_path, {}).files == ["model.onnx", "model.onnx.data"]
    inputs = {"x": np.ones((5, 3), np.float32)}
    assert open_model(tmp_path).run(["y"], inputs)[0] == pytest.approx(right(inputs)["y"], abs=1e-5)
    write_verified(LINEAR, tmp_path, {})
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


def test_a_full_disk_keeps_the_earlier_export(tmp_path, monkeypatch):
    def save(self, path):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(torch.onnx.ONNXProgram, "save", save)
    (tmp_path / "model.onnx").write_text("an earlier export")
    with pytest.raises(ConfigError, match="No space left"):
        write_verified(LINEAR, tmp_path, {})
    assert [path.read_text() for path in tmp_path.iterdir()] == ["an earlier export"]
