"""Names the cause of a failure from its log."""

from harness.explain.diagnosis import (
    Cause,
    Diagnosis,
    describe,
    diagnose_files,
    diagnose_text,
)

__all__ = ["Cause", "Diagnosis", "describe", "diagnose_files", "diagnose_text"]
