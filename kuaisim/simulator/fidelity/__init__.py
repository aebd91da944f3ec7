"""The checks whose results go into a fit's report.

Start with `responses`, which scores the validation, test and unbiased rows with `metrics`, and
measures how users change over a long rollout. `ranking` compares the simulator with the `ordinary`
models.
"""
