"""B simulated users, and what happens when each is shown a slate."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import embedding

from kuaisim.determinism import derive_seed, generator
from kuaisim.envs import noise
from kuaisim.envs.observation import HISTORY, ITEMS, append, first_observations
from kuaisim.settings import Settings
from kuaisim.simulator.response import KAPPA, select
from kuaisim.simulator.simulator import Simulator

# What a request's key is used for.
_FEEDBACK, _DRIFT, _POLICY = range(3)


class CohortSettings(Settings):
    """The slate, and the assumptions about a response to it."""

    slate_size: int = Field(6, ge=1, le=HISTORY)
    rho: float = Field(0.2, ge=0, le=1)
    """An item is passed over with probability rho x its mean similarity to the rest of the slate."""
    kappa: float = Field(KAPPA, ge=0, le=1)
    """The share of a user's distance from their starting state that outlasts a request."""
    repeats: Literal["ignored", "allowed"] = "ignored"
    """Whether an item in the visible history, or earlier in the slate, can get feedback."""


class Cohort:
    """Row b's e-th episode is episode e * B + b of the seed, which fixes its user and its luck."""

    def __init__(self, simulator: Simulator, settings: CohortSettings, size: int) -> None:
        self._simulator, self._settings, self._size = simulator, settings, size
        self._first_observations = first_observations(simulator.histories)
        self._behaviours = len(simulator.behaviours)
        self.begin(seed=0)

    def begin(self, seed: int, lap: int = 0) -> None:
        """Start every row on its episode number `lap`."""
        self._order = torch.randperm(
            len(self._first_observations), generator=generator(seed, "users")
        )
        self._seed_key = torch.tensor(derive_seed(seed, "noise"))
        self.episodes = lap * self._size + torch.arange(self._size)
        users = self._users(self.episodes)
        self.observation = self._first_observations[users]
        self.state = select(self._simulator.start_states, users)
        self._keys = noise.subkeys(self._seed_key, self.episodes)

    def replace(self, rows: Tensor) -> None:
        """Move these rows on to their next episodes."""
        episodes = self.episodes[rows] + self._size
        users = self._users(episodes)
        self.episodes = self.episodes.index_copy(0, rows, episodes)
        self.observation = self.observation.index_copy(0, rows, self._first_observations[users])
        self.state = {
            name: self.state[name].index_copy(0, rows, start.index_select(0, users))
            for name, start in self._simulator.start_states.items()
        }
        self._keys = self._keys.index_copy(0, rows, noise.subkeys(self._seed_key, episodes))

    def show(self, slates: Tensor) -> Tensor:
        """Draw the (B, K, F) feedback to (B, K) slates, and move the users on by one request."""
        model = self._simulator.model
        luck = self.feedback_noise()
        feedback = model.draw(self.state, slates, luck[..., 1:])
        feedback = feedback * self._noticed(slates, luck[..., 0])[..., None]
        self.state = model.advance(
            self.state, slates, feedback, self._settings.kappa, lambda n: self._uniform(_DRIFT, n)
        )
        self.observation = append(self.observation, slates, feedback)
        self._keys = noise.subkeys(self._keys, -1)
        return feedback

    def feedback_noise(self) -> Tensor:
        """(B, K, 1 + F) the coming request's numbers: one for similarity, then each behaviour's."""
        shape = (self._size, self._settings.slate_size, 1 + self._behaviours)
        return self._uniform(_FEEDBACK, shape[1] * shape[2]).view(shape)

    def policy_noise(self, count: int) -> Tensor:
        """(B, count) numbers for a random policy, unrelated to the users' own."""
        return self._uniform(_POLICY, count)

    def snapshot(self) -> dict[str, object]:
        """Nothing here is ever changed in place, so no copy is needed."""
        return {name: getattr(self, name) for name in _CHANGING}

    def restore(self, snapshot: dict[str, object]) -> None:
        for name in _CHANGING:
            setattr(self, name, snapshot[name])

    def _users(self, episodes: Tensor) -> Tensor:
        return self._order[episodes % len(self._order)]

    def _uniform(self, purpose: int, count: int) -> Tensor:
        return noise.uniform(noise.subkeys(self._keys, purpose + 1), count)

    def _noticed(self, slates: Tensor, luck: Tensor) -> Tensor:
        """(B, K) false where an item gets no feedback at all."""
        similarity = mean_similarity(slates, self._simulator.similarity)
        noticed = luck >= self._settings.rho * similarity
        if self._settings.repeats == "ignored":
            noticed &= _is_new(slates, self.observation[:, ITEMS])
        return noticed


_CHANGING = ("episodes", "observation", "state", "_order", "_seed_key", "_keys")


def mean_similarity(slates: Tensor, vectors: Tensor) -> Tensor:
    """(..., K) each item's mean cosine similarity to the others of its slate; zero if alone."""
    items = embedding(slates, vectors)
    others = items.sum(-2, keepdim=True) - items
    return others.mul_(items).sum(-1) / max(1, slates.shape[-1] - 1)


def _is_new(slates: Tensor, history: Tensor) -> Tensor:
    """(B, K) false for an item that is in the (B, H) history or earlier in its slate."""
    items = slates.int()
    # Integer minima vectorise far better on a CPU than `==` and `any` do.
    in_history = (items[:, :, None] ^ (history[:, None] & _NO_SIGN)).amin(2) == 0
    in_slate = (items[:, :, None] == items[:, None]).tril_(-1).any(2)
    return ~(in_history | in_slate)


_NO_SIGN = 2**31 - 1
