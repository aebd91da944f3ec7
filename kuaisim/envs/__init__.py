"""The tasks, each of which steps a batch of simulated users as tensors.

Start with `base.py`, which has the step that all tasks share, and then read `session.py`.
`users.py` simulates the users, `scenarios/` adds assumptions about their long-term behaviour, and
`adapters/` presents a task to Gymnasium and RLlib. `rewards.py` has the means of what a step draws.
Shapes are written with B users, K slate items, N catalogue items, H history and F behaviours.
"""
