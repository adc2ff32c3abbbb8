"""A server for language models: `front` in the supervisor, `engine` in the worker."""
