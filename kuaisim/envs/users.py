"""B simulated users, and what happens when each is shown a slate."""

from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, model_validator
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag

from kuaisim.core.devices import Subset
from kuaisim.core.errors import InputError
from kuaisim.core.native.calls import can_use
from kuaisim.core.seeding import derive_seed, generator
from kuaisim.core.settings import Neutral, Seed, Settings
from kuaisim.envs import paper, rng
from kuaisim.envs.native_users import NativeUsers
from kuaisim.envs.rng import Purpose
from kuaisim.ranking.item_lists import repeated
from kuaisim.ranking.seen import pushed_out, with_earlier
from kuaisim.simulator.observation import (
    FEEDBACK,
    HISTORY,
    ITEMS,
    PADDING,
    USER,
    append,
    first_observations,
)
from kuaisim.simulator.response import KAPPA, Preset, State, select, shifted_noise
from kuaisim.simulator.simulator import Simulator
from kuaisim.simulator.slate_effects import MIN_ROWS


def position_shifts(
    simulator: Simulator, size: int, context: Mapping[str, object] | None
) -> Tensor:
    """Return what each slot adds to the logits, as (K, F). Later slots take the last position's."""
    fitted = simulator.position_model
    if fitted is None:
        raise InputError(
            "positions: this simulator's log has no positions. Name `columns.position` in its "
            "description, or for slates say `ordered_lists: true`, and fit again."
        )
    if "position" in (context or {}):
        raise InputError(
            "context: with positions=fitted, each slot has its own position. Remove it."
        )
    shifts = torch.tensor([fitted.shifts[name] for name in simulator.behaviours]).T
    return shifts[torch.arange(size).clamp_max(len(shifts) - 1)].to(simulator.similarity.device)


class FittedRepeats:
    """Shifts the logits of an item in the visible history, by how its last showing went."""

    def __init__(self, simulator: Simulator) -> None:
        fitted = simulator.repeat_model
        if fitted is None:
            raise InputError(
                f"repeats: this simulator has no fitted response to a repeated item, which needs "
                f"{MIN_ROWS} logged repeats. Choose ignored or allowed."
            )
        # These are for a new item, and for a repeat after no response and after one.
        shifts = [{}, fitted.after_no_response.shifts, fitted.after_response.shifts]
        device = simulator.similarity.device
        table = [[(kind or {}).get(name, 0.0) for name in simulator.behaviours] for kind in shifts]
        self._shifts = torch.tensor(table, device=device)
        self._is_fitted = torch.tensor([kind is not None for kind in shifts], device=device)
        self._primary = simulator.catalogue.behaviours.primary_index

    def __call__(self, observation: Tensor, slates: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (B, K, F) shifts, and whether each item can get feedback."""
        places = torch.arange(1, HISTORY + 1, device=slates.device)
        last = ((observation[:, None, ITEMS] == slates[..., None]) * places).amax(2)
        responded = observation[:, FEEDBACK].gather(1, (last - 1).clamp_min(0)) >> self._primary & 1
        kinds = (1 + responded.long()) * (last > 0)
        return self._shifts[kinds], self._is_fitted[kinds] & ~repeated(slates)


class CohortSettings(Settings):
    """The slate's size, and the assumptions about how users respond to a slate."""

    slate_size: int = Field(6, ge=1, le=HISTORY)
    """K, the number of items in a slate."""
    rho: float = Field(0.2, ge=0, le=1)
    """The penalty on similar items. A user skips an item with probability rho times its mean
    similarity to the slate's other items."""
    kappa: float = Field(KAPPA, ge=0, le=1)
    """The share of a user's distance from their starting state that remains after a request.
    It has no effect on users who do not change, such as those of the default model."""
    repeats: Literal["ignored", "allowed", "fitted"] = "ignored"
    """What an item gets if it is among the user's last 50: no feedback (`ignored`), the feedback of
    a new item (`allowed`), or that of a repeat in the log (`fitted`). With `ignored`, an item also
    gets none if the session has shown it at all."""
    history: Annotated[Literal["logged", "none"], Neutral("logged")] = "logged"
    """What a policy sees of a user as an episode starts: their last 50 `logged` items, or `none`,
    which is a cold start. The simulated user's taste is the same either way."""
    positions: Annotated[Literal["ignored", "fitted"], Neutral("ignored")] = "ignored"
    """Whether all of a slate's slots are alike (`ignored`), or each has the effect that its
    position had in the log (`fitted`)."""
    preset: Preset = "calibrated"
    """The preset of the simulator's fit. An env uses that by default, and refuses any other."""
    held_out_users: Annotated[float, Neutral(0)] = Field(0, ge=0, le=0.9)
    """The share of the simulator's users that are used only for evaluation."""
    selection_correction: Annotated[float, Neutral(1)] = Field(1, ge=0, le=2)
    """The share of the simulator's selection correction that is applied."""
    context: Annotated[dict[str, Any] | None, Neutral(None)] = None
    """The value of each context column. One that is left out has its commonest value."""
    world: Annotated[Seed | None, Neutral(None)] = None
    """The number of a world: a repeatable draw of what all users share and the log leaves
    uncertain, such as the items' effects. By default, each of those has its average value."""

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_preset(cls, values: Any) -> Any:
        is_paper = isinstance(values, dict) and values.get("preset") == "paper"
        return paper.DEFAULTS | values if is_paper else values


class Cohort:
    """B users. Row b's e-th episode is the seed's episode e * B + b, which fixes user and noise."""

    def __init__(
        self,
        simulator: Simulator,
        settings: CohortSettings,
        size: int,
        eligible: Tensor,
        in_order: bool,
        most_requests: int,
    ) -> None:
        """Episodes draw from the `eligible` users. With `in_order`, each row keeps its own.

        No session has more than `most_requests`.
        """
        self._simulator, self._settings, self._size = simulator, settings, size
        self.eligible, self._in_order = eligible, in_order
        self.first_observations = first_observations(simulator.histories)
        if settings.history == "none":
            self.first_observations[:, ITEMS] = PADDING
            self.first_observations[:, FEEDBACK] = 0
        self._behaviours = len(simulator.behaviours)
        self.responses = simulator.responses(
            settings.selection_correction, settings.context, settings.world
        )
        codes = simulator.catalogue.contexts.codes_of(settings.context or {})
        self.context = codes.long().to(simulator.similarity.device)
        self._repeats = FittedRepeats(simulator) if settings.repeats == "fitted" else None
        self._positions: Tensor | None = None
        if settings.positions == "fitted":
            self._positions = position_shifts(simulator, settings.slate_size, settings.context)
        self.draws_amounts = False
        self.amounts = torch.zeros(size, settings.slate_size, 0)
        """The last request's (B, K, A) amounts, if `draws_amounts` is set."""
        before_last = (most_requests - 1) * settings.slate_size
        remembered = max(0, before_last - HISTORY) if settings.repeats == "ignored" else 0
        self.earlier = torch.full((size, remembered), PADDING, dtype=torch.int32)
        """(B, E) the items that last left each row's history, of whichever session or episode."""
        self.native = NativeUsers.of(
            simulator, self.responses, settings.rho, settings.slate_size, remembered
        )
        """The kernels for these users, if their model has any."""
        self.begin(seed=0)

    @property
    def is_native_alone(self) -> bool:
        """Whether a kernel can show these users a slate with no help from PyTorch."""
        return self.native is not None and self._repeats is None and self._positions is None

    def begin(self, seed: int, episode: int = 0) -> None:
        """Start every row on its episode with this number."""
        shuffled, device = _shuffled(len(self.eligible), seed), self.first_observations.device
        self._order = self.eligible[shuffled].to(device)
        # A tensor, so that another seed needs no other compiled graph.
        self._seed_key = torch.tensor(derive_seed(seed, "noise"))
        # To keep their order, each row takes the episode that the shuffle gave its user.
        first = shuffled.argsort().to(device) if self._in_order else torch.arange(self._size)
        self.episodes = episode * self._size + first
        users = self._users(self.episodes)
        self.observation = self.first_observations[users]
        self._keys = rng.episode_keys(self._seed_key, self.episodes)
        self.state = self._first_states(users, self._keys)

    def replace(self, rows: Subset, ahead: int = 1) -> None:
        """Move these rows on to their next episodes. With `ahead=0`, begin their own again."""
        episodes = rows.of(self.episodes) + ahead * self._size
        self._start(rows, episodes, self._users(episodes), self._seed_key)

    def jump(self, rows: Subset, seeds: Tensor, episodes: Tensor) -> None:
        """Move each of these rows to the episode with its number among those of its own seed."""
        places, seed_keys = episodes % len(self.eligible), torch.empty_like(seeds)
        for seed in seeds.unique().tolist():
            has_seed = seeds == seed
            places[has_seed] = _shuffled(len(self.eligible), seed)[places[has_seed]]
            seed_keys[has_seed] = derive_seed(seed, "noise")
        self._start(rows, episodes, self.eligible[places], seed_keys)

    def branch(self, sources: Tensor) -> None:
        """Copy these rows' episodes as they stand. Each row's later episodes are still its own."""
        self.observation, self.earlier = self.observation[sources], self.earlier[sources]
        self._keys, self.state = self._keys[sources], select(self.state, sources)

    def _start(self, rows: Subset, episodes: Tensor, users: Tensor, seed_keys: Tensor) -> None:
        self.episodes = rows.put(self.episodes, episodes)
        first = self.first_observations.index_select(0, users)
        self.observation = rows.put(self.observation, first)
        keys = rng.episode_keys(seed_keys, episodes)
        self._keys = rows.put(self._keys, keys)
        self.state = rows.put_state(self.state, self._first_states(users, keys))

    def _first_states(self, users: Tensor, keys: Tensor) -> State:
        """Draw each episode's user with the episode's own numbers, so every policy meets them."""
        if self.native and can_use(users):
            return {"traits": self.native.draw(users, keys)}
        logged = self._simulator.start_states
        states = {name: values.index_select(0, users) for name, values in logged.items()}
        return self._simulator.model.draw_users(states, partial(rng.uniform, keys, Purpose.USER))

    def with_session(self, observation: Tensor) -> Tensor:
        """Add each session's earlier items to the present observations."""
        return with_earlier(observation, self.earlier, self._settings.slate_size)

    def show(self, slates: Tensor, is_new: Tensor | None, shifts: Tensor | None = None) -> Tensor:
        """Draw the (B, K, F) feedback to (B, K) slates, and move the users on by one request.

        With `is_new`, only those items get feedback. (B, K, F) `shifts` are added to the logits.
        """
        responds, parts = self.slate_effects(self.observation, slates, is_new)
        parts = parts if shifts is None else [shifts, *parts]
        if self.native and can_use(slates):
            now = self.observation, self.state["traits"], self._keys, self.earlier
            feedback, noticed, after, self.earlier = self.native.show(*now, slates, responds, parts)
        else:
            feedback, as_logged, noticed = self._respond(slates, responds, parts)
            model, drift = self._simulator.model, partial(self.noise, Purpose.DRIFT)
            self.state = model.advance(self.state, slates, as_logged, self._settings.kappa, drift)
            self.earlier = pushed_out(self.earlier, self.observation, slates.shape[1])
            after = append(self.observation, slates, feedback)
        self._draw_amounts(slates, feedback, noticed)
        self.observation = after
        self._keys = rng.next_request(self._keys)
        return feedback

    def slate_effects(
        self, observation: Tensor, slates: Tensor, is_new: Tensor | None
    ) -> tuple[Tensor | None, list[Tensor]]:
        """Return which items can get feedback, and what positions and repeats add to the logits."""
        of_repeats, responds = (
            self._repeats(observation, slates) if self._repeats else (None, is_new)
        )
        positions = None if self._positions is None else self._positions[: slates.shape[1]]
        return responds, [part for part in (positions, of_repeats) if part is not None]

    def similarity_penalty(self, slates: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return each item's (B, K) chance of being skipped, which counts as 0 if it is negative.

        The paper preset skips none, and takes the second result from each behaviour's probability.
        """
        penalty = self._settings.rho * slate_similarity(slates, self._simulator)
        if self._simulator.preset == "paper":
            return torch.zeros_like(penalty), penalty[..., None]
        return penalty, None

    def feedback_noise(self) -> Tensor:
        """Return the next request's (B, K, 1 + F) noise: for skipping, then for each behaviour."""
        shape = (self._size, self._settings.slate_size, 1 + self._behaviours)
        return self.noise(Purpose.FEEDBACK, shape[1] * shape[2]).view(shape)

    def noise(self, use: Purpose, count: int, stream: int = 0) -> Tensor:
        """Return (B, count) uniform numbers for the next request.

        They are independent of those of any other use, or any other hashed `stream`.
        """
        return rng.uniform(self._keys + stream if stream else self._keys, use, count)

    def snapshot(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in _STATE_ATTRIBUTES}

    def restore(self, snapshot: dict[str, object]) -> None:
        for name in _STATE_ATTRIBUTES:
            setattr(self, name, snapshot[name])

    def _users(self, episodes: Tensor) -> Tensor:
        return self._order.index_select(0, episodes % len(self._order))

    def _respond(
        self, slates: Tensor, responds: Tensor | None, shifts: list[Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return what `Responses.draw` does, and which items could get feedback."""
        noise = self.feedback_noise()
        for shift in shifts:
            noise[..., 1:] = shifted_noise(noise[..., 1:], shift)
        skips, lowered = self.similarity_penalty(slates)
        noticed = noise[..., 0] >= skips
        if lowered is not None:
            noise = noise + lowered
        if responds is not None:
            noticed &= responds
        users = self.observation[:, USER]
        return *self.responses.draw(self.state, users, slates, noise[..., 1:], noticed), noticed

    def _draw_amounts(self, slates: Tensor, feedback: Tensor, noticed: Tensor) -> None:
        model = self._simulator.amount_model
        if self.draws_amounts and model is not None:
            shape = (*slates.shape, len(self._simulator.amounts))
            uniform = self.noise(Purpose.AMOUNTS, shape[1] * shape[2]).view(shape)
            users = self.observation[:, USER].long()
            drawn = model.draw(users, slates, feedback, uniform, self.context[None])
            self.amounts = drawn * noticed[..., None]


_STATE_ATTRIBUTES = ("episodes", "observation", "earlier", "state", "_order", "_seed_key", "_keys")


@lru_cache(maxsize=2)
def _shuffled(count: int, seed: int) -> Tensor:
    """Return the order of a seed's users. It is drawn on the CPU, so that devices agree."""
    return torch.randperm(count, generator=generator(seed, "users"), device="cpu")


def _side_of_split(n_users: int, held_out_share: float, evaluating: bool) -> Tensor:
    """The split ignores the seed, and held-out sets are nested."""
    if not held_out_share:
        return torch.arange(n_users, device="cpu")
    count = round(held_out_share * n_users)
    if not 2 <= count < n_users:
        raise InputError(
            f"held_out_users={held_out_share} holds out {count} of the simulator's {n_users:,} "
            "users. Give a share that holds out at least 2, and leaves some for training."
        )
    order = torch.randperm(n_users, generator=generator(0, "held-out users"), device="cpu")
    return order[:count] if evaluating else order[count:]


def eligible_users(
    n_users: int, held_out_share: float, evaluating: bool, candidate_counts: Tensor | None = None
) -> Tensor:
    """Return the users to draw from. Given (U,) `candidate_counts`, they must have a candidate."""
    eligible = _side_of_split(n_users, held_out_share, evaluating)
    if candidate_counts is None:
        return eligible
    listed = candidate_counts.cpu() > 0
    if not listed[eligible].any():
        raise InputError(
            f"held_out_users leaves none of the {int(listed.sum()):,} users who have candidates "
            f"for {'evaluation' if evaluating else 'training'}. List more users, or change it."
        )
    return eligible[listed[eligible]]


def slate_similarity(slates: Tensor, simulator: Simulator) -> Tensor:
    """Return each item's (B, K) similarity to its slate, as the simulator's preset defines it."""
    cosines = mean_similarity(slates, simulator.similarity)
    return paper.similarity(cosines) if simulator.preset == "paper" else cosines


def mean_similarity(slates: Tensor, vectors: Tensor) -> Tensor:
    """Return each item's (B, K) mean cosine with the rest of its slate, or zero if it is alone."""
    items = embedding(slates, vectors)
    others = embedding_bag(slates, vectors, mode="sum")[:, None] - items
    return others.mul_(items).sum(2).div_(max(1, slates.shape[1] - 1))
