"""Leaderboards, from what MLflow holds."""
