"""Sweep each baseline for 5 minutes of one core, on its task's ready experiment.

    python benchmarks/tune_baselines.py SIMULATOR [TASK | TASK.ALGORITHM]...

Each sweep ends by running its winner on the experiment's seeds. Once the winners are the defaults,
`kuaisim run` finds those trials finished.
"""

import json
import subprocess
import sys
from pathlib import Path

EXPERIMENTS = Path(__file__).parents[1] / "experiments"
LR = {"log_uniform": [3e-4, 5e-3]}
ACTOR_LR = {"log_uniform": [1e-4, 2e-3]}
NOISE = {"uniform": [0.1, 0.5]}
GAMMA = {"choice": [0.5, 0.7, 0.9]}
ACTOR_CRITIC = {"actor_lr": ACTOR_LR, "critic_lr": LR, "noise": NOISE, "gamma": GAMMA}
SOFT = {"actor_lr": ACTOR_LR, "critic_lr": LR, "gamma": GAMMA}
SPACES = {
    "listwise.cf": {"lr": LR, "noise": NOISE},
    "listwise.listcvae": {"lr": LR, "beta": {"uniform": [0.2, 0.8]}},
    "listwise.prm": {"lr": LR, "reranker_lr": LR, "noise": NOISE},
    "session.ddpg": ACTOR_CRITIC,
    "session.td3": ACTOR_CRITIC,
    "session.a2c": {"lr": LR, "item_lr": {"log_uniform": [1e-3, 1e-2]}, "gamma": GAMMA},
    "session.hac": ACTOR_CRITIC,
    "session.ppo": {"lr": ACTOR_LR, "noise": NOISE, "gamma": GAMMA},
    "session.sac": SOFT | {"target_entropy": {"uniform": [-2.5, -0.5]}},
    "retention.cem": {
        "step_size": {"uniform": [0.2, 0.8]},
        "least_spread": {"uniform": [0.05, 0.3]},
    },
    "retention.td3": ACTOR_CRITIC,
    "retention.rlur": {"actor_lr": ACTOR_LR, "critic_lr": LR, "noise": NOISE},
    "retention.ppo": {"lr": LR, "noise": {"uniform": [0.3, 0.9]}, "gamma": GAMMA},
    "retention.sac": SOFT | {"target_entropy": {"uniform": [-0.5, 0.7]}},
}


def main(simulator: str, *chosen: str) -> None:
    for name, spaces in SPACES.items():
        task, algorithm = name.split(".")
        if chosen and not {task, name} & {*chosen}:
            continue
        overrides = {
            "algorithms": {algorithm: spaces},
            "sweep": {"search": "optuna", "trials": 100, "minutes": 5},
            "resources": {"max_concurrent": 1},
        }
        command = [sys.executable, "-m", "kuaisim", "sweep", EXPERIMENTS / f"{task}.yaml", "--json"]
        command += [f"{key}={json.dumps(value)}" for key, value in overrides.items()]
        done = subprocess.run([*command, f"simulator={simulator}"], stdout=subprocess.PIPE)
        found = json.loads(done.stdout)
        print(
            json.dumps({"sweep": name, "trials": len(found["trials"]), **found["best"][algorithm]}),
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
