"""ResNet50 on fake data or on an image folder."""
