"""Simulated users: response models, their fitting, and the saved simulator."""
