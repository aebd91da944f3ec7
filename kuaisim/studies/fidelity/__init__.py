"""How far a simulator can be trusted."""
