"""Trains any of the algorithms on RLlib. Start with `data_parallel.py`, which is the default.

In `runners_and_learners.py`, rows go from runners to learners as columns, not as episodes.
"""
