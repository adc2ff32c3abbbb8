"""The recipes that ship with the harness."""
