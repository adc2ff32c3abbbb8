"""Suites of runs, and verdicts on what they measured."""
