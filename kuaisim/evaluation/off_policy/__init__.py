"""Collecting trajectories with known propensities, and estimating a policy's value from a log.

`estimate` turns a `real_log` or a `collected_log` into a `WeightedLog`, which `estimators` values.
"""
