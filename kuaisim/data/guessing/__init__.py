"""Filling in what a log's description leaves out. Nothing else in the readers guesses.

Start with `guess.guess`. It returns a complete description, and its doubts about it. A log is read
only if there are no doubts. `vocabulary` holds every word that the guesses rely on.
"""
