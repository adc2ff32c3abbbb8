"""Where the harness's own files are, in a checkout and in an installed wheel alike."""

import glob
import os
from pathlib import Path

# By path and not by import, because a user's folder may have a `conf` package of its own.
INSTALL_ROOT = Path(__file__).resolve().parent.parent
CONF = INSTALL_ROOT / "conf"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "xla-harness"


def expand_home(path: str) -> str:
    """As a shell does, which leaves `~` alone after a key with a dot and inside quotes."""
    return os.path.expanduser(path)  # noqa: PTH111 (Path's raises for an unknown user)


def matching(pattern: str) -> list[str]:
    """Expand a glob. As much of it as exists is no pattern, so `run[1]/day_*` looks in `run[1]`."""
    path = Path(pattern)
    literal = next(part for part in (path, *path.parents) if os.path.lexists(part))
    escaped = Path(glob.escape(str(literal))) / path.relative_to(literal)
    return glob.glob(str(escaped), recursive=True)  # noqa: PTH207 (Path's takes no absolute one)
