"""What an error that no signature knows suggests, by its deepest frame."""

import re

from harness.explain.catalogue import Signature, guesses
from harness.explain.errors import Frame, LoggedError
from harness.explain.matching import holds

# These only pass a call on, or raise again what another thread or process raised.
_PLUMBING = re.compile(
    r"^<frozen|/python[\d.]*/(?!.*-packages/)|torch/(?:nn/modules/module|_utils|_ops|utils/_\w+)\.py"
    r"|/traceback_util\.py"
)
_PACKAGE = re.compile(r"(?:-packages/(?:[^/]+\.egg/)?|^(?=(?:torch|torch_xla|jax)/))(\w+)")


def guess(error: LoggedError) -> tuple[Signature, str]:
    """The first guess that fits, and its cause with the places filled in."""
    frames = [frame for frame in error.frames if not _PLUMBING.search(frame.file)]
    deepest = frames[-1] if frames else None
    own = next((frame for frame in reversed(frames) if not package_of(frame)), None)
    package = package_of(deepest) if deepest else None
    owner = f"package {package}" if package else "user code"
    place = f"{owner} {_short(deepest)}" if deepest else ""
    message = f"kind {error.kind} {error.type} {error.message}"
    chosen = next(
        one
        for one in guesses()
        if (not one.frames or holds(place, one.frames))
        and (not one.match or holds(message, one.match))
    )
    cause = chosen.cause.format(package=package)
    if deepest:
        cause += f" It was raised at {_short(deepest)}"
        cause += f", reached from {own}." if own and own is not deepest else "."
    return chosen, cause


def package_of(frame: Frame) -> str | None:
    found = _PACKAGE.search(frame.file.replace("\\", "/"))
    return found[1] if found else None


def _short(frame: Frame) -> str:
    return str(frame).rpartition("-packages/")[2]
