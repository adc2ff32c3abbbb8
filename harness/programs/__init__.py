"""What a compiled program costs, read from the text that XLA dumps. No torch."""
