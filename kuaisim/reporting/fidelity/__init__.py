"""The fidelity report, which says how closely a fitted simulator matches its log.

Start with `layout.sections`, the one layout that both the terminal and the page show. It lays out
the `judgement` of what the simulator can be used for, the `evidence`, and the `weaknesses` that
fixed thresholds find in it. `record` sends the numbers to MLflow.
"""
