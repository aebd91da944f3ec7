"""Adapters from the batched env to Gymnasium and RLlib. Both build on `numpy.py`.

`language_models.py` gives the expected reward to TRL and verl.
"""
