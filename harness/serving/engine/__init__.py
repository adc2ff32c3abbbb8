"""The engine in the worker. A step is: schedule rows, run the model on them, choose tokens."""
