"""The `kuaisim study` analyses, which ask how far simulators and sparse data can be trusted.

Each study is a subpackage. Its `study` holds the settings and runs the tasks, and its `findings`
turns their results into tables and a page. Start with `estimators`, the smallest. `results` saves
the findings of any study, and `worlds` makes the logs whose ground truth is known.
"""
