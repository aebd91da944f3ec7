"""Playing whole episodes, and the record of what happened in them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from kuaisim.envs.base import TaskEnv
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.observation import USER


@dataclass(frozen=True)
class Trajectories:
    """T requests of B episodes, each run to its end. Where `shown` is false, ignore the rest.

    A `Metric` is given these. B is the number of the evaluation's users.

    Example:
        ```python
        from kuaisim.extend import Trajectories

        env = kuaisim.make("session", "sims/kuairand", users=4, autoreset=False)
        played = Trajectories.play(env, lambda _: torch.randint(env.simulator.n_items, (4, 6)))
        print(played.shown.sum(0), played.to_frame().head())
        ```
    """

    catalogue: Catalogue = field(repr=False)
    """The simulator's `Catalogue`."""
    scenario_metrics: dict[str, Tensor]
    """The (T, B) values of each scenario's metrics, by `label/name`."""
    users: Tensor
    """(B,) user indices."""
    shown: Tensor
    """(T, B) whether the user was still active."""
    slates: Tensor
    """(T, B, K) item indices."""
    feedback: Tensor
    """(T, B, K, F) booleans."""
    l_rewards: Tensor
    """(T, B) each request's L-reward."""
    session_ends: Tensor
    """(T, B) whether a session ended, by leaving or by truncation."""
    return_days: Tensor
    """(T, B) zero where no session ended, or the task has no returns."""
    rewards: Tensor
    """(T, B) the task's rewards."""
    terminated: Tensor
    """(T, B) this and `truncated` mark an episode's last request."""
    truncated: Tensor
    """(T, B) true where the episode was cut off at 100 requests."""
    amounts: Tensor | None = None
    """(T, B, K, A) the simulator's amounts, if it has any."""

    @classmethod
    def play(cls, env: TaskEnv, act: Callable[[Tensor], object]) -> Self:
        """Run an env that was made with `autoreset=False` until everyone has left."""
        if env.autoreset:
            raise ValueError("a rollout needs a fixed cohort: make the env with autoreset=False")
        observation, shown = env.reset(), torch.ones(env.users, dtype=torch.bool)
        users, requests, measured = observation[:, USER].long(), [], []
        while shown.any():
            step = env.step(act(observation))
            ended = step.session_end | step.truncated
            feedback, l_rewards = step.feedback.bool(), step.immediate_reward
            amounts = [step.amounts] if step.amounts.numel() else []
            ends = step.return_day, step.reward, step.terminated, step.truncated
            requests.append((shown, step.slate, feedback, l_rewards, ended, *ends, *amounts))
            metrics = env.scenarios.metrics
            measured.append({name: values * shown for name, values in metrics.items()})
            observation, shown = step.observation, step.active
        columns = (torch.stack(column) for column in zip(*requests, strict=True))
        metrics = {name: torch.stack([each[name] for each in measured]) for name in measured[0]}
        return cls(env.simulator.catalogue, metrics, users, *columns)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Put the episodes of several rollouts side by side, as those of one."""
        first = parts[0]
        if len(parts) == 1:
            return first
        longest = max(len(part.shown) for part in parts)

        def side_by_side(tensors: list[Tensor]) -> Tensor:
            rests = [each.new_zeros(longest - len(each), *each.shape[1:]) for each in tensors]
            return torch.cat([torch.cat(pair) for pair in zip(tensors, rests, strict=True)], 1)

        metrics = {
            name: side_by_side([part.scenario_metrics[name] for part in parts])
            for name in first.scenario_metrics
        }
        names = [each.name for each in fields(cls)[3:] if getattr(first, each.name) is not None]
        columns = {name: side_by_side([getattr(part, name) for part in parts]) for name in names}
        return cls(first.catalogue, metrics, torch.cat([part.users for part in parts]), **columns)

    def to_frame(self, **more: Tensor) -> pd.DataFrame:
        """Return a row for each shown item, in the log's ids and in order within each episode.

        The columns are `episode`, `session`, `request`, `position`, `user_id`, `item_id`, the
        behaviours and amounts, and the request's `l_reward`, `session_end`, `return_day` and
        scenario metrics.
        `episode` is the row of `Evaluation.per_user`, and `request` counts through the episode.
        Each of `more` is a further column, given as a (T, B) or (T, B, K) tensor.
        """
        shown = self.shown.T[..., None].expand(-1, -1, self.slates.shape[2])
        episodes, requests, positions = shown.nonzero().T
        catalogue, at = self.catalogue, (requests, episodes)
        columns = {
            "episode": episodes,
            "session": (self.session_ends.cumsum(0) - self.session_ends.long())[at],
            "request": requests,
            "position": positions,
            "user_id": catalogue.user_ids[self.users[episodes].numpy()],
            "item_id": catalogue.item_ids[self.slates[*at, positions].numpy()],
        }
        feedback = self.feedback[*at, positions].to(torch.int8).T
        results = {
            "l_reward": self.l_rewards[at],
            "session_end": self.session_ends[at],
            "return_day": self.return_days[at],
            **{f"scenario/{name}": values[at] for name, values in self.scenario_metrics.items()},
            **{
                name: values[*at, positions] if values.dim() > 2 else values[at]
                for name, values in more.items()
            },
        }
        outcomes = {"behaviour": zip(catalogue.behaviours.names, feedback, strict=True)}
        if self.amounts is not None:
            outcomes["amount"] = zip(catalogue.amounts, self.amounts[*at, positions].T, strict=True)
        for kind, named in outcomes.items():
            for name, values in named:
                columns[f"{kind}/{name}" if name in columns or name in results else name] = values
        return pd.DataFrame(
            {name: np.asarray(values) for name, values in (columns | results).items()}
        )
