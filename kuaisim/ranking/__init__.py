"""Choosing the best K items that a user may be shown.

Start with `topk`. `seen` has the items that a ranking skips, `candidates` those that each user may
be shown, `index` searches a large catalogue, `pools` ranks the retention task's pools, and
`repeats` fills the slots that a plain slate would waste. `semantic_ids` is for a decoder that
writes an item as a few codes, and `id_tokens` and `id_files` have those codes as text.
"""
