"""The evaluation function behind RLlib's `Algorithm.evaluate()`."""

from typing import Any

import torch
from ray.rllib.env.env_context import EnvContext
from ray.rllib.utils.metrics import (
    ENV_RUNNER_RESULTS,
    EPISODE_LEN_MEAN,
    EPISODE_RETURN_MAX,
    EPISODE_RETURN_MEAN,
    EPISODE_RETURN_MIN,
    EVALUATION_RESULTS,
    NUM_ENV_STEPS_SAMPLED,
    NUM_EPISODES,
)
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from kuaisim.core.seeding import derive_seed


@torch.no_grad()
def evaluate_episodes(rllib: Any, eval_runners: object) -> tuple[dict[str, Any], int, int]:
    """Play `evaluation_duration` whole episodes with the exported weights, without exploration.

    The env and the networks are new ones, so training is not affected. The users are those of
    `kuaisim.evaluate` with seed 0, at every call.
    """
    config, policy = rllib.evaluation_config, rllib.config.algorithm_spec.build().for_acting()
    policy.load_state_dict(rllib.policy_weights)
    users = config.evaluation_duration
    cohort = rllib.env_creator(EnvContext({**config.env_config, "users": users}, 0))
    env = cohort.batched(derive_seed(0, "evaluation"))

    observation, playing = env.reset(), torch.ones(users, dtype=torch.bool)
    returns, steps = torch.zeros(users, dtype=torch.float64), 0
    while playing.any():  # The env replaces those who leave, and their successors do not count.
        step = env.step(policy.act(observation).action)
        returns += step.reward * playing
        steps += int(playing.sum())
        observation, playing = step.observation, playing & ~(step.terminated | step.truncated)

    results = {
        EPISODE_RETURN_MEAN: returns.mean().item(),
        EPISODE_RETURN_MIN: returns.min().item(),
        EPISODE_RETURN_MAX: returns.max().item(),
        EPISODE_LEN_MEAN: steps / users,
        NUM_EPISODES: users,
        NUM_ENV_STEPS_SAMPLED: steps,
    }
    # RLlib returns what was last merged into the Algorithm's metrics, and not this result.
    metrics = MetricsLogger()
    metrics.log_dict(results, reduce="item")
    rllib.metrics.aggregate([metrics.reduce()], key=(EVALUATION_RESULTS, ENV_RUNNER_RESULTS))
    return results, steps, steps
