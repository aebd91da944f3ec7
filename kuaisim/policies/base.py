"""The protocol through which every command asks a policy for slates."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import FunctionType
from typing import Any, ClassVar, Literal, NamedTuple, Self

import pandas as pd
import torch
from torch import Tensor

from kuaisim.core.errors import InputError
from kuaisim.core.plugins.interactive import name_of
from kuaisim.envs.base import TaskEnv
from kuaisim.ranking.candidates import Candidates
from kuaisim.ranking.seen import most_seen, narrowed
from kuaisim.simulator.catalogue import LogIndex
from kuaisim.simulator.observation import USER
from kuaisim.simulator.simulator import Simulator


@dataclass(frozen=True)
class Situation:
    """What a policy is asked about: some users of a batch, and the limits on their slates."""

    batch: Tensor
    """(B, WIDTH) the observations of the whole batch, those of users who have left included. Any
    further columns hold the sessions' earlier items, as `ranking.seen` explains."""
    asked: Tensor
    """(R,) the places in the batch of the users who need an answer."""
    slate_size: int
    candidates: Candidates | None = None
    env: TaskEnv | None = None
    """The env that the users are in. A log's users have none, or one that only holds settings."""
    log_start: pd.Timestamp | None = None
    """For a real log's users, the time of the first row that is to be valued, if it has times."""
    home: TaskEnv | None = None
    """The env that training has, if the policy is scored in another. It is never stepped."""

    @classmethod
    def in_env(cls, env: TaskEnv, batch: Tensor, home: TaskEnv | None = None) -> Self:
        """Ask about the users who are still in the env."""
        asked, size = env.active.nonzero()[:, 0], env.settings.slate_size
        return cls(env.with_session(batch), asked, size, env.candidates, env, home=home)

    def only(self, asked: Tensor) -> Self:
        return replace(self, asked=asked)

    @cached_property
    def visible(self) -> Tensor:
        """(B, WIDTH) the whole batch for a user's code, in which `top_unseen` finds the rest."""
        return narrowed(self.batch)

    @property
    def observation(self) -> Tensor:
        """(R, WIDTH) the observations of the users who are asked about."""
        return self.batch[self.asked]

    @property
    def users(self) -> Tensor:
        return self.batch[self.asked, USER].long()

    @property
    def depth(self) -> int:
        """A list of this many items fills a slate, however many of them the user has seen."""
        return most_seen(self.batch) + self.slate_size

    def for_ranking(self, observation: Tensor) -> Tensor:
        """Keep only the history that a ranking should skip."""
        return observation if self.env is None else self.env.for_ranking(observation)


class Constant(NamedTuple):
    """A policy that is the same for every user, in the form in which it can be saved."""

    algorithm: str
    """Its name in `algorithms.exported.EXPORTED`."""
    values: Tensor
    """(N,) scores or (F,) fusion weights."""
    settings: dict[str, Any]


class Policy(ABC):
    """Chooses slates. A subclass defines `slates`, and overrides whatever else it can offer."""

    action_kind: str = "slate"
    """What it gives before that is made into a slate: `slate`, `hyper` or `fusion`."""
    slate_size: int | None = None
    """The size of the slates that it was trained for, if it was."""
    origin: Mapping[str, Any] = {}
    """The `task`, `env` and `evaluation` settings of the run that made it, if a run did."""
    needs_user_ids = False
    """Whether it has nothing to show to a user without an id."""
    is_repeatable = True
    """Whether equal observations are known to get equal slates, so that one may stand for all."""
    code: Any = None
    """The user's function or model that it calls, if any."""
    reads_hidden_state: ClassVar[bool] = False
    """Whether it reads the simulated users' true state, which no log holds."""
    draws: ClassVar[bool] = False
    """Whether it draws its slates from a softmax, of which `scores` gives the logits."""
    made_from: ClassVar[Literal["training_rewards", "response_model"] | None] = None
    """The part of its simulator through which a baseline knows some of the log's rewards. An
    estimate on those same rows is too high."""

    def __init__(self, name: str, catalogue: LogIndex) -> None:
        self.name = name
        self.catalogue = catalogue
        """The users and items whose indices its observations and its slates hold."""

    @abstractmethod
    def slates(self, situation: Situation) -> Tensor:
        """Return the (R, K) slates of the users who are asked about."""

    def scores(self, situation: Situation) -> Tensor | None:
        """Return the (R, N) scores by which it ranks, or None if it has no single ranking."""
        return None

    def order(self, situation: Situation, places: Tensor, items: Tensor) -> Tensor:
        """Return float64 numbers that put each user's given items in the policy's order.

        `items[p]` belongs to the user at `places[p]` of the batch. An item that the policy never
        lists gets -inf. By default the env is restricted to those items, and the policy is asked
        again with the ones that it has not yet listed, until it lists no more.
        """
        env = situation.env
        assert env is not None
        users = situation.batch[places, USER]
        sizes = self.catalogue.n_users, self.catalogue.n_items
        values = torch.full((len(items),), -torch.inf, dtype=torch.float64)
        listed = 0
        while values.isinf().any():
            left = values.isinf()
            env.restrict(Candidates.of_pairs(users[left], items[left], *sizes))
            slates = self.slates(Situation.in_env(env, situation.batch))
            found, position = (slates[places] == items[:, None]).max(1)
            found &= left
            if not found.any():
                break
            values[found] = -(listed + position[found]).double()
            listed += slates.shape[1]
        return values

    def acting_in(self, env: TaskEnv, home: TaskEnv | None = None) -> Callable[[Tensor], Tensor]:
        """Return the function from the env's observations to the (B, K) slates that it takes.

        With a `home`, it sees the users by their indices there, and one who is not there as -1.
        """
        at_home = None if home is None else self._users_at_home(env.simulator, home.simulator)

        def act(observation: Tensor) -> Tensor:
            if at_home is not None:
                observation = observation.clone()
                observation[:, USER] = at_home[observation[:, USER]]
            situation = Situation.in_env(env, observation, home)
            slates = torch.zeros(env.users, situation.slate_size, dtype=torch.int64)
            slates[situation.asked] = self.slates(situation)
            return slates

        return act

    def _users_at_home(self, simulator: Simulator, home: Simulator) -> Tensor | None:
        """Return the (U,) indices at home of the simulator's users, or None to keep their own."""
        if self.reads_hidden_state or self.catalogue.user_ids.equals(simulator.catalogue.user_ids):
            return None
        users = home.catalogue.user_indices(simulator.user_ids).int()
        if self.needs_user_ids and (users < 0).any():
            raise InputError(
                f"{self.name} needs to know each user, and the simulator that trains lacks "
                f"{int((users < 0).sum()):,} of those that score. Use a policy that reads only "
                "the history, or simulators of the same users."
            )
        return users

    def env_settings(
        self, simulator: Simulator, task: str, given: Mapping[str, Any]
    ) -> tuple[dict[str, Any], list[str]]:
        """Add its own defaults to an env's settings, and warn of what may spoil a result there."""
        return dict(given), []

    def constant(self, env: TaskEnv) -> Constant:
        """Return it in the form that `export` saves."""
        raise InputError(
            f"{self.name} cannot be exported, because it needs the simulator or your own code to "
            "act. These can: popular, best_rate, trending, best_fixed, uniform, click_only, and a "
            "table of only item_id and score."
        )

    def notes(self) -> list[str]:
        """Describe how the slates so far have differed from what the policy asked for."""
        return []

    def harmless_notes(self) -> list[str]:
        """Return those of the `notes` that cast no doubt on a result."""
        return []

    def filler_share(self) -> float:
        """Return the share of its slots so far that were filled for it with popular items."""
        return 0.0

    def unknown_share(self) -> float:
        """Return the share of the items at the head of its lists that the catalogue lacks."""
        return 0.0

    def is_unranked(self) -> bool:
        """Return whether it has had to choose slates by scores that are all equal."""
        return False

    def can_repeat(self) -> bool:
        """Return whether it may show other slates where a repeat can get feedback."""
        return True

    def failures(self) -> list[str]:
        """Describe the requests on which the user's code has failed. `notes` has these too."""
        return []

    def plugins(self) -> list[str]:
        """Name the user's code that another process needs in order to run it."""
        if self.code is None:
            return []
        try:
            return [name_of(_definition(self.code))]
        except InputError:  # A closure that has no digest is still sent, by value, with the policy.
            return []


def _definition(code: Any) -> Any:
    """Return the function or the class whose source decides what a callable or a model does."""
    while isinstance(code, partial):
        code = code.func
    owner = getattr(code, "__self__", code)  # A method belongs to its object's class.
    return owner if isinstance(owner, FunctionType | type) else type(owner)
