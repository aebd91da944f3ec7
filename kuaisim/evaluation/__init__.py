"""Scores and compares policies in a simulator, without Ray or MLflow.

Start with `evaluate`, which plays one policy, and then `compare`, which pairs two. A policy is
trained (`policy`), a baseline (`heuristics`) or the user's (`external_rankers`, `score_table`).
`compare` also scores real rows with `held_out`, and ends with a `verdict`.
"""
