"""Compares the response models, and tests whether each ranks policies as the ground truth does.

Start with `study`. `baselines` holds the policies that are ranked beside the trained ones.
"""
