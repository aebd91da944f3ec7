"""How many slates `Simulator.reward` scores in a CPU second, and how far it is from the env's mean.

python benchmarks/reward.py sims/kuairand
"""

import sys
import time

import numpy as np
import torch

import kuaisim

SLATES, SIZE = 100_000, 6


def speed(simulator, users, slates, **arguments):
    """The first call with new settings builds their rules, and is not timed."""
    simulator.reward(users[:1], slates[:1], **arguments)
    rates = []
    for _ in range(3):
        start = time.process_time()
        simulator.reward(users, slates, **arguments)
        rates.append(len(users) / (time.process_time() - start))
    return np.median(rates)


def agreement(simulator, users, slates, weights, episodes=20):
    """Return the mean of `reward`, and the env's mean with its standard error."""
    expected = simulator.reward(users, slates, weights=weights).mean()
    env = kuaisim.make("listwise", simulator, users=users, reward_weights=weights)
    items, means = simulator.catalogue.item_indices(slates.ravel()).view(slates.shape), []
    for _ in range(episodes):
        env.reset()
        means.append(env.step(items).reward.mean().item())
    return expected, np.mean(means), np.std(means, ddof=1) / episodes**0.5


if __name__ == "__main__":
    torch.set_num_threads(1)
    simulator, rng = kuaisim.load_simulator(sys.argv[1]), np.random.default_rng(0)
    users = rng.choice(simulator.user_ids, SLATES)
    slates = rng.choice(simulator.item_ids, (SLATES, SIZE))
    primary = {simulator.catalogue.behaviours.primary: 1}
    for label, given, arguments in [
        ("arrays", (users, slates), {}),
        ("lists of text", (users.astype(str).tolist(), slates.astype(str).tolist()), {}),
        ("the primary behaviour", (users, slates), {"weights": primary}),
        ("every behaviour", (users, slates), {"weights": dict.fromkeys(simulator.behaviours, 1)}),
        ("pessimism", (users[:20_000], slates[:20_000]), {"pessimism": 1}),
        ("pessimism, primary", (users, slates), {"pessimism": 1, "weights": primary}),
    ]:
        print(f"{label:24}{speed(simulator, *given, **arguments):10,.0f} slates a second")
    for weights in [None, primary, *({name: 1} for name in simulator.amounts)]:
        means = agreement(simulator, users, slates, weights)
        print("weights {}: reward {:.4f}, env {:.4f} ± {:.4f}".format(weights, *means))
