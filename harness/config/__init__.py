"""The typed config: Hydra composes it, and `schema` says what is valid."""
