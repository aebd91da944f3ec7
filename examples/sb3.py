"""Stable-Baselines3's PPO on the session task, through Gymnasium.

pip install stable-baselines3
python examples/sb3.py sims/kuairand
"""

import sys

import gymnasium
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

import kuaisim


def main(simulator, steps=20_000):
    """Return the mean total rewards of PPO and of random slates."""
    torch.set_num_threads(1)
    simulator = kuaisim.load_simulator(simulator)

    def make():
        return gymnasium.make("kuaisim:KuaiSim/Session-v0", simulator=simulator)

    envs = make_vec_env(make, n_envs=8, seed=0)
    model = PPO("MlpPolicy", envs, n_steps=128, batch_size=256, gamma=0.5, seed=0).learn(steps)
    results = (kuaisim.evaluate(policy, simulator, "session") for policy in (model, "random"))
    return [result.metrics["session/total_reward"]["mean"] for result in results]


if __name__ == "__main__":
    print("PPO {:.2f}, random {:.2f}".format(*main(sys.argv[1])))
