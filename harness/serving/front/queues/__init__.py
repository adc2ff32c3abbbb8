"""Where sequences wait for an engine: in this server, or in Redis."""
