"""Turns an experiment into trials, and runs those that storage does not have yet.

Start with `run.py`. The driver plans trials (`trial_spec`), queues the unfinished ones
(`pending_trials`) and hands them to Ray Tune (`tune_adapter`), whose workers run `trainable`.
"""
