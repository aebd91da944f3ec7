"""The response models, a file each, and what they share."""
