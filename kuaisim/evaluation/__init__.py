"""Scores and compares policies in a simulator, without Ray or MLflow.

Start with `evaluate`, which plays one policy, and then `compare`, which pairs two. `compare` also
scores real rows with `held_out`, and ends with a `verdict`. `leaderboard` ranks many policies over
their seeds, and `off_policy` values a policy from a log.
"""
