"""All that spans the hosts of a slice: the roll call, its links, and starting a command on each."""
