"""The networks, buffers and collector that the algorithms share. Start with `batch.py`."""
