"""The keys of `recipe=script`, and what can be told of a script without running it."""

import ast
import shlex
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from harness.backends import BACKENDS
from harness.config.errors import suggest
from harness.config.job import JobConfig, Needs, RecipeSpec
from harness.config.schema import Text
from harness.errors import WorkerError
from harness.findings import Finding
from harness.placement import Placement
from harness.preflight.script.judging import script_needs


def _as_arguments(value: Any) -> Any:
    """Hydra has turned `[--steps,3,true]` into a string, a number and a boolean."""
    if isinstance(value, str):
        return shlex.split(value)
    items = value if isinstance(value, list) else [value]
    return [str(item).lower() if isinstance(item, bool) else item for item in items]


class ScriptSpec(RecipeSpec):
    entry: Text
    args: Annotated[list[str], BeforeValidator(_as_arguments)]

    launch = "recipes.script.recipe:launch"
    trains = False

    @property
    def file(self) -> Path:
        return Path(self.entry.removesuffix(f":{self.function}")).expanduser()

    @property
    def function(self) -> str | None:
        name = self.entry.rpartition(":")[2]
        return name if ":" in self.entry and name.isidentifier() else None

    def needs(self, config: JobConfig, placement: Placement) -> Needs:
        return Needs() if self._problem(config) else script_needs(self.file, self.function)

    def check(self, config: JobConfig, placement: Placement) -> list[Finding]:
        problem = self._problem(config)
        if problem is None:
            return [Finding("recipe.entry", "ok", self.entry)]
        return [Finding("recipe.entry", "fail", problem[0], "No rank could start.", problem[1])]

    def judge(self, metrics: dict[str, Any]) -> None:
        if not metrics.get("graphs"):
            raise WorkerError(
                f"{self.entry} ended without executing one XLA graph, so whatever it computed ran "
                "on the host's CPU. Look for a forgotten flag such as --use-tpu, and move the "
                "model and its batches to torch_xla.device().",
                phase="script",
            )

    def takes_only_the_index(self) -> bool:
        """Say whether the function needs none of the script's own `xmp.spawn` arguments."""
        definitions = [
            node
            for node in self._parse().body
            if isinstance(node, ast.FunctionDef) and node.name == self.function
        ]
        if not definitions:
            return self.function is not None
        arguments = definitions[-1].args
        return len(arguments.posonlyargs + arguments.args) - len(arguments.defaults) <= 1

    def _parse(self) -> ast.Module:
        return ast.parse(self.file.read_bytes(), str(self.file))

    def _problem(self, config: JobConfig) -> tuple[str, str] | None:
        if "torch_xla" not in BACKENDS[config.runtime.backend].packages:
            return "a script calls torch_xla itself", "leave out runtime.backend=eager"
        try:
            tree = self._parse()
        except OSError as error:
            return f"{self.file}: {error.strerror}", "set recipe.entry=path/to/file.py:_mp_fn"
        except (SyntaxError, ValueError) as error:
            return f"{self.file} is not valid Python: {error}", "mend that line"
        names = {
            getattr(node, field, None)
            for node in ast.walk(tree)
            for field in ("id", "name", "asname")
        }
        if self.function and self.function not in names and "*" not in names:
            functions = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
            found = f"{self.file} has no {self.function}. {suggest(self.function, functions)}"
            return found.strip(), "name the function that the script gives to xmp.spawn"
        return None
