"""What stored simulators, policies and results say. No later release may change it."""

import pandas as pd
import torch

import kuaisim

SWEEP = "sweep", "sweep.yaml"


def answers_of(folder):
    simulators = {path.name: _responses(path) for path in folder.glob("simulators/*")}
    return {
        "simulators": simulators,
        "policies": {path.name: _slate(path) for path in folder.glob("policies/*")},
        "trajectories": {path.name: _value(path) for path in folder.glob("trajectories/*")},
    }


def sweep_answers(document):
    """Of `kuaisim sweep --json`."""
    scores = [trial["score"] for trial in document["trials"]]
    return scores + [run["metrics"]["retention/return_day"]["mean"] for run in document["runs"]]


def _responses(path):
    simulator = kuaisim.load_simulator(path)
    states = {name: values[:3] for name, values in simulator.start_states.items()}
    probabilities = simulator.model.probabilities(
        states, torch.arange(4).expand(3, -1), len(simulator.behaviours)
    )
    return probabilities.flatten().tolist()


def _value(path):
    return kuaisim.estimate("popular", path, epsilon=0.12).estimates["ips"]["mean"]


def _slate(path):
    policy = kuaisim.load_policy(path)
    catalogue = policy.catalogue
    history = {"item_id": catalogue.item_ids[:3], catalogue.behaviours.primary: [1, 0, 1]}
    return policy.recommend(catalogue.user_ids[0], pd.DataFrame(history))
