"""The dynamics."""
