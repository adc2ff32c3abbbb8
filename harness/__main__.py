import sys
from pathlib import Path

# `python -m` puts the working folder first on the path, where a user's `recipes` package would
# hide ours. The console script does not, and the two must behave alike.
if sys.path[0] == str(Path.cwd()) and Path.cwd() != Path(__file__).resolve().parent.parent:
    del sys.path[0]

from harness.cli import main

main()
