"""One verdict, for a terminal, a CI system, a pull request and a browser."""
