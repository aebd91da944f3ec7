"""The work behind `kuaisim bench` and `kuaisim check-device`."""
