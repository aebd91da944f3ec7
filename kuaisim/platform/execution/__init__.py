"""Turns an experiment into trials, and runs those that storage does not have yet.

Start with `run.py`. It plans trials (`trial_spec`), queues the unfinished ones
(`pending_trials`) and hands them to a backend, which runs each `trial`. That is this process
(`local_backend`), or Ray Tune (`ray_backend`, whose workers run `trainable`).
The `driver` holds the storage, the tracker and the cluster, for sweeps and studies too.
"""
