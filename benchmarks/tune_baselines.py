"""Sweep each learner for 5 minutes of one core, on its task's ready experiment.

    python benchmarks/tune_baselines.py SIMULATOR [TASK | TASK.ALGORITHM | KEY=VALUE]...

Each sweep ends by running its winner on the experiment's seeds. Once the winners are the defaults,
`kuaisim run` finds those trials finished. A KEY=VALUE is passed to every sweep.
"""

import json
import subprocess
import sys
from pathlib import Path

EXPERIMENTS = Path(__file__).parents[1] / "experiments"
LR = {"log_uniform": [3e-4, 5e-3]}
HAC_LR = {"log_uniform": [1e-3, 3e-3]}
ON_POLICY_LR = {"log_uniform": [5e-4, 1.5e-3]}
ACTOR_LR = {"log_uniform": [1e-4, 1e-3]}
NOISE = {"log_uniform": [0.07, 0.3]}
FUSION_NOISE = {"uniform": [0.3, 0.8]}
SESSION = {"gamma": 0}  # What a policy shows hardly changes a user, so a horizon only adds noise.
RETENTION_GAMMA = {"choice": [0.5, 0.7, 0.9]}
RATES = {"actor_lr": ACTOR_LR, "critic_lr": LR}
SPACES = {
    "listwise.cf": {"lr": LR, "noise": NOISE},
    "listwise.listcvae": {"lr": LR, "beta": {"uniform": [0.2, 0.8]}},
    "listwise.prm": {"lr": LR, "reranker_lr": LR, "noise": NOISE},
    "session.ddpg": RATES | SESSION | {"noise": NOISE},
    "session.td3": RATES | SESSION | {"noise": NOISE},
    "session.a2c": SESSION | {"lr": ON_POLICY_LR, "item_lr": {"log_uniform": [1e-3, 6e-3]}},
    "session.hac": SESSION
    | {"actor_lr": HAC_LR, "critic_lr": HAC_LR, "supervision": {"log_uniform": [10, 100]}},
    "session.ppo": SESSION | {"lr": ON_POLICY_LR, "noise": {"uniform": [0.12, 0.25]}},
    "session.sac": RATES | SESSION | {"target_entropy": {"uniform": [-2.5, -0.5]}},
    "retention.cem": {
        "step_size": {"uniform": [0.2, 0.8]},
        "least_spread": {"uniform": [0.05, 0.3]},
    },
    "retention.td3": RATES | {"noise": FUSION_NOISE, "gamma": RETENTION_GAMMA},
    "retention.rlur": RATES | {"noise": FUSION_NOISE},
    "retention.ppo": {"lr": LR, "noise": FUSION_NOISE, "gamma": RETENTION_GAMMA},
    "retention.sac": RATES | {"target_entropy": {"uniform": [-0.5, 0.7]}, "gamma": RETENTION_GAMMA},
}


def main(simulator: str, *arguments: str) -> None:
    chosen = [argument for argument in arguments if "=" not in argument]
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
        command += [argument for argument in arguments if "=" in argument]
        done = subprocess.run([*command, f"simulator={simulator}"], stdout=subprocess.PIPE)
        found = json.loads(done.stdout)
        print(
            json.dumps({"sweep": name, "trials": len(found["trials"]), **found["best"][algorithm]}),
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
