"""The work behind `kuaisim list`, `delete` and `clean`.

Start with `inventory.py`, which finds what storage and MLflow hold of each experiment.
"""
