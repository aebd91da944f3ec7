"""The fidelity report, which says how closely a fitted simulator matches its log.

Start with `evidence`, which gathers the numbers. `verdicts` finds the weaknesses in them.
"""
