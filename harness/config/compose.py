"""From command-line arguments to validated configs, through Hydra's own front end."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar
from unittest.mock import patch

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from harness.config.errors import explain_composition, explain_validation
from harness.config.schema import CommandConfig, Section
from harness.errors import ConfigError
from harness.paths import CONF

ConfigT = TypeVar("ConfigT", bound=CommandConfig)
SectionT = TypeVar("SectionT", bound=Section)


def for_each_job(
    config_name: str,
    schema: type[ConfigT],
    arguments: list[str],
    run_job: Callable[[ConfigT], None],
) -> None:
    """Call `run_job` once, once per job of a sweep, or not at all for `--help` and `--cfg`.

    Every job of a sweep is validated before the first one runs.
    """
    jobs: list[ConfigT] = []
    problems: list[Exception] = []
    split = arguments.index("--") if "--" in arguments else len(arguments)
    arguments, trailing = arguments[:split], arguments[split + 1 :]

    @hydra.main(version_base="1.3", config_path=str(CONF), config_name=config_name)
    def collect(composed: DictConfig) -> None:
        try:
            jobs.append(_validate_job(schema, composed, trailing))
        except (ConfigError, OmegaConfBaseException) as error:
            # Raised here, it would make Hydra print the arguments, secrets and all.
            problems.append(error)

    # Without the variable, Hydra prints its own message and exits 1.
    with (
        patch.object(sys, "argv", ["harness", *arguments]),
        patch.dict(os.environ, HYDRA_FULL_ERROR="1"),
    ):
        try:
            collect()
            if problems:
                raise problems[0]
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError) as error:
            raise ConfigError(explain_composition(error)) from error
    for job in jobs:
        run_job(job)


def compose(config_name: str, schema: type[ConfigT], overrides: list[str]) -> ConfigT:
    """One validated config, for callers that are not the command line."""
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        composed = hydra.compose(config_name, overrides)
    return validate(schema, OmegaConf.to_container(composed, resolve=True, throw_on_missing=True))


def validate(schema: type[SectionT], keys: Any) -> SectionT:
    try:
        return schema.model_validate(keys)
    except ValidationError as error:
        raise ConfigError(explain_validation(error, keys)) from error


def _validate_job(schema: type[ConfigT], composed: DictConfig, trailing: list[str]) -> ConfigT:
    state = HydraConfig.get()
    for source in state.runtime.config_sources:
        # A user's recipe keeps its modules beside its config.
        if source.provider == "command-line" and source.path not in sys.path:
            sys.path.append(str(Path(source.path).resolve()))
    if state.mode == RunMode.MULTIRUN:
        composed.output = state.runtime.output_dir
    elif state.run.dir != ".":
        composed.output = state.run.dir
    keys = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    if trailing:
        _append(keys, schema.trailing_key or "", trailing)
    return validate(schema, keys)


def _append(keys: Any, dotted_key: str, arguments: list[str]) -> None:
    *groups, name = dotted_key.split(".")
    for group in groups:
        keys = keys.get(group) or {}
    if not isinstance(keys.get(name), list):
        raise ConfigError("Only `pod` and recipe=script take arguments after `--`. Remove it.")
    keys[name] += arguments
