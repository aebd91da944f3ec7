"""Logs: reading, filtering, sessions and splits."""
