"""How users respond, leave and return, and the noise that they draw. Start with `users.py`."""
