"""Filling in what a log's description leaves out: its shape, columns, times and behaviours.

Start with `guess.guess`. It returns a complete description, and its doubts about it. A log is read
only if there are no doubts. `vocabulary` holds the words that the guesses rely on.
"""
