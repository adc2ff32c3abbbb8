"""Where the harness's own files are, in a checkout and in an installed wheel alike."""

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
