"""Feeding an algorithm with experience, and running its updates.

Start with `trainer.py`, which is the loop. Its rows come from `collector.py`, which steps an env,
or from `offline.py`, which reads a log or the folder that `collected.py` describes. They wait for
their update in one of the `buffers.py`.
"""
