"""Everything that the preflight reads from the machine. Nothing here judges what it finds."""
