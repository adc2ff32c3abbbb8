"""The static checks: pure functions from a `CheckCase` to verdicts. `catalogue` lists them."""
