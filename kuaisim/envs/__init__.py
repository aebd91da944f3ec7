"""The tasks: a cohort of simulated users stepped as tensors, and thin faces on it."""
