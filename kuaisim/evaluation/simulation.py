"""A comparison's simulated episodes: as asked for, in other worlds, and under other assumptions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from kuaisim.core.plugins.sources import plugins_in, source_digest
from kuaisim.core.statistics import Estimate, is_significant, point_estimate, widened
from kuaisim.envs.base import TaskEnv
from kuaisim.envs.metrics import Metrics, lift
from kuaisim.envs.trajectories import Trajectories
from kuaisim.evaluation.evaluate import Evaluation, evaluation_env, play
from kuaisim.policies.base import Policy, Situation
from kuaisim.ranking.item_lists import repeated
from kuaisim.simulator.fit import refit
from kuaisim.simulator.observation import REQUEST
from kuaisim.simulator.simulator import Simulator

_WORLDS, _REFITS = 8, 4
"""How many worlds a lift is repeated in by default, or how many refits if the model has none."""

Mask = NDArray[np.bool_] | slice
"""Which episodes count."""
EVERYONE = slice(None)


@dataclass(frozen=True)
class Variant:
    """A repeat of the comparison, with one assumption weakened or strengthened."""

    setting: str
    """The name of the env setting that was changed."""
    value: Any
    """The value that the setting had in this repeat."""
    lift: Metrics
    """B minus A under that value."""
    sign_changes: list[str]
    """The metrics whose lift changes sign, and is significant here or in the main comparison."""


class Episodes(NamedTuple):
    """All that one policy played."""

    policy: Policy
    env: TaskEnv
    evaluation: Evaluation
    rollout: Trajectories
    substitutes: dict[str, float]
    """The shares of its items that were `filler`, `unknown`, or `repeats` without feedback."""
    worlds: list[Evaluation]
    variants: dict[tuple[str, Any], Evaluation]
    """By the setting that was changed, and its value."""


def simulate(
    policy: Policy,
    simulator: Simulator,
    task: str,
    conditions: Mapping[str, Any],
    refits: int | None,
) -> Episodes:
    """Play the policy under these `Evaluation.conditions`, and under each variation of them."""
    settings = conditions["env"]
    arguments = settings | {key: conditions[key] for key in ("users", "seed")}
    arguments["metrics"] = conditions.get("added_metrics", [])
    prepared = evaluation_env(policy, simulator, task, **arguments)
    evaluation, rollout = play(policy, prepared)
    substitutes = _substitutes(policy, prepared.env, rollout)
    # Where every episode has the same requests, the same slates can be shown again.
    can_replay = prepared.env.tier == "request" and not settings["scenario"]
    replay = _Replay(policy, rollout.slates)

    def again(on: Simulator, change: Mapping[str, Any]) -> Evaluation:
        must_ask = not can_replay or ("repeats" in change and policy.can_repeat())
        changed = evaluation_env(policy, on, task, **{**arguments, **change})
        return play(policy if must_ask else replay, changed)[0]

    worlds = [again(*world) for world in _other_worlds(simulator, refits)]
    if worlds and not simulator.model.has_worlds:
        # A fit is one more draw like its refits, whereas the average world is no draw at all.
        worlds.append(evaluation)
    changes = _variations(settings, simulator)
    variants = {(key, value): again(simulator, {key: value}) for key, value in changes}
    return Episodes(policy, prepared.env, evaluation, rollout, substitutes, worlds, variants)


class SimulatedPair:
    """The lifts of one policy's episodes over another's."""

    def __init__(self, a: Episodes, b: Episodes) -> None:
        self.a = a
        self.b = b
        self.metric = a.env.primary_metric
        self._worlds = [self._lifts(*pair) for pair in zip(a.worlds, b.worlds, strict=True)]
        self.lifts = self._across_worlds(self._lifts(a.evaluation, b.evaluation))

    def variants(self) -> list[Variant]:
        found = []
        for change, first in self.a.variants.items():
            varied = self._across_worlds(self._lifts(first, self.b.variants[change]))
            changed = [name for name in varied if changes_sign(self.lifts[name], varied[name])]
            found.append(Variant(*change, varied, changed))
        return found

    def primary_lift(self, mask: Mask, changes: Sequence[Tensor] | None = None) -> Estimate:
        """Return the lift with its interval over users, after these (B,) changes in reward."""
        totals = [side.evaluation.per_user for side in (self.a, self.b)]
        if changes is not None:
            pairs = zip(totals, changes, strict=True)
            totals = [own.assign(reward=own["reward"] + change.numpy()) for own, change in pairs]
        return self._paired(totals[0][mask], totals[1][mask])[self.metric]

    def primary_lift_by_world(self, mask: Mask) -> list[float]:
        pairs = zip(self.a.worlds, self.b.worlds, strict=True)
        return [lift(b.per_user[mask], a.per_user[mask])[self.metric]["mean"] for a, b in pairs]

    def _lifts(self, a: Evaluation, b: Evaluation) -> Metrics:
        """Coverage and maxima have no per-user values, so their lift has no interval."""
        means = {
            name: point_estimate(b.metrics[name]["mean"] - a.metrics[name]["mean"])
            for name in a.metrics
        }
        return means | self._paired(a.per_user, b.per_user)

    def _paired(self, a: pd.DataFrame, b: pd.DataFrame) -> Metrics:
        """The episodes of one logged user count as one observation, since more copies of the same
        users say nothing more about other users."""
        if self.a.env.simulator.log is not None:
            a, b = (own.groupby("user_id", as_index=False, sort=False).sum() for own in (a, b))
        return lift(b, a)

    def _across_worlds(self, lifts: Metrics) -> Metrics:
        return {
            name: widened(lifts[name], [world[name]["mean"] for world in self._worlds])
            for name in lifts
        }


def item_rewards(rollout: Trajectories, env: TaskEnv) -> Tensor:
    """Return the (T, B, K) reward of each item."""
    rewards = rollout.feedback.float() @ env.reward_weights
    if rollout.amounts is not None:
        rewards += rollout.amounts @ env.amount_weights
    return rewards


def changes_sign(first: Estimate, second: Estimate) -> bool:
    return first["mean"] * second["mean"] < 0 and (is_significant(first) or is_significant(second))


class _Replay(Policy):
    """Shows the (T, B, K) slates that a policy has shown, so that it need not be asked again."""

    def __init__(self, policy: Policy, slates: Tensor) -> None:
        super().__init__(policy.name, policy.catalogue)
        self._slates = slates

    def slates(self, situation: Situation) -> Tensor:
        return self._slates[situation.observation[:, REQUEST], situation.asked]


def _substitutes(policy: Policy, env: TaskEnv, rollout: Trajectories) -> dict[str, float]:
    shown = rollout.shown.T[..., None].expand(-1, -1, rollout.slates.shape[2]).flatten(1)
    repeats = repeated(rollout.slates.transpose(0, 1).flatten(1))[shown]
    are_unpaid = env.settings.repeats == "ignored" and env.tier != "retention"
    return {
        "filler": policy.filler_share() + env.replaced_items / len(repeats),
        "unknown": policy.unknown_share(),
        "repeats": float(repeats.float().mean()) if are_unpaid else 0.0,
    }


def _other_worlds(
    simulator: Simulator, count: int | None
) -> list[tuple[Simulator, dict[str, int]]]:
    """Return simulators that the log supports as well as this one, each with its env settings."""
    if simulator.model.has_worlds:
        worlds = range(_WORLDS if count is None else count)
        return [(simulator, {"world": world}) for world in worlds]
    if simulator.log is None:
        return []
    count = _REFITS if count is None else count
    sources = map(source_digest, plugins_in(simulator.model_name).values())
    fitted = _refits_so_far(simulator.checksum, *sources)
    fitted += (refit(simulator, number) for number in range(len(fitted), count))
    return [(other, {}) for other in fitted[:count]]


@lru_cache(maxsize=1)
def _refits_so_far(checksum: str, *plugin_sources: str) -> list[Simulator]:
    return []


def _variations(env: Mapping[str, Any], simulator: Simulator) -> Iterator[tuple[str, Any]]:
    """Yield a weaker and then a stronger value of each assumption that is in force."""
    rho, kappa = env["rho"], env["kappa"]
    values: dict[str, list[Any]] = {
        "rho": [0.0, min(1.0, 2 * rho) or 0.2],
        # A lower kappa pulls users back harder, so it assumes more.
        "kappa": [1.0, kappa / 2] if simulator.model.users_change else [],
        "repeats": ["allowed", "ignored"],
    }
    if "initial_temper" in env and not env["leave"]:
        values["initial_temper"] = [2 * env["initial_temper"], max(1.0, env["initial_temper"] / 2)]
    if "lambda_" in env and not env["returns"] and env["preset"] != "paper":
        values["lambda_"] = [env["lambda_"] / 4, max(-100.0, min(100.0, 2 * env["lambda_"])) or 1.0]
    if simulator.correction is not None and simulator.correction.terms.any():
        values["selection_correction"] = [0.0, min(2.0, 2 * env["selection_correction"]) or 1.0]
    return ((key, value) for key in values for value in values[key] if value != env[key])
