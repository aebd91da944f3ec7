"""How fast a learner trains, and how soon it reaches a score. Use a quiet machine.

    python benchmarks/time_to_score.py SIMULATOR ALGORITHM [KEY=VALUE]...

The keys are `workers`, `steps`, `seeds`, `target`, and the algorithm's settings. The target is by
default 95% of the final gain over `random`. Scores are means over the seeds, and times leave out
start-up and evaluation. With one worker the time is CPU time, and otherwise it is wall time.
"""

import copy
import json
import resource
import sys
import time

import numpy as np
import torch
import yaml

import kuaisim
from kuaisim.algorithms.registry import ALGORITHMS
from kuaisim.algorithms.rllib.data_parallel import DataParallelAlgorithm
from kuaisim.algorithms.rllib.learner import AlgorithmSpec
from kuaisim.platform.cluster.connect import connected, environment

SHARES = (0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.55, 0.75, 1)
REWARD = "session/total_reward"


def curve(simulator, kind, settings, workers, steps, seed):
    """Return rows of user-steps, seconds and score."""
    config = DataParallelAlgorithm.get_default_config().data_parallel(workers)
    spec = AlgorithmSpec.of(kind, settings, simulator, "session", {}, seed)
    rllib = config.problem(spec).build_algo()
    policy = copy.deepcopy(rllib.acting)
    rows = []
    spent = 0
    clock = time.process_time if workers == 1 else time.perf_counter
    for share in SHARES:
        rllib.stop_at = int(share * steps)
        start = clock()
        while rllib.user_steps < rllib.stop_at:
            rllib.train()
        spent += clock() - start
        policy.load_state_dict(rllib.policy_weights)
        found = kuaisim.evaluate(
            lambda observation: policy.act(observation).action,
            simulator,
            "session",
            action=policy.problem.action,
        )
        rows.append((rllib.user_steps, spent, found.metrics[REWARD]["mean"]))
    rllib.stop()
    return rows


def main(folder, name, *pairs):
    given = {key: yaml.safe_load(text) for key, text in (pair.split("=") for pair in pairs)}
    workers = given.pop("workers", 1)
    steps = given.pop("steps", 1_000_000)
    seeds = given.pop("seeds", [0, 1, 2])
    target = given.pop("target", None)
    simulator = kuaisim.load_simulator(folder)
    kind = ALGORITHMS[name]
    settings = kind.settings_for("session", given)
    torch.set_num_threads(1)
    # Ray is told of a CPU for each worker, even if the machine has fewer.
    cpus = environment(RAY_OVERRIDE_RESOURCES=json.dumps({"CPU": workers + 1}))
    with cpus, connected():
        curves = np.array(
            [curve(simulator, kind, settings, workers, steps, seed) for seed in seeds]
        )
    user_steps, seconds, scores = curves.mean(0).T
    random = kuaisim.evaluate("random", simulator, "session").metrics[REWARD]["mean"]
    target = target or random + 0.95 * (scores[-1] - random)
    for row in curves.mean(0):
        print("{:9,.0f} user-steps {:6.1f} s {:.3f}".format(*row))
    best = np.maximum.accumulate([random, *scores])
    reached = np.interp(target, best, [0, *seconds], right=np.nan)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(
        f"{name} {' '.join(pairs)}: {user_steps[-1] / seconds[-1]:,.0f} user-steps a second, "
        f"{target:.3f} after {reached:.1f} s, final {curves[:, -1, 2].round(3)}, "
        f"random {random:.3f}, peak {peak:.2f} GB"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
