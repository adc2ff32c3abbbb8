"""The XLA runtime: the only code that imports torch_xla."""
