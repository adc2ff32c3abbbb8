"""The supervisor's half of a server: HTTP, queues and recovery. Nothing here imports torch."""
