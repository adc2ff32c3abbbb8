"""The manifest: what a checkpoint holds. Writing it is what makes the checkpoint exist."""

import hashlib
import json
from typing import Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import to_jsonable_python

from harness.checkpoint.curve import LearningCurve
from harness.config.job import JobConfig

FORMAT = 1
MANIFEST = "manifest.json"


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class File(_Record):
    name: str = Field(pattern=r"^[\w-]+\.safetensors$")
    size: int
    crc32: int
    # A file holds rows `start` to `stop` of one split tensor, or else tensors that are whole.
    tensor: str | None = None
    start: int = 0
    stop: int = 0


class Position(_Record):
    """How far training has come. The schedule and the random state follow from the step."""

    step: int = 0
    # Batches taken from the data, which differs from `step` once the batch size has changed.
    batches: int = 0

    def advanced(self) -> "Position":
        return Position(step=self.step + 1, batches=self.batches + 1)


class Manifest(_Record):
    format: int
    position: Position
    global_batch: int
    steps_per_epoch: int
    # What a run must agree on to resume from here.
    identity: dict[str, Any]
    # The whole config of the run that wrote it.
    config: dict[str, Any]
    # Type and shape, such as `float32[512, 13]`.
    tensors: dict[str, str]
    files: list[File]
    # The fingerprint of the files that it was trained on, if it was trained on files.
    data: str | None = None
    curve: LearningCurve | None = None

    def sealed(self) -> bytes:
        """The file's contents, with their checksum."""
        fields = json.loads(self.model_dump_json())
        return json.dumps(fields | {"checksum": checksum_of(fields)}, indent=1).encode()


def checksum_of(fields: dict[str, Any]) -> str:
    """Of the values and not the text, so that other line ends or indentation do no harm."""
    covered = {key: value for key, value in fields.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(covered, sort_keys=True).encode()).hexdigest()


def identity_of(config: JobConfig) -> dict[str, Any]:
    assert config.recipe
    return {"recipe": config.recipe.identity(), "train": {"optimizer": config.train.optimizer}}


def config_differences(saved: Any, wanted: Any, config: JobConfig) -> list[str]:
    """As `differences`, for parts of `config`, which may have gained keys since the save."""
    return differences(_with_added_keys(saved, wanted, config), wanted)


def _with_added_keys(saved: Any, wanted: Any, section: Any) -> Any:
    """A key that was added had its class's default. Without one, any value is taken to agree."""
    if not (
        isinstance(saved, dict) and isinstance(wanted, dict) and isinstance(section, BaseModel)
    ):
        return saved
    filled = wanted | saved
    for name, value in wanted.items():
        field = type(section).model_fields.get(name)
        if name in saved:
            filled[name] = _with_added_keys(saved[name], value, getattr(section, name, None))
        elif field and not field.is_required():
            filled[name] = to_jsonable_python(field.get_default(call_default_factory=True))
    return filled


def differences(saved: Any, wanted: Any, key: str = "") -> list[str]:
    """`key is A there and B here`, for each leaf that differs."""
    if isinstance(saved, dict) and isinstance(wanted, dict):
        prefix = f"{key}." if key else ""
        return [
            line
            for name in saved | wanted
            for line in differences(saved.get(name), wanted.get(name), f"{prefix}{name}")
        ]
    return [] if saved == wanted else [f"{key} is {_show(saved)} there and {_show(wanted)} here"]


def _show(value: Any) -> str:
    text = "absent" if value is None else str(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
