"""Starting a user's script."""

import sys

from harness.runtime.ranks import Ranks
from harness.runtime.xla.script import run_function, run_program
from recipes.script.spec import ScriptSpec


def launch(ranks: Ranks) -> None:
    spec = ranks.job.config.recipe
    assert isinstance(spec, ScriptSpec)
    # As `python file.py ARGS` would set them.
    sys.argv = [str(spec.file), *spec.args]
    sys.path.insert(0, str(spec.file.resolve().parent))
    if spec.function and spec.takes_only_the_index():
        run_function(ranks, spec.file, spec.function)
    else:
        run_program(ranks, spec.file)
