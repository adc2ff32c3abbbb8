"""Checks a PyTorch/XLA set-up first, then runs supervised recipes on it."""

__version__ = "0.1.0"
