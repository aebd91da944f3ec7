"""Scoring two policies, and the simulator itself, on real rows that the fit did not learn from."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from kuaisim.core.seeding import generator, one_thread
from kuaisim.core.statistics import Estimate, mean_interval
from kuaisim.data.history import Histories
from kuaisim.envs.base import TaskEnv
from kuaisim.evaluation.evaluate import evaluation_env
from kuaisim.evaluation.off_policy.paired_estimate import PairedEstimate, paired_estimate
from kuaisim.evaluation.row_scores import first_slates, policy_scores, row_rewards, simulator_scores
from kuaisim.policies.base import Policy
from kuaisim.policies.baselines import MyopicOracle
from kuaisim.ranking.candidates import Candidates
from kuaisim.simulator.correction import split_randomised
from kuaisim.simulator.fidelity.metrics import group_aucs
from kuaisim.simulator.simulator import Simulator

_MIN_USERS, _MAX_USERS, _MAX_ROWS_PER_USER = 1024, 16_384, 64
_MAX_SCORES = 2**27
"""A policy may score the whole catalogue for each user, so a large one gets fewer users."""
_MAX_PAIRS = 2**23


@dataclass(frozen=True)
class RowCheck:
    """Each user's held-out rows are ranked, and the intervals are over those users."""

    metric: str
    rows: int
    users: int
    a: Estimate
    b: Estimate
    simulator: Estimate
    lift: Estimate
    """B minus A."""
    above_simulator: dict[str, Estimate]
    """`a` and `b`, each minus the simulator."""
    listed: dict[str, float]
    """The share of the scored rows that `a` and `b` list. The others tie for the last place. For
    randomised rows, only those of each user's best slate count."""


@dataclass(frozen=True)
class HeldOut:
    """The checks of two policies on real rows. A check that the log cannot support is None."""

    logged: RowCheck | None = None
    """The per-user AUC of the primary behaviour on the test rows. The simulator is uncorrected.

    In a log of positives, it is the reward that a slate of new items has in the user's test rows.
    """
    randomised: RowCheck | None = None
    """The mean reward of each user's best-ranked randomised rows: a slate, or at most half."""
    off_policy: PairedEstimate | None = None
    """The reward of the slates that each policy chooses from all items, by importance weighting."""


@one_thread()
@torch.no_grad()
def score_held_out(
    policies: list[Policy], simulator: Simulator, task: str, settings: dict[str, Any]
) -> HeldOut:
    """`settings` are the env's. A check is None if fewer than two users have rows to rank."""
    log = simulator.log
    if log is None:
        return HeldOut()
    if log.dataset.positives_only:
        return HeldOut(logged=_later_choices(policies, simulator, task, settings))

    def env_of(on: Simulator, **changes: Any) -> TaskEnv:
        """The real rows know of no scenario, so the simulator is scored without any."""
        given = settings | {"scenario": None, **changes}
        return evaluation_env(policies[0], on, task, users=2, **given).env

    env = env_of(simulator)
    logged = randomised = None

    test = _sample(simulator.histories.select(log.split.test), simulator.n_items)
    primary = simulator.catalogue.behaviours.primary_index
    rows = _with_varied_groups(test, test.feedback[:, primary])
    if rows is not None:
        # The users start from before their test rows, so that nobody sees the answers.
        earlier = simulator.before_test()
        scores = [policy_scores(policy, earlier, task, settings, rows) for policy in policies]
        listed = [float(own.isfinite().double().mean()) for own in scores]
        uncorrected = env_of(earlier, selection_correction=0, context=None)
        scores.append(simulator_scores(uncorrected, rows)[1])
        labels = rows.feedback[:, primary].double()
        logged = _check("user_auc", rows, [_user_aucs(rows, labels, own) for own in scores], listed)

    rows = _allowed(split_randomised(log.dataset)[1], env)
    rewards = None if rows is None else row_rewards(rows, env)
    if rows is not None and rewards is not None:
        size = env.settings.slate_size
        scores = [policy_scores(policy, simulator, task, settings, rows) for policy in policies]
        listed = [_top_rewards(rows, own.isfinite().double(), own, size).mean() for own in scores]
        scores.append(simulator_scores(env, rows)[0])
        values = [_top_rewards(rows, rewards, own, size) for own in scores]
        randomised = _check("avg_l_reward", rows, values, listed)
    return HeldOut(logged, randomised, paired_estimate(policies, simulator, task, settings))


def _later_choices(
    policies: list[Policy], simulator: Simulator, task: str, settings: dict[str, Any]
) -> RowCheck | None:
    """Ask for a slate of items that are new to each user, and look for them in the test rows."""
    assert simulator.log is not None
    split, n_items = simulator.log.split, simulator.n_items
    rows = simulator.histories.select(split.test & simulator.histories.first_showings())
    users = rows.users.unique()
    order = torch.randperm(len(users), generator=generator(0, "held-out rows"))
    users = users[order[: min(_MAX_USERS, max(2, _MAX_PAIRS // n_items))]]
    if len(users) < 2:
        return None
    rows = rows.select(torch.isin(rows.users, users))
    earlier = simulator.before_test()
    past = earlier.histories
    is_new = ~Candidates.of_pairs(past.users, past.items, rows.n_users, n_items).mask(users)
    settings = settings | {"scenario": None, "rho": 0}
    by_user = []
    for policy in (*policies, MyopicOracle("the simulator", earlier.catalogue)):
        env = evaluation_env(policy, earlier, task, "evaluation", users, **settings).env
        allowed = is_new if env.candidates is None else is_new & env.candidates.mask(users)
        places, items = allowed.nonzero().T
        env.restrict(Candidates.of_pairs(users[places], items, rows.n_users, n_items))
        slates, rewards = first_slates(policy, env), row_rewards(rows, env)
        assert rewards is not None
        pairs = pd.Series(rewards.numpy(), (rows.users * n_items + rows.items).numpy())
        found = pairs.reindex((users[:, None] * n_items + slates).flatten().numpy(), fill_value=0)
        by_user.append(pd.Series(found.to_numpy().reshape(slates.shape).mean(1)))
    return _check("later_reward", rows, by_user, [1, 1])


def _sample(rows: Histories, n_items: int) -> Histories:
    """Keep a fixed sample of the users, and of each user's rows."""
    rng, users = generator(0, "held-out rows"), rows.users.unique()
    count = min(_MAX_USERS, max(_MIN_USERS, _MAX_SCORES // n_items))
    users = users[torch.randperm(len(users), generator=rng)[:count]]
    rows = rows.select(torch.isin(rows.users, users))
    shuffled = (rows.users + torch.rand(len(rows), generator=rng, dtype=torch.float64)).argsort()
    return rows.select(shuffled[rows.positions < _MAX_ROWS_PER_USER])


def _allowed(rows: Histories | None, env: TaskEnv) -> Histories | None:
    """Keep the rows that a policy may show in this env, where it has a choice of two or more."""
    if rows is None:
        return None
    if env.candidates is not None:
        rows = rows.select(env.candidates.allows(rows.users, rows.items[:, None])[:, 0])
    if env.settings.context and rows.contexts is not None:
        served = env.simulator.catalogue.contexts.codes_of(env.settings.context)
        rows = rows.select((rows.contexts == served).all(1))
    rows = _sample(rows, env.simulator.n_items)
    return _with_varied_groups(rows, rows.items)


def _with_varied_groups(rows: Histories, values: Tensor) -> Histories | None:
    if not len(rows):
        return None
    varied = pd.Series(values.numpy()).groupby(rows.groups().numpy()).transform("nunique") > 1
    rows = rows.select(torch.tensor(varied.to_numpy()))
    return rows if len(rows.users.unique()) > 1 else None


def _user_aucs(rows: Histories, labels: Tensor, scores: Tensor) -> "pd.Series[float]":
    """Rank within each user and context, since a ranker does not choose the context."""
    groups = rows.groups()
    owners = pd.Series(rows.users.numpy()).groupby(groups.numpy()).first().to_numpy()
    return pd.Series(group_aucs(labels, scores, groups).numpy()).groupby(owners).mean()


def _top_rewards(rows: Histories, rewards: Tensor, scores: Tensor, size: int) -> "pd.Series[float]":
    """Rows with equal scores share the places that are left."""
    groups = [rows.users.numpy(), rows.groups().numpy()]
    by_group = pd.Series(scores.numpy()).groupby(groups)
    first, last = (by_group.rank(method=end, ascending=False) for end in ("min", "max"))
    chosen = (by_group.transform("size") // 2).clip(upper=size)
    shares = ((chosen - first + 1) / (last - first + 1)).clip(0, 1)
    return (shares * rewards.numpy() / chosen).groupby(groups).sum().groupby(level=0).mean()


def _check(
    metric: str, rows: Histories, by_user: "list[pd.Series[float]]", listed: list[float]
) -> RowCheck:
    a, b, simulator = by_user
    return RowCheck(
        metric=metric,
        rows=len(rows),
        users=len(a),
        a=mean_interval(a),
        b=mean_interval(b),
        simulator=mean_interval(simulator),
        lift=mean_interval(b - a),
        above_simulator={"a": mean_interval(a - simulator), "b": mean_interval(b - simulator)},
        listed={"a": float(listed[0]), "b": float(listed[1])},
    )
