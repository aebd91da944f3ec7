"""Compares the response models, and tests whether each ranks policies as the ground truth does.

Start with `study`. `worlds` makes the logs, and `rules` holds the rule-based policies to rank.
"""
