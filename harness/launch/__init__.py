"""The supervisor and what it talks to. Nothing here imports torch."""
