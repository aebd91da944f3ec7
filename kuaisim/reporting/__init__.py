"""Builds `kuaisim report` from the runs in MLflow, and the tables and pages that studies use too.

Start with `boards`, which groups comparable runs. `standings` ranks them, `leaderboards` makes the
tables, `curves` reads the learning curves, and `outputs` lists the formats that they are written
in. `tables`, `charts` and `page` know nothing about runs.
"""
