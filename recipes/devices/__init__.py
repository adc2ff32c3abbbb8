"""A test of the devices themselves."""
