"""The work behind `kuaisim list`, `delete` and `clean`. Start with `inventory.py`."""
