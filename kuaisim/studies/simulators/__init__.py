"""The response models side by side, and whether each ranks policies as the truth does."""
