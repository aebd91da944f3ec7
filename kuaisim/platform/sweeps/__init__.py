"""Hyperparameter search, which is the work behind `kuaisim sweep`. Start with `sweep.py`."""
