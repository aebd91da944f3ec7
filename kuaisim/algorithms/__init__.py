"""Policies, their evaluation, and the algorithms that learn them."""
