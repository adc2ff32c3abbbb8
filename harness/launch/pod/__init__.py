"""Starts one command on every host of a slice, and follows it to its end.

Each connection runs `python3 -I -` on the host and feeds it `agent` with one request. So no shell
ever sees the user's arguments, and the host needs nothing but Python.
"""
