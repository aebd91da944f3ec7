"""Adapters from the batched env to Gymnasium and RLlib. Both build on `numpy.py`."""
