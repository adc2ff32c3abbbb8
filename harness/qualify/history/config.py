"""The keys of `history`."""

import glob
import re
from pathlib import Path
from typing import Any

from pydantic import model_validator

from harness.config.schema import CommandConfig, Texts

PAGE = "history.html"


class HistoryConfig(CommandConfig):
    results: Texts

    trailing_key = "results"

    @model_validator(mode="after")
    def _spares_its_inputs(self) -> Any:
        """Refuse while validating, since a command with a valid config replaces result.json."""
        output = Path(self.output).resolve()
        if (output / "result.json").exists() and not (output / PAGE).exists():
            inputs = {Path(path).resolve() for place in self.results for path in matches(place)}
            if inputs & {output, output / "result.json"}:
                raise ValueError("output would replace one of the results. Choose another folder")
        return self


def matches(place: str) -> list[str]:
    """Expand a pattern, with numbers in order of size, so that 2.9 comes before 2.10."""
    found = glob.glob(glob.escape(place)) or glob.glob(place)  # noqa: PTH207 (it may be absolute)
    return sorted(found, key=_by_numbers)


def _by_numbers(path: str) -> list[Any]:
    parts = re.split(r"([0-9]+)", path)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]
