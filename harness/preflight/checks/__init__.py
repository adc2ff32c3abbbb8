"""The static checks: pure functions from a `Case` to verdicts. `catalogue` lists them."""
