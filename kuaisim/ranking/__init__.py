"""Choosing the best K items that a user may be shown.

Start with `topk`. `candidates` holds the items that each user may be shown, `index` searches a
large catalogue, and `pools` ranks the retention task's pools.
"""
