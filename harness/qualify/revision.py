"""The git revision of a script."""

import subprocess
from pathlib import Path

_PATIENCE_S = 30


def script_revision(entry: str) -> str | None:
    """Return None outside a checkout. A module is looked for from the working folder."""
    folder = Path(entry).expanduser().parent
    describe = ["git", "describe", "--always", "--dirty", "--abbrev=10"]
    try:
        done = subprocess.run(
            describe, cwd=folder, capture_output=True, text=True, timeout=_PATIENCE_S
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() or None
