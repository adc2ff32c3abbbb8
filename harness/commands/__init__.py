"""One module per command. Each has a `Config` and an `execute(config, result)`."""
