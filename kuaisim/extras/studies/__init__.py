"""The `kuaisim study` analyses, which ask how far simulators and sparse data can be trusted.

Each has a subpackage. Start with `fidelity`, the smallest.
"""
