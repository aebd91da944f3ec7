"""The speed of the envs, of ranking and of training, on one thread. Use a quiet machine.

    python benchmarks/speed.py SIMULATOR [env] [ranking] [training]

It prints the rows, which are user-steps or users, that each kind of work does in a CPU-second. Each
figure is the median of five rounds. With KUAISIM_KERNELS=torch it times PyTorch's path.
"""

import statistics
import sys
import time
from functools import partial

import torch

import kuaisim
from kuaisim.algorithms.common.softmax import ItemSoftmax
from kuaisim.algorithms.registry import ALGORITHMS
from kuaisim.algorithms.training.trainer import Trainer
from kuaisim.ranking.topk import TopKRanker

SCENARIOS = ("boredom", "clickbait", "filter_bubble", "interest_growth")
PAPER = {"users": 32, "batch_size": 128, "updates_per_step": 1, "warmup": 0}


def report(name, rows, work, seconds=0.25):
    rates = []
    for _ in range(6):
        start, calls = time.process_time(), 0
        while time.process_time() - start < seconds:
            work()
            calls += 1
        rates.append(rows * calls / (time.process_time() - start))
    print(f"{name:52} {statistics.median(rates[1:]):12,.0f}", flush=True)


def time_env(simulator, task, users, **settings):
    """The time includes drawing the random actions, and replacing the users who finish."""
    env = kuaisim.make(task, simulator, users=users, **settings)
    env.reset()
    shape, n_items = (users, *env.actions.space.shape), simulator.n_items
    takes_slates = env.actions.kind == "slate"

    def step():
        env.step(torch.randint(n_items, shape) if takes_slates else 2 * torch.rand(shape) - 1)

    report(", ".join([task, f"{users} users", *settings.values()]), users, step)


def env(simulator):
    for task in ("session", "listwise", "retention"):
        for users in (32, 256, 2048):
            time_env(simulator, task, users)
    time_env(simulator, "session", 256, action="hyper")
    time_env(simulator, "session", 256, leave="probabilistic")
    for scenario in SCENARIOS:
        leave = {"leave": "probabilistic"} if scenario == "clickbait" else {}
        time_env(simulator, "session", 256, scenario=scenario, **leave)


def learner(simulator, name, **given):
    kind = ALGORITHMS[name]
    settings = kind.settings_for("session", given)
    problem = kind.problem_for(settings, simulator.catalogue, "session", {})
    return kind.build(settings, problem, seed=0).for_learning(0)


@torch.no_grad()
def ranking(simulator):
    observation = kuaisim.make("session", simulator, users=256).reset()
    ranker, actions = TopKRanker(simulator.catalogue.item_vectors), torch.randn(256, 32)
    report("top 6, 256 users", 256, partial(ranker.forward, actions, observation, 6))
    a2c = learner(simulator, "a2c")
    queries, noise = a2c.scorer.queries(a2c.encoder(observation)), torch.rand(256, 2, 22)

    def draw():
        ItemSoftmax(a2c.scorer, observation, a2c.problem, {}).draw(queries, noise, 6)

    report("6 softmax draws and 16 negatives, 256 users", 256, draw)


def training(simulator):
    for name, given in [("ddpg", {}), ("a2c", {}), ("slot_ppo", {}), ("ddpg", PAPER)]:
        algorithm = learner(simulator, name, **given)
        users, steps = algorithm.settings.users, algorithm.settings.steps_per_sync
        source = kuaisim.make("session", simulator, users=users, action=algorithm.problem.action)
        trainer = Trainer(algorithm, source, seed=0)
        trainer.train(8)
        label = f"{name}, with the paper's shapes" if given else name
        report(label, users * steps, partial(trainer.train, 1), seconds=0.8)


def main(folder, *parts):
    torch.set_num_threads(1)
    simulator = kuaisim.load_simulator(folder)
    for part in (env, ranking, training):
        if not parts or part.__name__ in parts:
            part(simulator)


if __name__ == "__main__":
    main(*sys.argv[1:])
