"""The work behind `kuaisim bench` and `kuaisim check-device`. Start with `bench.py`."""
