"""Every form of policy: baselines, a user's rankers and agents, and what a run has trained.

Start with `base`, which has the protocol that all the commands use. Then read `resolve`, which
turns whatever a user gives into a policy. To add a form, subclass `Policy` and list it there.
"""
