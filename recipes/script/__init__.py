"""A user's own `xmp.spawn` script, unchanged."""
