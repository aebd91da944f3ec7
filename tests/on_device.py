"""Prints how far a device's results are from the CPU's. Run by test_devices.py."""

import json
import sys
from pathlib import Path

import torch

import kuaisim
from kuaisim.algorithms.registry import ALGORITHMS
from kuaisim.algorithms.training.collector import Collector
from kuaisim.algorithms.training.trainer import run_updates
from kuaisim.core.devices import CPU, moved, on, resolve_device
from kuaisim.data.dataset import split_rows
from kuaisim.data.load import read_log
from kuaisim.data.prepare import prepare
from kuaisim.envs.registry import TASKS
from kuaisim.envs.scenarios.registry import SCENARIOS
from kuaisim.simulator.fit import FitConfig, catalogue_of, fit_responses
from kuaisim.simulator.models.registry import FITTED
from tests.helpers import (
    BASELINES,
    candidate_table,
    generator,
    random_actions,
    random_mask,
    unreported,
    untrained,
)
from tests.simulator.shop import DESCRIPTION, purchases, shop_log

SHORT = {"epochs": 1}
HIDING = {"spread": 1, "share": 0.5}
"""With these options, a scenario draws its constants for each user."""


def env_gap(simulator, task, action, device, **env):
    """The share of feedback that differs over 32 steps, autoresets included."""
    envs = [
        kuaisim.make(task, simulator, users=16, action=action, device=d, **env)
        for d in (CPU, device)
    ]
    randomness, gaps = generator(), []
    assert [env.reset().device for env in envs] == [CPU, device]
    for _ in range(32):
        actions = random_actions(envs[0], randomness)
        ours, theirs = (env.step(actions) for env in envs)
        assert {tensor.device for tensor in vars(theirs).values()} == {device}
        gaps.append((ours.feedback - theirs.feedback.cpu()).abs().mean().item())
    return max(gaps)


def reward_gap(simulator, device_name):
    """The largest difference in what `reward` gives, on a device that is named as text."""
    slates = simulator.item_ids[:48].reshape(8, 6)
    given = simulator.user_ids[:8], slates, slates[:, :2]
    ours, theirs = (
        one.reward(*given, pessimism=1) for one in (simulator, simulator.to(device_name))
    )
    return abs(ours - theirs).max()


def update_gap(simulator, name, task, encoder, device, **settings):
    """The largest difference in what four updates report."""
    kind, reports = ALGORITHMS[name], []
    given = {"encoder": encoder} if "encoder" in kind.settings_type.model_fields else {}
    given["env"] = settings
    actor = untrained(kind, simulator, task, **given)
    env = kuaisim.make(task, simulator, users=4, action=actor.problem.action, **settings)
    steps = 32 if kind.learns_from in ("sessions", "episodes") else 6
    columns = Collector(env, actor, seed=0).collect(steps)
    for place in (CPU, device):
        algorithm = untrained(kind, simulator, task, **given).for_learning(0, device=place)
        rows, unused = moved(columns, place), algorithm.generator.get_state()
        with on(place):
            updates = [run_updates(algorithm, rows, 1) for _ in range(4)]
        reports.append([float(value) for update in updates for (value,) in update.values()])
    if device.type == "cuda" and not algorithm.generator.get_state().equal(unused):
        return 0 if torch.tensor(reports).isfinite().all() else 1  # A GPU draws other numbers.
    return max(abs(ours - theirs) / (1 + abs(ours)) for ours, theirs in zip(*reports, strict=True))


def fit_gap(dataset, model, device):
    """The relative difference in validation loss after an epoch."""
    split, losses = split_rows(dataset), []
    given = (
        dataset,
        split,
        catalogue_of(dataset, split),
        None,
        FitConfig(model=model, settings=SHORT),
    )
    for place in (CPU, device):
        fit_responses(*given, lambda _, loss: losses.append(loss), place)
    return abs(losses[1] / losses[0] - 1)


def main(log, device_name):
    torch.set_num_threads(1)
    dataset = prepare(read_log(Path(log)))
    unordered = []
    if device_name == "emulated":  # Before autograd first runs, and counts the devices.
        from tests.second_device import UNORDERED, Factories

        unordered = UNORDERED
    simulator = unreported(dataset)
    others = {
        it: unreported(dataset, model=it, settings=SHORT) for it in FITTED.keys() - {"posterior"}
    }
    table = candidate_table(simulator, random_mask(simulator, 0))
    if device_name == "emulated":
        Factories().__enter__()
    device = resolve_device(device_name)
    gaps = {
        f"env {task} {action}": env_gap(simulator, task, action, device)
        for task, kind in TASKS.items()
        for action in kind.action_kinds
    }
    gaps |= {f"env {name}": env_gap(it, "session", "slate", device) for name, it in others.items()}
    drawn = [
        {"name": name} | {key: HIDING[key] for key in HIDING.keys() & kind.Options.model_fields}
        for name, kind in SCENARIOS.built_in.items()
    ]
    scenarios = {"scenario": drawn, "leave": "probabilistic"}
    gaps["env scenarios"] = env_gap(simulator, "retention", "slate", device, **scenarios)
    if device.type == "cuda":
        gaps["compiled"] = env_gap(
            simulator, "retention", "slate", device, compile=True, **scenarios
        )
    gaps["reward"] = reward_gap(simulator, device_name)
    shop = kuaisim.fit(shop_log(users=60), **DESCRIPTION | {"settings": SHORT})
    fitted_effects = dict.fromkeys(("leave", "positions", "repeats"), "fitted")
    paid = {"reward_weights": {"revenue": 1}, "candidates": {"last_days": 2}}
    gaps["env fitted effects"] = env_gap(shop, "session", "slate", device, **fitted_effects, **paid)
    choices = kuaisim.fit(purchases(users=100), rows="positives", min_interactions=1)
    gaps["env choices"] = env_gap(choices, "session", "hyper", device)
    for action in TASKS["retention"].action_kinds:
        gaps[f"candidates {action}"] = env_gap(
            simulator, "retention", action, device, candidates=table
        )
    unordered.clear()  # An env's sums are of counts, which are exact in any order.
    updates = [(*it, "pooled") for it in BASELINES] + [("ddpg", "session", "transformer")]
    gaps |= {f"update {' '.join(it)}": update_gap(simulator, *it, device) for it in updates}
    for name in ("a2c", "hac"):
        gaps[f"candidates {name}"] = update_gap(
            simulator, name, "session", "pooled", device, candidates=table
        )
    # The emulated device is slow, and lacks the fused kernel that trains a GRU.
    fitted = ["posterior", "recurrent"] if device_name == "emulated" else FITTED
    gaps |= {f"fit {model}": fit_gap(dataset, model, device) for model in fitted}
    gaps |= {f"no fixed order in {where}": 1 for where in unordered}
    print(json.dumps(gaps))


if __name__ == "__main__":
    main(*sys.argv[1:])
