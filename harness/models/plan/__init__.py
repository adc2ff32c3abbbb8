"""What a model needs of its devices and its host, worked out before a weight is read."""
