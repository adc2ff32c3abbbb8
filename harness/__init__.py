"""Checks a PyTorch/XLA set-up first, then runs supervised recipes on it."""

from harness.moved import keep_old_paths

__version__ = "0.1.0"

keep_old_paths()
