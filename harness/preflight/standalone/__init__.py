"""Scripts that the examined interpreter runs by path: Python 3.6, and no harness imports."""
