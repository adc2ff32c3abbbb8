"""The workers' side: the only code that imports torch_xla."""
