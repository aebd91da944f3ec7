"""The schema of an experiment file, and its loader. Start with `experiment.py`."""
