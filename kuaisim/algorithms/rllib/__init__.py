"""Trains any of the algorithms on RLlib. Start with `training_step` in `algorithm.py`.

Experience goes from runners through a buffer to learners as columns of tensors, not as episodes.
"""
