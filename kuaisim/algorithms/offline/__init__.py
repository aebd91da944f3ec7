"""Stored requests, and how a learner reads them in place of stepping an env."""
