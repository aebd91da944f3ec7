"""The fidelity report, the comparison of simulators, and the fully-observed study."""
