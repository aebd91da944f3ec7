"""Compares the response models, and tests whether each ranks policies as the ground truth does.

Start with `study`.
"""
