"""Scoring two policies, and the simulator itself, on real rows that the fit did not learn from."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

from kuaisim.core.seeding import generator
from kuaisim.core.statistics import Estimate, mean_interval
from kuaisim.data.history import Histories
from kuaisim.envs.base import TaskEnv
from kuaisim.evaluation.evaluate import evaluation_env
from kuaisim.evaluation.judge import RankedRows, Reference, with_gains_only
from kuaisim.evaluation.off_policy.paired_estimate import PairedEstimate, paired_estimate
from kuaisim.evaluation.row_scores import Pairs, policy_scores, row_rewards, simulator_scores
from kuaisim.evaluation.top_k import TopK, found_in, new_slates, top_k
from kuaisim.policies.base import Policy
from kuaisim.policies.baselines import MyopicOracle
from kuaisim.ranking.candidates import Candidates
from kuaisim.simulator.correction import split_randomised
from kuaisim.simulator.fidelity.metrics import group_aucs
from kuaisim.simulator.simulator import Simulator

_MIN_USERS, _MAX_ROWS_PER_USER = 1024, 64
_MAX_USERS, _MAX_RANDOMISED_USERS = 4096, 16_384
_MAX_SCORES = 2**27
"""A policy may score the whole catalogue for each user, so a large one gets fewer users."""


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
    top_k: TopK | None = None
    """Recall and NDCG on the test rows."""


class _Scores(NamedTuple):
    """How a policy orders the items of the users who have test rows."""

    reference: Tensor
    test: Tensor
    validation: Tensor


class HeldOutRows:
    """A simulator's held-out rows. Each policy is asked about them only once.

    For the test rows, the users start from their earlier rows, so that nobody sees the answers.
    """

    def __init__(self, simulator: Simulator, task: str, settings: dict[str, Any]) -> None:
        """`settings` are the env's. The real rows know of no scenario, so any is dropped."""
        assert simulator.log is not None
        self._simulator, self._earlier, self._log = (
            simulator,
            simulator.before_test(),
            simulator.log,
        )
        self._task, self._settings = task, settings | {"scenario": None}
        self._primary = simulator.catalogue.behaviours.primary_index
        self._is_positives = self._log.dataset.positives_only
        rows, split, n_items = simulator.histories, self._log.split, simulator.n_items

        self._new = rows.select(split.test & rows.first_showings())
        has_relevant = self._new.users[self._labels(self._new) > 0]
        self._new_users = _some_users(has_relevant, n_items).sort().values
        test = self._new if self._is_positives else self._telling(rows.select(split.test))
        self._test = _sample(test, n_items)
        has_test_rows = torch.isin(rows.users, self._test.users)
        self._validation = _sample(rows.select(split.valid & has_test_rows), n_items)
        self._reference = Reference.draw(self._test.users, n_items)
        self._scores: Callable[[Policy], _Scores] = cache(self._ask_for_scores)
        self._slates: Callable[[Policy], Tensor] = cache(self._ask_for_slates)

    def checks(self, policies: list[Policy]) -> HeldOut:
        """A check is None if fewer than two users have rows to rank."""
        best = None
        if len(self._new_users) > 1:
            slates = [self._slates(policy) for policy in policies]
            best = top_k(self._new, self._labels(self._new) > 0, self._new_users, slates)
        if self._is_positives:
            return HeldOut(self._later_choices(policies) if best else None, top_k=best)
        estimate = paired_estimate(policies, self._simulator, self._task, self._settings)
        return HeldOut(self._logged(policies), self._randomised(policies), estimate, best)

    def ranked(self, policies: list[Policy]) -> RankedRows | None:
        """Return the test rows from which the judge's weights are fitted, if there are any."""
        rows, reference = self._test, self._reference
        if len(reference.users) < 2:
            return None
        pairs, first = Pairs.of(reference.pairs, rows), reference.items.numel()
        scores = (torch.cat(self._scores(policy)[:2]) for policy in policies)
        ranks = torch.stack([reference.standardised(pairs.users, own) for own in scores], 1)
        rewards = self._gains(rows)
        if not self._is_positives:
            return RankedRows(
                ranks[first:], self._predictions[0], rewards, rows.groups(), rows.users
            )
        # Every row is a choice, so random new items stand for what the user did not choose.
        past = self._earlier.histories
        had = Candidates.of_pairs(past.users, past.items, past.n_users, self._simulator.n_items)
        kept = ~had.allows(pairs.users, pairs.items[:, None])[:, 0]
        expected = simulator_scores(self._uncorrected, pairs)[0]
        rewards, users = torch.cat([rewards.new_zeros(first), rewards]), pairs.users[kept]
        return RankedRows(ranks[kept], expected[kept], rewards[kept], users, users)

    def shows_no_leak(self, policy: Policy) -> bool:
        """Return whether a policy treats the test rows as rows that it has never seen.

        A ranker orders the rows that it was trained on better than others. One that is much better
        on the validation rows than on the test rows was trained on the first, and not the second.
        """
        if self._is_positives:
            return False
        scores = self._scores(policy)
        seen = self._aucs(self._validation, scores.validation)
        unseen = self._aucs(self._test, scores.test)
        if seen is None or unseen is None or not scores.validation.isfinite().all():
            return False
        simulated = self._aucs(self._test, self._predictions[1])
        assert simulated is not None
        drop = (seen - unseen).dropna()
        lead = max(0, (unseen - simulated).mean())
        return len(drop) > 1 and mean_interval(drop)["low"] > lead

    def _labels(self, rows: Histories) -> Tensor:
        return rows.feedback[:, self._primary].double()

    def _gains(self, rows: Histories) -> Tensor:
        rewards = row_rewards(rows, self._uncorrected)
        assert rewards is not None  # Only randomised rows can lack an amount.
        return rewards

    def _telling(self, rows: Histories) -> Histories:
        """Keep the groups that have a response, and another row to set it against."""
        if not len(rows):
            return rows
        groups = rows.groups()
        responses = groups.bincount(self._labels(rows) + self._gains(rows).abs())
        return rows.select(((responses > 0) & (groups.bincount() > 1))[groups])

    def _env(self, simulator: Simulator, **changes: Any) -> TaskEnv:
        oracle = MyopicOracle("the simulator", simulator.catalogue)
        settings = self._settings | changes
        return evaluation_env(oracle, simulator, self._task, users=2, **settings).env

    @cached_property
    def _uncorrected(self) -> TaskEnv:
        changes = {"selection_correction": 0, "context": None, "world": None}
        return self._env(self._earlier, **(with_gains_only(self._settings) or {}) | changes)

    @cached_property
    def _predictions(self) -> tuple[Tensor, Tensor]:
        return simulator_scores(self._uncorrected, Pairs.of(self._test))

    def _ask_for_scores(self, policy: Policy) -> _Scores:
        parts = self._reference.pairs, self._test, self._validation
        scores = policy_scores(policy, self._earlier, self._task, self._settings, Pairs.of(*parts))
        return _Scores(*scores.split([len(part.users) for part in parts]))

    def _ask_for_slates(self, policy: Policy) -> Tensor:
        return new_slates(policy, self._earlier, self._task, self._settings, self._new_users)

    def _aucs(self, rows: Histories, scores: Tensor) -> "pd.Series[float] | None":
        varied = _in_varied_groups(rows, self._labels(rows))
        if varied is None:
            return None
        rows = rows.select(varied)
        return _user_aucs(rows, self._labels(rows), scores[varied])

    def _logged(self, policies: list[Policy]) -> RowCheck | None:
        varied = _in_varied_groups(self._test, self._labels(self._test))
        if varied is None:
            return None
        rows = self._test.select(varied)
        scores = [self._scores(policy).test[varied] for policy in policies]
        listed = [float(own.isfinite().double().mean()) for own in scores]
        scores.append(self._predictions[1][varied])
        aucs = [_user_aucs(rows, self._labels(rows), own) for own in scores]
        return _check("user_auc", rows, aucs, listed)

    def _randomised(self, policies: list[Policy]) -> RowCheck | None:
        env = self._env(self._simulator)
        rows = _allowed(split_randomised(self._log.dataset)[1], env)
        rewards = None if rows is None else row_rewards(rows, env)
        if rows is None or rewards is None:
            return None
        size, pairs = env.settings.slate_size, Pairs.of(rows)
        asked = self._simulator, self._task, self._settings, pairs
        scores = [policy_scores(policy, *asked) for policy in policies]
        listed = [_top_rewards(rows, own.isfinite().double(), own, size).mean() for own in scores]
        scores.append(simulator_scores(env, pairs)[0])
        values = [_top_rewards(rows, rewards, own, size) for own in scores]
        return _check("avg_l_reward", rows, values, listed)

    def _later_choices(self, policies: list[Policy]) -> RowCheck:
        """Look for each user's slate of new items in their test rows."""
        users = self._new_users
        rows = self._new.select(torch.isin(self._new.users, users))
        rewards = row_rewards(rows, self._env(self._earlier))
        assert rewards is not None
        oracle = MyopicOracle("the simulator", self._earlier.catalogue)
        slates = [self._slates(policy) for policy in (*policies, oracle)]
        by_user = [found_in(rows, rewards, users, own).mean(1).numpy() for own in slates]
        return _check("later_reward", rows, [*map(pd.Series, by_user)], [1, 1])


def _some_users(users: Tensor, n_items: int, most: int = _MAX_USERS) -> Tensor:
    users = users.unique()
    count = min(most, max(_MIN_USERS, _MAX_SCORES // n_items))
    return users[torch.randperm(len(users), generator=generator(0, "held-out rows"))[:count]]


def _sample(rows: Histories, n_items: int, most_users: int = _MAX_USERS) -> Histories:
    """Keep a fixed sample of the users, and of each user's rows."""
    rows = rows.select(torch.isin(rows.users, _some_users(rows.users, n_items, most_users)))
    noise = torch.rand(len(rows), generator=generator(0, "rows"), dtype=torch.float64)
    return rows.select((rows.users + noise).argsort()[rows.positions < _MAX_ROWS_PER_USER])


def _allowed(rows: Histories | None, env: TaskEnv) -> Histories | None:
    """Keep the rows that a policy may show in this env, where it has a choice of two or more."""
    if rows is None:
        return None
    if env.candidates is not None:
        rows = rows.select(env.candidates.allows(rows.users, rows.items[:, None])[:, 0])
    if env.settings.context and rows.contexts is not None:
        served = env.simulator.catalogue.contexts.codes_of(env.settings.context)
        rows = rows.select((rows.contexts == served).all(1))
    rows = _sample(rows, env.simulator.n_items, _MAX_RANDOMISED_USERS)
    varied = _in_varied_groups(rows, rows.items)
    return None if varied is None else rows.select(varied)


def _in_varied_groups(rows: Histories, values: Tensor) -> Tensor | None:
    """Mark the rows whose group has several values. Return None if under two users have any."""
    if not len(rows):
        return None
    kinds = pd.Series(values.numpy()).groupby(rows.groups().numpy()).transform("nunique")
    varied = torch.tensor(kinds.to_numpy() > 1)
    return varied if len(rows.users[varied].unique()) > 1 else None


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
