"""What a checkout offers to programs, as JSON: `released/surface.json` is that of the release.

cd CHECKOUT && PYTHONPATH=. python PATH/TO/surface.py
"""

import ast
import dataclasses
import inspect
import json
import re
from enum import Enum
from importlib import import_module
from inspect import Parameter
from pathlib import Path
from pkgutil import resolve_name
from unittest.mock import MagicMock

import hydra
from omegaconf import OmegaConf
from pydantic import BaseModel

import harness

CHECKOUT = Path(harness.__file__).parent.parent
# Every public class and function that these define is promised.
MODULES = [
    "harness.config.job",
    "harness.config.schema",
    "harness.config.serve",
    "harness.errors",
    "harness.placement",
    "harness.preflight.findings",
    "harness.runtime.protocol",
    "harness.runtime.reporter",
    "harness.runtime.worker",
    "harness.training.loop",
    "harness.training.optimizer",
    "harness.training.table",
    "harness.training.task",
]
NAMES = [
    "harness.launch.job:Job",
    *(f"harness.runtime.grid:{name}" for name in ("Grid", "Layout", "COPIES", "SHARDS")),
    *(f"harness.runtime.protocol:{name}" for name in ("Step", "Tensors")),
    *(f"harness.training.task:{name}" for name in ("Batch", "InitialState")),
    "harness.training.loop:WARMUP_STEPS",
    "harness.training.optimizer:ADAGRAD_EPSILON",
]
_LITERALS = (bool, int, float, str, tuple, type(None))


def _shown(value):
    value = value.value if isinstance(value, Enum) else value
    return repr(value) if isinstance(value, _LITERALS) else "..."


def signature(function):
    """As source without annotations, such as `(self, step, split=())`."""
    words, marked = [], False
    for one in inspect.signature(function).parameters.values():
        if one.kind == Parameter.KEYWORD_ONLY and not marked:
            words.append("*")
        marked |= one.kind in (Parameter.KEYWORD_ONLY, Parameter.VAR_POSITIONAL)
        stars = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}.get(one.kind, "")
        default = "" if one.default is Parameter.empty else f"={_shown(one.default)}"
        words.append(f"{stars}{one.name}{default}")
        if one.kind == Parameter.POSITIONAL_ONLY:
            words.append("/")
    return f"({', '.join(words)})"


def _keys_signature(section):
    fields = section.model_fields.items()
    words = [
        (field.alias or name) + ("" if field.is_required() else "=...") for name, field in fields
    ]
    return f"(*, {', '.join(words)})" if words else "()"


def describe(thing):
    """`call` is a signature. A member is one too, or a constant's value, or else `...`."""
    if inspect.isfunction(thing):
        return {"call": signature(thing)}
    if not inspect.isclass(thing) or not _is_ours(thing):
        return {"value": _shown(thing)}
    ours = [base for base in reversed(thing.__mro__) if _is_ours(base)]
    members = {}
    for base in ours:
        members |= dict.fromkeys(inspect.get_annotations(base), "...")
        assigned = re.findall(r"self\.(\w+)(?=[^=\n(]*= )", inspect.getsource(base))
        members |= dict.fromkeys(assigned, "...")
        for name in vars(base).keys() - dir(BaseModel):
            value = getattr(base, name, ...)
            is_method = inspect.isroutine(value) and callable(value)
            members[name] = f"def {signature(value)}" if is_method else _shown(value)
    described = {
        "members": {name: members[name] for name in sorted(members) if name[0] != "_"},
        "bases": [f"{b.__module__}:{b.__name__}" for b in thing.__bases__ if _can_be_caught(b)],
        "abstract": sorted(getattr(thing, "__abstractmethods__", ())),
    }
    if issubclass(thing, BaseModel):
        described["call"] = _keys_signature(thing)
    elif dataclasses.is_dataclass(thing) or issubclass(thing, tuple):
        described["call"] = signature(thing)
    elif not getattr(thing, "_is_protocol", False) and any("__init__" in vars(b) for b in ours):
        described["call"] = signature(thing.__init__)
    return {key: value for key, value in described.items() if value}


def _is_ours(kind):
    return kind.__module__.startswith(("harness.", "recipes."))


def _can_be_caught(base):
    return issubclass(base, Exception)


def _defined(path, *kinds):
    body = ast.parse(path.read_text()).body
    return [node.name for node in body if isinstance(node, kinds) and node.name[0] != "_"]


def _sources():
    for package in ("harness", "recipes"):
        for path in sorted((CHECKOUT / package).rglob("*.py")):
            if path.stem != "__main__":
                parts = path.relative_to(CHECKOUT).with_suffix("").parts
                yield ".".join(parts).removesuffix(".__init__"), path


def python_names():
    names = list(NAMES)
    for module in MODULES:
        path = Path(import_module(module).__file__)
        names += [f"{module}:{name}" for name in _defined(path, ast.ClassDef, ast.FunctionDef)]
    return {name: describe(resolve_name(name)) for name in sorted(names)}


def stored_sections():
    """The keys of each recipe's classes, which `export` fills from a checkpoint."""
    return {
        f"{module}:{name}": _keys_signature(section)
        for module, path in _sources()
        if re.fullmatch(r"recipes\.\w+\.spec", module)
        for name in _defined(path, ast.ClassDef)
        if issubclass(section := resolve_name(f"{module}:{name}"), BaseModel)
    }


def _keys(config_name, *overrides):
    from harness.config.keys import dotted

    with hydra.initialize_config_dir(str(CHECKOUT / "conf"), version_base="1.3"):
        return set(dotted(OmegaConf.to_container(hydra.compose(config_name, list(overrides)))))


def offered():
    """Sets of words, to which a later version may only add."""
    from harness.serving.http.app import create_app

    from harness.cli import COMMANDS
    from harness.qualify.config import Case, Suite

    words = {f"command {name}": _keys(config) for name, config in COMMANDS.items()}
    for path in sorted((CHECKOUT / "conf" / "recipe").glob("*.yaml")):
        words[f"recipe {path.stem}"] = _keys("config", f"recipe={path.stem}")
    words["suites"] = {path.stem for path in (CHECKOUT / "conf" / "suite").glob("*.yaml")}
    words["keys of a suite"] = {*Suite.model_fields, *(f"cases.*.{k}" for k in Case.model_fields)}
    page = (CHECKOUT / "docs" / "checks.md").read_text()
    words["check ids"] = set(re.findall(r"^\| `(\w+\.\w+)`", page, re.MULTILINE))
    words["routes"] = set(_routes(create_app(MagicMock()).routes))
    return {name: " ".join(sorted(values)) for name, values in words.items()}


def _routes(routes):
    for route in routes:
        if included := getattr(route, "original_router", None):
            yield from _routes(included.routes)
        else:
            yield from (f"{method}:{route.path}" for method in route.methods)


if __name__ == "__main__":
    surface = {
        "offered": offered(),
        "python": python_names(),
        "stored_sections": stored_sections(),
        "modules": {name: " ".join(_defined(path, ast.ClassDef)) for name, path in _sources()},
    }
    print(json.dumps(surface, indent=1))
