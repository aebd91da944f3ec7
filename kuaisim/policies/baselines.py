"""The built-in policies that do not learn in an env. `registry.py` gives them their names."""

from abc import abstractmethod
from typing import ClassVar, Generic, Self, TypeVar

import pandas as pd
import torch
from torch import Tensor

from kuaisim.algorithms.common.networks import add_gumbel
from kuaisim.core.errors import InputError
from kuaisim.core.seeding import generator
from kuaisim.envs.base import TaskEnv
from kuaisim.envs.paper import without_history
from kuaisim.envs.rng import Purpose
from kuaisim.policies.agents import Agent
from kuaisim.policies.base import Constant, Policy, Situation
from kuaisim.policies.beliefs import Beliefs
from kuaisim.policies.fitted_rankers import EaseModel, trending_scores
from kuaisim.policies.fixed_rankings import Ranking, best_logged, best_simulated, most_shown
from kuaisim.policies.gap_rules import best_gap_rule, weights_by_gap
from kuaisim.policies.oracles import current_rewards, oracle_slates
from kuaisim.policies.playlists import Table, best_playlist
from kuaisim.ranking.item_lists import draw_distinct
from kuaisim.ranking.seen import seen_items
from kuaisim.ranking.topk import first_unseen, top_unseen, users_at_once
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.observation import PADDING, USER
from kuaisim.simulator.simulator import Simulator

REVISIONS: dict[str, int] = {"best_fixed": 2, "myopic_oracle": 2, "planner": 2}
"""The revisions above 1, by name. Raise one when a change to the code alters that policy."""
Made = TypeVar("Made")


class Baseline(Policy):
    """A built-in policy that is made from an env's simulator and settings."""

    catalogue: Catalogue

    @classmethod
    def of(cls, name: str, simulator: Simulator) -> Self:
        return cls(name, simulator.catalogue)

    def order(self, situation: Situation, places: Tensor, items: Tensor) -> Tensor:
        """Where it has scores, items with equal ones tie."""
        values, at_once = torch.empty(len(items)).double(), users_at_once(self.catalogue.n_items)
        groups = places // at_once
        for pairs in groups.argsort().split(groups.unique(return_counts=True)[1].tolist()):
            asked, rows = places[pairs].unique(return_inverse=True)
            scores = self.scores(situation.only(asked))
            if scores is None:
                return super().order(situation, places, items)
            values[pairs] = scores[rows, items[pairs]].double()
        return values

    def home(self, situation: Situation) -> TaskEnv:
        """Return the env to make the policy from: that of training, wherever it is scored."""
        return situation.home or self._env(situation)

    def _env(self, situation: Situation) -> TaskEnv:
        assert situation.env is not None
        return situation.env


class Random(Baseline):
    """Draw distinct unseen items uniformly."""

    draws = True

    def slates(self, situation: Situation) -> Tensor:
        env, size, candidates = self._env(situation), situation.slate_size, situation.candidates
        observation = situation.for_ranking(situation.observation)
        users, seen = situation.users, seen_items(observation).long()
        if candidates is None:
            n_items = self.catalogue.n_items
            noise = env.cohort.noise(Purpose.POLICY, size)[situation.asked].double()
            slates = draw_distinct(noise, torch.full((len(users), 1), n_items), seen)
            return slates.where(slates >= 0, (noise * n_items).long())
        noise = env.cohort.noise(Purpose.POLICY, 2 * size)[situation.asked].double()
        counts = candidates.counts(users)[:, None]
        unseen = draw_distinct(noise[:, :size], counts, candidates.positions(users, seen))
        spare = draw_distinct(noise[:, size:], counts, torch.full_like(counts, PADDING))
        drawn = candidates.at(users, torch.cat([unseen, spare], 1))
        return first_unseen(drawn, observation, size, candidates)

    def scores(self, situation: Situation) -> Tensor:
        return torch.zeros(len(situation.asked), self.catalogue.n_items)


class LoggingPolicy(Baseline):
    """Draw unseen items from the exposure model, which imitates the policy that made the log."""

    draws = True

    def slates(self, situation: Situation) -> Tensor:
        env, batch, slates = self._env(situation), situation.batch, []
        # Everyone draws, in the order of the episodes, so that a user's draw depends neither on
        # their place in the batch nor on who else is still there.
        order = env.cohort.episodes.argsort()
        randomness = generator(0, str(env.cohort.noise(Purpose.POLICY, 4)[order[0]].tolist()))
        for group in order.split(users_at_once(self.catalogue.n_items)):
            logits = self.scores(situation.only(group))
            add_gumbel(logits, randomness)
            observation = situation.for_ranking(batch[group])
            slates.append(top_unseen(logits, observation, situation.slate_size, env.candidates))
        return torch.cat(slates)[order.argsort()[situation.asked]]

    def scores(self, situation: Situation) -> Tensor:
        simulator = self.home(situation).simulator
        if simulator.exposure is None:
            raise InputError(
                "logging_policy needs an exposure model, which a simulator from release 0.1.0 does "
                "not have. Fit the simulator again."
            )
        if situation.home is not None and (situation.users < 0).any():
            raise InputError("logging_policy cannot serve users whom the training simulator lacks.")
        user_factors, item_factors = simulator.match_factors
        return simulator.exposure.logits(user_factors[situation.users] @ item_factors.T)


class SharedRanking(Baseline):
    """Ranks alike for everyone."""

    @abstractmethod
    def ranking(self, env: TaskEnv) -> Ranking: ...

    def slates(self, situation: Situation) -> Tensor:
        scores, skips_history = self.ranking(self.home(situation))
        observation = situation.observation
        visible = observation if skips_history else without_history(observation)
        return top_unseen(scores, visible, situation.slate_size, situation.candidates)

    def scores(self, situation: Situation) -> Tensor:
        return self.ranking(self.home(situation)).scores.expand(len(situation.asked), -1)

    def constant(self, env: TaskEnv) -> Constant:
        scores, skips_history = self.ranking(env)
        return Constant(self.name, scores, {"skips_history": skips_history})


class Popular(SharedRanking):
    """Show the items that were shown most in the training days."""

    def ranking(self, env: TaskEnv) -> Ranking:
        return most_shown(env)


class BestRate(SharedRanking):
    """Show the items with the highest smoothed reward in the training days."""

    made_from = "training_rewards"

    def ranking(self, env: TaskEnv) -> Ranking:
        return best_logged(env)


class Rehearsed(Baseline, Generic[Made]):
    """Is made by playing in the env of training, on episodes of its own."""

    made_from = "response_model"
    _made: tuple[tuple[object, ...], Made] | None = None

    @abstractmethod
    def _make(self, env: TaskEnv) -> Made: ...

    def made_in(self, env: TaskEnv) -> Made:
        """Making it takes seconds, so that is repeated only for another simulator or settings.

        It is not repeated for another world, so that a comparison's worlds test one policy.
        """
        settings = vars(env.settings) | {"world": None}
        conditions = (env.simulator, env.name, *settings.values())
        if self._made is None or not all(map(_same, self._made[0], conditions)):
            self._made = conditions, self._make(env)
        return self._made[1]


class BestFixed(Rehearsed[Ranking], SharedRanking):
    """Show everyone the one ranking that earned the most when rankings were played in this env.

    To beat it, a policy must personalise, vary its order or react to the feedback.
    """

    def _make(self, env: TaskEnv) -> Ranking:
        return best_simulated(env)

    def ranking(self, env: TaskEnv) -> Ranking:
        return self.made_in(env)


class Playlist(Rehearsed[Table]):
    """Show everyone the best table of slates that a search finds, by the request's number.

    The search knows the model and the scenarios' rules. It also decides whether to skip what a user
    has just seen. To beat it, a policy must personalise or react to the feedback.
    """

    def _make(self, env: TaskEnv) -> Table:
        return best_playlist(env)

    def slates(self, situation: Situation) -> Tensor:
        return self.made_in(self.home(situation)).slates(situation)


class Adaptive(Rehearsed[Beliefs]):
    """Infer the user from the session's feedback, and plan as `planner` does on that belief.

    It knows the model and the scenarios' rules, and sees only the observation, so a learner can
    reach it. Under `env.history=none` it does not know who the user is.
    """

    plans: ClassVar[bool] = True

    def _make(self, env: TaskEnv) -> Beliefs:
        return Beliefs(env)

    def slates(self, situation: Situation) -> Tensor:
        return self.made_in(self.home(situation)).slates(situation, self.plans)


class MyopicAdaptive(Adaptive):
    """Infer the user as `adaptive` does, and ignore what a slate does to them later."""

    plans = False


class FittedBaseline(Baseline):
    """Is fitted to the rows of `Simulator.training_rows`, which include the validation rows.

    It keeps that fit in any env, because the refits of a comparison have no log.
    """

    made_from = "training_rewards"

    @classmethod
    def of(cls, name: str, simulator: Simulator) -> Self:
        policy = super().of(name, simulator)
        policy._fit(simulator)
        return policy

    @abstractmethod
    def _fit(self, simulator: Simulator) -> None: ...


class Trending(FittedBaseline, SharedRanking):
    """Show the items with the most primary responses lately, as the training rows end.

    A response's weight halves with its age, at the half-life that best predicts the validation
    rows. The log needs timestamps.
    """

    def _fit(self, simulator: Simulator) -> None:
        self._scores = trending_scores(simulator)

    def ranking(self, env: TaskEnv) -> Ranking:
        return Ranking(self._scores, env.settings.skips_history)


class Ease(FittedBaseline):
    """Rank by EASE (Steck 2019), from the user's primary responses in the training rows.

    It models the 4,096 items to which the most users responded, with a penalty of 500, and the
    others follow by popularity. Under `env.history=none` it does not know the user, and uses only
    the responses that the observation shows, so it starts from popularity. So it does for a real
    log's user whom the simulator lacks.
    """

    def _fit(self, simulator: Simulator) -> None:
        self.model = EaseModel.of(simulator)

    def slates(self, situation: Situation) -> Tensor:
        observation, candidates = situation.observation, situation.candidates
        knows_users = self._knows_users(situation)
        lists = self.model.lists(observation, knows_users, situation.depth, candidates)
        visible = situation.for_ranking(observation)
        return first_unseen(lists, visible, situation.slate_size, candidates)

    def scores(self, situation: Situation) -> Tensor:
        return self.model.scores(situation.observation, self._knows_users(situation))

    def _knows_users(self, situation: Situation) -> bool:
        return self._env(situation).settings.history == "logged"


class MyopicOracle(Baseline):
    """Show the slate of distinct items that has the highest expected reward now.

    It heeds the rule for repeats, the penalty on similar items and the positions. It ignores how a
    slate changes the user, so a policy that plans can beat it.
    """

    reads_hidden_state = True

    def slates(self, situation: Situation) -> Tensor:
        return oracle_slates(self._env(situation), situation, plans=False)

    def scores(self, situation: Situation) -> Tensor:
        return current_rewards(self._env(situation), situation)[0]


class Planner(Baseline):
    """Fill each slate slot by slot, with the values that the scenarios' planners give the items."""

    reads_hidden_state = True

    def slates(self, situation: Situation) -> Tensor:
        _check_has_planner(self._env(situation), "planner")
        return oracle_slates(self._env(situation), situation, plans=True)


class FusionBaseline(Baseline, Agent):
    """Gives the retention task's fusion weights."""

    action_kind = "fusion"


class RandomWeights(FusionBaseline):
    """Draw new uniform fusion weights at each request."""

    def actions(self, situation: Situation) -> Tensor:
        noise = self._env(situation).cohort.noise(Purpose.POLICY, len(self.catalogue.behaviours))
        return 2 * noise - 1


class ConstantWeights(FusionBaseline):
    @abstractmethod
    def weights(self) -> Tensor: ...

    def actions(self, situation: Situation) -> Tensor:
        return self.weights().expand(len(situation.batch), -1)

    def constant(self, env: TaskEnv) -> Constant:
        return Constant(self.name, self.weights(), {})


class Uniform(ConstantWeights):
    """Give every behaviour the same fusion weight."""

    def weights(self) -> Tensor:
        return torch.ones(len(self.catalogue.behaviours))


class ClickOnly(ConstantWeights):
    """Rank by the production ranker's score of the primary behaviour alone."""

    def weights(self) -> Tensor:
        behaviours = self.catalogue.behaviours
        return behaviours.weights({behaviours.primary: 1})


class GapRule(Rehearsed[Tensor], FusionBaseline):
    """Use the best fusion weights that a search finds for the user's last return gap."""

    def _make(self, env: TaskEnv) -> Tensor:
        return best_gap_rule(env)

    def actions(self, situation: Situation) -> Tensor:
        return weights_by_gap(self.made_in(self.home(situation)), situation.batch)


class PlannedWeights(FusionBaseline):
    """Use the fusion weights that the scenarios' planners give."""

    reads_hidden_state = True

    def actions(self, situation: Situation) -> Tensor:
        env = self._env(situation)
        _check_has_planner(env, "fusion_planner")
        weights = env.scenarios.planned_weights(situation.batch[:, USER].long())
        if weights is None:
            return ClickOnly(self.name, self.catalogue).actions(situation)
        return weights


def _check_has_planner(env: TaskEnv, method: str) -> None:
    if not any(scenario.defines(method) for scenario in env.scenarios.scenarios.values()):
        raise InputError(
            f"planner needs a scenario that has a planner for the {env.name} task. Name one in "
            "env.scenario."
        )


def _same(a: object, b: object) -> bool:
    """A table of candidates is the same only if it is the same object."""
    return a is b if isinstance(a, pd.DataFrame) or isinstance(b, pd.DataFrame) else a == b
