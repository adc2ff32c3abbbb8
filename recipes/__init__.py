"""The recipes that ship with the harness."""

import harness  # noqa: F401 (it keeps the old paths of modules that have left this package)
