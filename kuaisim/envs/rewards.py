"""Expected rewards: the means of what an env draws, for the oracles and for `Simulator.reward`."""

import math
from collections.abc import Mapping
from functools import cached_property
from itertools import chain
from numbers import Real
from threading import Lock
from typing import Any
from warnings import warn

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from pandas.api.extensions import ExtensionArray
from torch import Tensor
from torch.nn.functional import pad

from kuaisim.core.devices import on
from kuaisim.core.errors import InputError, ResultWarning, unknown
from kuaisim.core.seeding import derive_seed
from kuaisim.envs.base import TaskEnv
from kuaisim.envs.listwise import ListwiseEnv
from kuaisim.envs.scenarios.active import States
from kuaisim.ranking.repeats import RepeatRule
from kuaisim.simulator.correction import Responses
from kuaisim.simulator.observation import FEEDBACK, HISTORY, ITEMS, PADDING, USER, WIDTH
from kuaisim.simulator.response import State, select
from kuaisim.simulator.simulator import Simulator

WORLDS = 16
"""Pessimism takes its standard deviation over this many worlds."""
SETTINGS = ("rho", "repeats", "history", "positions", "selection_correction", "context", "world")
"""The env's settings that `Simulator.reward` takes. A first request depends on them."""
_ITEMS_AT_ONCE = 2048
"""The marginals of this many items stay in a CPU's cache."""
_MOST_KEPT = 4
_KEEPING = Lock()
"""verl calls a reward function from several threads."""


def expected_rewards(
    env: TaskEnv,
    users: Tensor,
    state: State,
    scenario_states: States,
    slates: Tensor | None = None,
    added_shifts: Tensor | None = None,
    lowered: Tensor | None = None,
    responses: Responses | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the (B, K) expected rewards, and the probabilities of the primary behaviour.

    With no `slates`, they are those of all N items. (B, K, F) `added_shifts` raise the logits, and
    `lowered` is taken from the probabilities. `responses` stand in for those of the env's world.
    """
    catalogue, amounts = env.simulator.catalogue, env.simulator.amount_model
    primary = catalogue.behaviours.primary_index
    needed = max([*env.reward_weights.nonzero()[:, 0].tolist(), primary]) + 1
    if amounts is not None:
        needed = max(needed, amounts.behaviours_needed(env.amount_weights))
    items = torch.arange(catalogue.n_items).expand(len(users), -1) if slates is None else slates
    shifts = env.scenarios.logit_shifts(scenario_states, users, items, needed)
    if added_shifts is not None:
        shifts = added_shifts[..., :needed] + (0 if shifts is None else shifts)
    responses = responses or env.cohort.responses
    probabilities = responses.probabilities(state, users, slates, needed, shifts)
    if lowered is not None:
        probabilities = (probabilities - lowered).clamp(0, 1)
    rewards = (probabilities * env.reward_weights[:needed]).sum(-1)
    if amounts is not None and env.amount_weights.any():
        weights, context = env.amount_weights, env.cohort.context
        rewards += amounts.expected(weights, users, slates, probabilities, context)
    return rewards, probabilities[..., primary]


class SlateRewards:
    """The expected L-rewards of slates at an episode's first request, in indices.

    Example:
        ```python
        rewards = SlateRewards(simulator, reward_weights={"is_click": 1})
        rewards(rewards.first_observations[users], slates, pessimism=1)
        ```
    """

    def __init__(self, simulator: Simulator, **settings: Any) -> None:
        """`settings` are those of the listwise task, without a scenario or candidates.

        Slates may have any size up to `slate_size`, which is by default the largest possible.
        """
        largest = {"slate_size": min(HISTORY, simulator.n_items)}
        parsed = ListwiseEnv.settings_on(simulator, largest | settings | {"requests": 1})
        assert parsed.scenario is None
        assert parsed.candidates is None
        with on(simulator.similarity.device):
            # It is never stepped. It holds the rules, so that they are not stated twice.
            self.env = ListwiseEnv(
                simulator, parsed, users=1, seed=0, action="slate", autoreset=False
            )
        self.first_observations = self.env.cohort.first_observations
        """(U, WIDTH) each user's observation as an episode begins."""
        self._repeat_rule = RepeatRule(simulator.catalogue, replaces=False)

    def __call__(self, observation: Tensor, slates: Tensor, pessimism: float = 0) -> Tensor:
        """Return the (B,) rewards of (B, K) slates, less `pessimism` standard deviations.

        The observation says who the user is, and which items would be repeats.
        """
        size = _ITEMS_AT_ONCE // slates.shape[1] if slates.is_cpu else 2**14
        groups = zip(observation[:, :WIDTH].split(size), slates.split(size), strict=True)
        with on(self.env.device), torch.no_grad():
            return torch.cat([self._of_group(*group, pessimism) for group in groups])

    def check_slate_size(self, size: int) -> None:
        largest = self.env.settings.slate_size
        if not 1 <= size <= largest:
            raise InputError(f"a slate cannot have {size} items. Give from 1 to {largest}.")

    def _of_group(self, observation: Tensor, slates: Tensor, pessimism: float) -> Tensor:
        env, users = self.env, observation[:, USER].long()
        is_new = None
        if env.settings.repeats == "ignored":
            is_new = self._repeat_rule(slates, observation, None)[1]
        responds, parts = env.cohort.slate_effects(observation, slates, is_new)
        shifts = sum(parts[1:], parts[0]).expand(*slates.shape, -1) if parts else None
        skips, lowered = env.cohort.similarity_penalty(slates)
        noticed = (1 - skips.clamp(0, 1)) * (1 if responds is None else responds)
        state = select(env.simulator.start_states, users)

        def under(responses: Responses) -> Tensor:
            of_items, _ = expected_rewards(
                env, users, state, {}, slates, shifts, lowered, responses
            )
            return (of_items * noticed).mean(1)

        rewards = under(env.cohort.responses)
        if pessimism:
            rewards -= pessimism * torch.stack([under(world) for world in self._worlds]).std(0)
        return rewards

    @cached_property
    def _worlds(self) -> list[Responses]:
        simulator, settings = self.env.simulator, self.env.settings
        if not simulator.model.has_worlds:
            raise InputError(
                f"pessimism: this simulator's model, {simulator.model_name}, does not know how "
                "uncertain it is. Leave it at 0, or fit a log of impressions with the default "
                "model."
            )
        # These are not the worlds 0, 1, 2 and so on, in which a policy may later be tested.
        numbers = [derive_seed(0, "pessimism", number) for number in range(WORLDS)]
        share, context = settings.selection_correction, settings.context
        return [simulator.responses(share, context, number) for number in numbers]


def rewards_in_ids(
    simulator: Simulator,
    user_ids: Any,
    slates: Any,
    histories: Any,
    weights: Mapping[str, float] | None,
    pessimism: float,
    settings: Mapping[str, Any],
) -> NDArray[np.float64]:
    """Do what `Simulator.reward` says."""
    if not isinstance(pessimism, Real) or not math.isfinite(pessimism):
        raise InputError(f"pessimism is {pessimism!r}. Give a number of standard deviations.")
    ids, lengths = _flattened(slates, "slates")
    if not len(lengths) and not len(user_ids):
        return np.zeros(0)
    if len(np.unique(lengths)) > 1:
        raise InputError(
            f"slates: these have from {lengths.min()} to {lengths.max()} items. Give slates of one "
            "size in each call."
        )
    rewards = kept_rewards(simulator, weights, settings)
    users = users_of(simulator, user_ids, len(lengths))
    rewards.check_slate_size(lengths[0])
    items = _known(simulator.catalogue.item_indices(ids), ids, "slates", "item_ids")
    items = items.view(len(lengths), -1)
    observation = observations_of(rewards, users, histories, items)
    return rewards(observation, items.to(observation.device), pessimism).cpu().double().numpy()


def kept_rewards(
    simulator: Simulator, weights: Mapping[str, float] | None, settings: Mapping[str, Any]
) -> SlateRewards:
    """Return the rewards under these settings. Building them reads the whole log, so a few stay."""
    for name in settings:
        if name not in SETTINGS:
            raise unknown("setting", name, SETTINGS)
    if not isinstance(settings.get("history", ""), str):
        raise InputError(
            "history: this setting is logged or none. Give lists of item ids to `Simulator.reward` "
            "as `histories`, or to each call of a reward function as `history`."
        )
    given = {"reward_weights": weights, **settings}
    key = repr(ListwiseEnv.settings_on(simulator, given))
    with _KEEPING:
        kept = simulator.kept_rewards
        rewards: SlateRewards = kept.pop(key, None) or _with_notes(SlateRewards(simulator, **given))
        kept[key] = rewards
        if len(kept) > _MOST_KEPT:
            del kept[next(iter(kept))]
    return rewards


def _with_notes(rewards: SlateRewards) -> SlateRewards:
    for note in rewards.env.notes():
        warn(note, ResultWarning, stacklevel=5)
    return rewards


def users_of(simulator: Simulator, user_ids: Any, count: int) -> Tensor:
    """Return the indices of the users of `count` slates."""
    user_ids = user_ids.cpu().numpy() if isinstance(user_ids, Tensor) else user_ids
    if not _is_sequence(user_ids) or len(user_ids) != count or np.ndim(user_ids[:1]) != 1:
        raise InputError(f"user_ids: give a list of one id for each of the {count:,} slates.")
    return _known(simulator.catalogue.user_indices(user_ids), user_ids, "user_ids", "user_ids")


def observations_of(rewards: SlateRewards, users: Tensor, histories: Any, slates: Tensor) -> Tensor:
    """Return the observations for (B, K) slates, with any `histories` in place of the logged."""
    catalogue, count = rewards.env.simulator.catalogue, len(users)
    observation = rewards.first_observations[users]
    if histories is None:
        return observation
    ids, lengths = _flattened(histories, "histories")
    if len(lengths) != count:
        raise InputError(f"histories: give a list of ids for each of the {count:,} slates.")
    items = catalogue.item_indices(ids)
    if len(items) and items.max() == PADDING:
        # Some are expected, since a fit leaves out the items that have few rows.
        warn("The simulator knows none of the histories' item ids.", ResultWarning, stacklevel=4)
    # A history may be longer than an observation's. It only decides which of the slate's items are
    # repeats, so the observation holds just those.
    starts = torch.arange(count) * (catalogue.n_items + 1)
    pairs = starts.repeat_interleave(torch.tensor(lengths)) + items
    seen = slates.where(torch.isin(starts[:, None] + slates, pairs), PADDING)
    observation[:, ITEMS] = pad(seen, (HISTORY - seen.shape[1], 0), value=PADDING)
    observation[:, FEEDBACK] = 0
    return observation


def _is_sequence(values: object) -> bool:
    return isinstance(
        values, list | tuple | range | np.ndarray | pd.Series | pd.Index | ExtensionArray
    )


def _flattened(lists: Any, name: str) -> tuple[Any, NDArray[np.int64]]:
    """Return the ids of B lists end to end, and the (B,) lengths."""
    lists = lists.cpu().numpy() if isinstance(lists, Tensor) else lists
    if isinstance(lists, np.ndarray) and lists.ndim == 2:
        return lists.ravel(), np.full(len(lists), lists.shape[1])
    if _is_sequence(lists):
        lists = [row.tolist() if isinstance(row, Tensor | np.ndarray) else row for row in lists]
        if all(map(_is_sequence, lists)):
            ids = list(chain.from_iterable(lists))
            if ids and (_is_sequence(ids[0]) or np.ndim(ids[0]) > 0):
                raise InputError(
                    f"{name}: the shape has more than two dimensions. Give one list of item ids a "
                    "row. For G lists a user, reshape (B, G, K) to (B * G, K), and repeat each "
                    "user id G times."
                )
            return ids, np.array([*map(len, lists)], dtype=np.int64)
    raise InputError(f"{name}: give a list of item ids for each user, such as [[7, 3], [9, 4]].")


def _known(indices: Tensor, ids: Any, name: str, source: str) -> Tensor:
    if (indices < 0).any():
        raise InputError(
            f"{name}: the simulator does not know the id {list(ids)[int(indices.argmin())]}. Give "
            f"the log's ids, which are in its `{source}`, and not indices."
        )
    return indices
