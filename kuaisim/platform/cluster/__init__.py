"""Connecting to Ray, and checking what its nodes offer. Start with `connect.py`."""
