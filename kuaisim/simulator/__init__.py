"""Fitting simulated users to a log, and storing them.

Start with `simulator.Simulator`, and with `response.ResponseModel`, the interface that the envs
step. `fit` builds a simulator from these parts:

- `catalogue`: what a policy may know, with the `item_vectors` and the `production_ranker`;
- `embedding`: the items' text or vectors, as numbers for the models;
- `models`: the response models;
- `exposure`, `correction`, `amounts`, `returns`, `leaving` and `slate_effects`: one file for each
  part that is fitted beside the responses;
- `report`: what the fit measured, much of it with the checks in `fidelity`.

`stored_form` packs those parts, and `new_items` adds items without rows to a fitted simulator.
"""
