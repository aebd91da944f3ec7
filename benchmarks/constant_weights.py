"""Search for the best constant fusion weights in a retention experiment, and evaluate them.

    python benchmarks/constant_weights.py SIMULATOR experiments/habit.yaml

Only the weights' direction matters. The search tries every sign of the first three behaviours,
and each other one alone, and then changes one weight at a time. It has a seed of its own.
"""

import sys
from itertools import product

import torch

import kuaisim
from kuaisim.platform.config.experiment import load_experiment

SEARCH = {"users": 2048, "seed": 100}


def main(folder: str, file: str) -> None:
    simulator = kuaisim.load_simulator(folder)
    experiment = load_experiment(file)
    count = len(simulator.behaviours)

    def days(weights: torch.Tensor, **cohort: int) -> dict[str, float]:
        action = weights / weights.abs().max()
        result = kuaisim.evaluate(
            lambda observation: action.expand(len(observation), -1),
            simulator,
            "retention",
            **cohort,
            **experiment.env,
        )
        return result.metrics["retention/return_day"]

    def score(weights: torch.Tensor) -> float:
        return days(weights, **SEARCH)["mean"]

    axes = torch.eye(count)
    patterns = product((-1.0, 0.0, 1.0), repeat=3)
    mixtures = [torch.tensor(signs) @ axes[:3] for signs in patterns if any(signs)]
    best = min([*mixtures, *axes[3:], *-axes[3:]], key=score)
    for step, axis in product((0.5, 0.25), axes):
        best = min([best, best + step * axis, best - step * axis], key=score)
    print(dict(zip(simulator.behaviours, best.tolist(), strict=True)))
    print(days(best, users=experiment.evaluation.users, seed=experiment.evaluation.seed))


if __name__ == "__main__":
    main(*sys.argv[1:])
