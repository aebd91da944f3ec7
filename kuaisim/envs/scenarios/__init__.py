"""Assumptions about long-term behaviour that are added to a simulator. Start with `base.py`."""
