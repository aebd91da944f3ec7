"""Logging results from storage to MLflow, and reading them back. Start with `tracker.py`."""
