"""Builds `kuaisim report` from the runs in MLflow, and the tables and pages that studies use too.

Start with `boards`, which groups comparable runs. `standings` ranks them, `leaderboards` makes the
tables, and `formats` writes those out. `tables`, `charts` and `page` know nothing about runs.
"""
