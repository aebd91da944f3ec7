"""The files that experiments write, locally or in a bucket. Start with `layout.py`."""
