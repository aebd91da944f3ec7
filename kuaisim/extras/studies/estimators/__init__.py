"""The study of off-policy estimators: how far each is from the simulator's true values.

Start with `study`. `measurement` is the work of one task.
"""
