"""A model's files. Only `reader` imports torch, so that the preflight can use the rest.

`reader.Weights(folder)` reads tensors, and `config.read_architecture(folder)` describes them.
"""
