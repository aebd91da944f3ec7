"""The batches, networks and item scorers that the algorithms share. Start with `batch.py`."""
