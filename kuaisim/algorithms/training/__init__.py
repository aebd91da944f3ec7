"""Feeding an algorithm with experience, and running its updates. Start with `trainer`."""
