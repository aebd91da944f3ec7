"""Search a small grid for each learner of each scenario's ready experiment.

    python benchmarks/tune_scenarios.py SIMULATOR [SCENARIO]...

Every point trains for the experiment's whole length, because a high discount starts slowly. Once
the winners are in the experiment files, `kuaisim run` finds their trials finished.
"""

import sys
from pathlib import Path

import yaml

import kuaisim

EXPERIMENTS = Path(__file__).parents[1] / "experiments"
SOON = {"gamma": {"grid": [0.5, 0.8, 0.9]}}
LATE = {"gamma": {"grid": [0.9, 0.97]}}
GRIDS = {
    "boredom": {"slot_ppo": SOON, "slateq": SOON},
    "filter_bubble": {"slot_ppo": SOON, "slateq": SOON},
    "clickbait": {"slot_ppo": LATE, "slateq": LATE},
    "interest_growth": {"slot_ppo": LATE, "slateq": LATE},
    "habit": {"ppo": {"gamma": {"grid": [0.7, 0.9]}, "lr": {"grid": [1e-3, 3e-3]}}},
}


def main(simulator: str, *chosen: str) -> None:
    for scenario in chosen or GRIDS:
        file = EXPERIMENTS / f"{scenario}.yaml"
        listed = yaml.safe_load(file.read_text())["algorithms"]
        algorithms = {label: listed[label] | grid for label, grid in GRIDS[scenario].items()}
        search = {"search": "grid", "asha": False}
        found = kuaisim.sweep(file, simulator=simulator, algorithms=algorithms, sweep=search)
        print(scenario, found.trials.drop(columns="error").to_string(), found, sep="\n", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
