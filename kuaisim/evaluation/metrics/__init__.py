"""The metrics that an evaluation can add to its task's. Start with `base.py`."""
