"""Builds `kuaisim report` from the runs in MLflow, and the tables and pages that studies use too.

Start with `grouping.py`, which reads the runs and groups the comparable ones into leaderboards.
`report_tables.py` lays those out with the `columns.py` that `run` also prints, `curves.py` reads
the learning curves, and `outputs.py` lists the formats that a report is written in. `tables.py` and
`page.py` know nothing about runs. `fidelity/` is the page about one simulator.
"""
