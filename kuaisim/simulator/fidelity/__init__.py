"""The checks that go into a simulator's fit report.

Start with `fidelity`, which scores held-out rows with `metrics` and compares the model with the
`two_means` baseline. `unbiased` does the same on randomised rows, and `drift` measures how users
change over a long rollout.
"""
