"""Runs training on RLlib, which supplies the processes, the checkpoints and the metrics.

A trial trains in one of three ways, among which `platform/execution/trainable.py` chooses:

- `data_parallel.py` is the default. Each worker holds a `Trainer`. Start here.
- `runners_and_learners.py` samples in some processes, and learns in others.
- `own_algorithms.py` trains RLlib's own algorithms, such as `rllib:APPO`.

The first two extend `algorithm.py`, and give RLlib the classes in `learner.py` and `env_runner.py`.
"""
