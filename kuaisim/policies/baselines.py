"""The heuristic baselines of the leaderboards. None of them learns."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from kuaisim.algorithms.common.networks import add_gumbel
from kuaisim.core.errors import InputError
from kuaisim.core.plugins.choices import Choices
from kuaisim.core.seeding import generator
from kuaisim.envs.base import TaskEnv
from kuaisim.envs.paper import without_history
from kuaisim.envs.rng import Purpose
from kuaisim.envs.scenarios.registry import SCENARIOS
from kuaisim.policies.fixed_rankings import Ranking, best_logged, best_simulated, most_shown
from kuaisim.policies.oracles import group_size, oracle_slates
from kuaisim.ranking.topk import first_unseen, top_unseen
from kuaisim.simulator.observation import ITEMS, PADDING, USER

REVISIONS: dict[str, int] = {"best_fixed": 2, "myopic_oracle": 2, "planner": 2}
"""The revisions above 1, by name. Raise one when a change to the code alters that policy."""


def random(env: TaskEnv, observation: Tensor) -> Tensor:
    """Draw distinct unseen items uniformly."""
    observation = env.for_ranking(observation)
    size, seen, candidates = env.settings.slate_size, observation[:, ITEMS].long(), env.candidates
    if candidates is None:
        n_items, noise = env.simulator.n_items, env.cohort.noise(Purpose.POLICY, size).double()
        slates = draw_distinct(noise, torch.full((len(seen), 1), n_items), seen)
        return slates.where(slates >= 0, (noise * n_items).long())
    users, noise = observation[:, USER], env.cohort.noise(Purpose.POLICY, 2 * size).double()
    counts = candidates.counts(users)[:, None]
    unseen = draw_distinct(noise[:, :size], counts, candidates.positions(users, seen))
    spare = draw_distinct(noise[:, size:], counts, torch.full_like(counts, PADDING))
    return candidates.choose(observation, candidates.at(users, torch.cat([unseen, spare], 1)), size)


def popular(env: TaskEnv, observation: Tensor) -> Tensor:
    """Show the items that were shown most in the training days."""
    return _first_of(most_shown(env), env, observation)


def best_rate(env: TaskEnv, observation: Tensor) -> Tensor:
    """Show the items with the highest smoothed reward in the training days."""
    return _first_of(best_logged(env), env, observation)


def myopic_oracle(env: TaskEnv, observation: Tensor) -> Tensor:
    """Show the slate of distinct items that has the highest expected reward now.

    It heeds the rule for repeats, the penalty on similar items and the positions. It ignores how a
    slate changes the user, so a policy that plans can beat it.
    """
    return oracle_slates(env, plans=False)


def planner(env: TaskEnv, observation: Tensor) -> Tensor:
    """Fill each slate slot by slot, with the values that the scenarios' planners give the items."""
    _check_has_planner(env)
    return oracle_slates(env, plans=True)


def best_fixed(env: TaskEnv, observation: Tensor) -> Tensor:
    """Show everyone the one ranking that earned the most when rankings were played in this env.

    To beat it, a policy must personalise, vary its order or react to the feedback.
    """
    return _first_of(best_simulated(env), env, observation)


def logging_policy(env: TaskEnv, observation: Tensor) -> Tensor:
    """Draw unseen items from the exposure model, which imitates the platform that made the log."""
    rng = generator(0, str(env.cohort.noise(Purpose.POLICY, 4)[0].tolist()))

    def draw(group: Tensor) -> Tensor:
        add_gumbel(logits := exposure_logits(env, group[:, USER]), rng)
        return top_unseen(logits, group, env.settings.slate_size, env.candidates)

    return torch.cat([draw(group) for group in env.for_ranking(observation).split(group_size(env))])


def exposure_logits(env: TaskEnv, users: Tensor) -> Tensor:
    if (exposure := env.simulator.exposure) is None:
        raise InputError(
            "logging_policy needs an exposure model, which a simulator from release 0.1.0 does "
            "not have. Fit the simulator again."
        )
    user_factors, item_factors = env.simulator.match_factors
    return exposure.logits(user_factors[users] @ item_factors.T)


def random_weights(env: TaskEnv, observation: Tensor) -> Tensor:
    """Draw new uniform fusion weights at each request."""
    return 2 * env.cohort.noise(Purpose.POLICY, len(env.simulator.behaviours)) - 1


def uniform(env: TaskEnv, observation: Tensor) -> Tensor:
    """Give every behaviour the same fusion weight."""
    return torch.ones(env.users, len(env.simulator.behaviours))


def click_only(env: TaskEnv, observation: Tensor) -> Tensor:
    """Rank by the platform ranker's score of the primary behaviour alone."""
    behaviours = env.simulator.catalogue.behaviours
    return behaviours.weights({behaviours.primary: 1}).expand(env.users, -1)


def planned_weights(env: TaskEnv, observation: Tensor) -> Tensor:
    """Use the fusion weights that the scenarios' planners give."""
    _check_has_planner(env)
    weights = env.scenarios.planned_weights(observation[:, USER].long())
    return click_only(env, observation) if weights is None else weights


@dataclass(frozen=True)
class Heuristics:
    """A task's heuristic baselines. Each returns the task's default kind of action."""

    policies: dict[str, Callable[[TaskEnv, Tensor], Tensor]]
    baselines: tuple[str, ...]
    """The policies against which a leaderboard shows paired differences, if it has them."""
    planning_method: str
    """The method of a scenario that `planner` calls."""
    optional: tuple[str, ...] = ()
    """The policies that a leaderboard has only if its experiment lists them."""

    def has_planner(self, scenarios: Choices | None) -> bool:
        classes = map(SCENARIOS.class_of, (scenarios or {}).values())
        return any(it.defines(self.planning_method) for it in classes)

    def always_shown(self, scenarios: Choices | None) -> list[str]:
        """List the policies that every leaderboard with these scenarios has."""
        absent = {*self.optional} | (set() if self.has_planner(scenarios) else {"planner"})
        return [name for name in self.policies if name not in absent]

    def baselines_among(self, names: Collection[str]) -> list[str]:
        """Where planning can pay, the difference from the myopic oracle is shown too."""
        wanted = [*self.baselines, *["myopic_oracle"] * ("planner" in names)]
        return [name for name in wanted if name in names]


_FOR_SLATES = Heuristics(
    {
        policy.__name__: policy
        for policy in (
            random,
            popular,
            best_rate,
            best_fixed,
            logging_policy,
            myopic_oracle,
            planner,
        )
    },
    baselines=("best_rate", "best_fixed"),
    planning_method="planner",
    optional=("best_fixed", "logging_policy"),
)
_FOR_WEIGHTS = Heuristics(
    {
        "random": random_weights,
        "uniform": uniform,
        "click_only": click_only,
        "planner": planned_weights,
    },
    baselines=("uniform", "click_only"),
    planning_method="fusion_planner",
)
HEURISTICS = {"listwise": _FOR_SLATES, "session": _FOR_SLATES, "retention": _FOR_WEIGHTS}
HEURISTIC_NAMES = frozenset({*_FOR_SLATES.policies, *_FOR_WEIGHTS.policies})


def gap_ends(names: Collection[str]) -> tuple[str, str] | None:
    """Return the policies at 0% and 100% of "gap closed", on a leaderboard that has these."""
    ceiling = next((it for it in ("planner", "myopic_oracle") if it in names), None)
    return ("random", ceiling) if ceiling and "random" in names else None


def draw_distinct(noise: Tensor, counts: Tensor, excluded: Tensor) -> Tensor:
    """Turn (B, K) noise into distinct numbers below (B, 1) `counts`, or -1 when none is left."""
    padding, excluded = 2**40, excluded.sort().values
    repeated = excluded.diff(prepend=torch.full_like(excluded[:, :1], PADDING)) == 0
    excluded = excluded.masked_fill(repeated, padding)
    drawn = []
    for uniform in noise.split(1, 1):
        excluded = excluded.sort().values
        rank = (uniform * (counts - (excluded < padding).sum(1, keepdim=True))).long()
        # The free number of that rank is one further for each excluded number before it.
        number = rank + (excluded - torch.arange(excluded.shape[1]) <= rank).sum(1, keepdim=True)
        excluded = torch.cat([excluded, number.where(number < counts, padding)], 1)
        drawn.append(number.where(number < counts, PADDING))
    return torch.cat(drawn, 1)


def _check_has_planner(env: TaskEnv) -> None:
    if not HEURISTICS[env.name].has_planner(env.settings.scenario):
        raise InputError(
            f"planner needs a scenario that has a planner for the {env.name} task. Name one in "
            "env.scenario."
        )


def _first_of(ranking: Ranking, env: TaskEnv, observation: Tensor) -> Tensor:
    visible = observation if ranking.skips_history else without_history(observation)
    return first_unseen(ranking.scores, visible, env.settings.slate_size, env.candidates)
