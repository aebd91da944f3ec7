"""Reading a user's own log by its description. Start with `reader`."""
