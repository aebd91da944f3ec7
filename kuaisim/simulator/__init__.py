"""Fitting simulated users to a log, and storing them.

Start with `simulator.Simulator` and with `response.ResponseModel`, the interface that the envs
step. `fit` fits a response model from `models`, the `exposure` model, the selection `correction`
and the `return_model` to a data set, and checks them with `validation`. `fit_log` is the public
`kuaisim.fit`, which reads the log first.
"""
