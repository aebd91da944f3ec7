"""Refuses the options of RLlib's AlgorithmConfig that our runner and learner would ignore."""

from collections.abc import Iterator
from typing import Any

from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.utils import force_list

from kuaisim.core.errors import InputError

_USE_RLLIB = "Use one of RLlib's built-in algorithms on an env of `kuaisim.register_rllib()`."
_EPISODE_EVENTS = (
    "on_environment_created on_episode_created on_episode_start on_episode_step on_episode_end "
    "on_sample_end"
)
_NO_EPISODES = "The runner makes no episode objects. Use `on_train_result`."

_HINTS = {
    "gamma": "Use the algorithm's setting `gamma`.",
    "lr optimizer _torch_lr_scheduler_classes": (
        "Use the algorithm's settings `lr`, or `actor_lr` and `critic_lr`, or its "
        "`make_optimizers`."
    ),
    "train_batch_size _train_batch_size_per_learner": "Use the algorithm's setting `batch_size`.",
    "num_epochs minibatch_size shuffle_batch_per_epoch": (
        "Use the algorithm's setting `updates_per_step`, or PPO's `epochs` and `minibatches`."
    ),
    "num_envs_per_env_runner gym_env_vectorize_mode remote_worker_envs": (
        "Use the algorithm's setting `users`."
    ),
    "rollout_fragment_length": "Use the algorithm's setting `steps_per_sync`.",
    "batch_mode": "Use the algorithm's class attribute `learns_from`.",
    "explore exploration_config": (
        "Training always explores, and `evaluate()` never does. Use the algorithm's settings "
        "of exploration, such as `noise`."
    ),
    "seed": "Use the `seed` argument of `problem()`.",
    "model _model_config": "Use the algorithm's setting `encoder`, or a subclass of the algorithm.",
    "_env_to_module_connector observation_filter observation_fn episode_lookback_horizon "
    "observation_space": "Transform observations in the algorithm's `act` and `update`.",
    "_module_to_env_connector clip_actions action_space": (
        "Transform actions in the algorithm's `act`."
    ),
    "_learner_connector num_aggregator_actors_per_learner": (
        "Transform batches in the algorithm's `update`."
    ),
    "clip_rewards": "Use the algorithm's setting `reward`, or clip in its `update`.",
    "log_gradients": "Return the gradients' norms from the algorithm's `update`.",
    "torch_skip_nan_gradients": "Use `grad_clip`, or lower the learning rates.",
    "num_gpus num_gpus_per_env_runner": "Runners use the CPU. Use `num_gpus_per_learner`.",
    "create_local_env_runner": "The local runner holds the weights that are exported. Keep it.",
    "count_steps_by min_train_timesteps_per_iteration": (
        "An env step is one user's step. Use `min_sample_timesteps_per_iteration`."
    ),
    "metrics_num_episodes_for_smoothing": (
        "`episode_return_mean` is over as many episodes as the algorithm's setting `users`."
    ),
    "evaluation_num_env_runners evaluation_parallel_to_training evaluation_duration_unit": (
        "Evaluation plays whole episodes together, in the Algorithm's process. Use "
        "`evaluation_interval`, and `evaluation_duration` for the number of episodes."
    ),
    " ".join(f"callbacks_{event}" for event in _EPISODE_EVENTS.split()): _NO_EPISODES,
    "policy_mapping_fn policies_to_train algorithm_config_overrides_per_module input_ "
    "output off_policy_estimation_methods offline_evaluation_interval compress_observations "
    "sample_timeout_s render_env restart_failed_sub_environments torch_compile_learner "
    "torch_compile_worker torch_ddp_kwargs _torch_grad_scaler_class": _USE_RLLIB,
}
"""Keys are the config's attributes, separated by spaces."""


def check_options(config: Any, defaults: Any) -> None:
    """Raise one InputError that names each ignored option, and what to use in its place."""
    refusals = [f"RLlib's {what} is not supported. {it}" for what, it in _ignored(config, defaults)]
    if config.grad_clip is not None and config.grad_clip < 0:
        refusals.append(f"`grad_clip` is {config.grad_clip}. Give a positive number, or None.")
    if refusals:
        raise InputError("\n".join(refusals))


def _ignored(config: Any, defaults: Any) -> Iterator[tuple[str, str]]:
    allowed = {name: [value] for name, value in vars(defaults).items()}
    if config.algorithm_spec is not None:
        allowed["gamma"] = [config.algorithm_spec.settings.gamma]
    if config.in_evaluation:  # RLlib sets the first two itself.
        allowed["batch_mode"].append(config.batch_mode)
        allowed["rollout_fragment_length"].append(config.rollout_fragment_length)
        allowed["explore"].append(False)
    elif isinstance(overrides := config.evaluation_config, dict) and overrides.get("explore"):
        yield "`explore` in `evaluation_config`", "`evaluate()` never explores. Remove the key."
    if list(config.policies) != list(defaults.policies):  # The entries' form varies with Tune.
        yield "option `policies`", _USE_RLLIB

    for names, hint in _HINTS.items():
        for name in names.split():
            if getattr(config, name) not in allowed[name]:
                yield f"option `{name.strip('_').removeprefix('callbacks_')}`", hint
    for kind in force_list(config.callbacks_class):
        for event in _EPISODE_EVENTS.split():
            if getattr(kind, event, None) not in (None, getattr(RLlibCallback, event)):
                yield f"callback `{event}`", _NO_EPISODES
