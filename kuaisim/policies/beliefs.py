"""What can be known of a user from the observation alone, by someone who knows the env.

What an episode hides, whether the model's traits or a scenario's, moves the items' click logits
together. A sample of episodes shows how, as a few normal factors. The session's visible feedback
then gives a posterior over those factors, by Laplace's approximation.
"""

import torch
from torch import Tensor

from kuaisim.core.errors import InputError
from kuaisim.core.seeding import seeded
from kuaisim.data.behaviours import unpack
from kuaisim.envs.base import TaskEnv
from kuaisim.envs.scenarios.active import States
from kuaisim.envs.users import FittedRepeats
from kuaisim.policies.base import Situation
from kuaisim.policies.oracles import chosen_slates
from kuaisim.policies.rehearsal import prior_rewards, sampled_rewards
from kuaisim.ranking.item_lists import repeated
from kuaisim.ranking.topk import users_at_once
from kuaisim.simulator.observation import FEEDBACK, HISTORY, ITEMS, REQUEST
from kuaisim.simulator.response import MAX_SHIFT, select

_MOST_FACTORS, _LEAST_SHARE = 64, 1e-4
"""A factor is kept if it has this share of the first one's variance."""
_LANDMARKS = 128
_NEWTON_STEPS = 3
_OPTIMISM = 0.5
"""An item is valued as if its logit were this many standard deviations above its mean."""
_EPSILON = 1e-6


class Beliefs:
    """Chooses slates for an env from observations alone. It has no memory of its own."""

    def __init__(self, env: TaskEnv) -> None:
        self._env = env
        self._knows_users = env.settings.history == "logged"
        users, rewards, clicks = sampled_rewards(env)
        count, n_items = clicks.shape
        self._means = rewards.mean(0), clicks.mean(0)
        self._typical = {
            label: {name: _typical(values) for name, values in state.items()}
            for label, state in env.scenarios.initial_states(users).items()
        }
        self._repeats = FittedRepeats(env.simulator) if env.settings.repeats == "fitted" else None
        hidden = clicks.logit_(_EPSILON)
        for rows in self._groups(count):
            hidden[rows] -= self._known(users[rows])[1].logit(_EPSILON)
        self._offsets = hidden.mean(0)
        with seeded(0):
            _, sizes, axes = torch.pca_lowrank(hidden, min(_MOST_FACTORS, count, n_items), niter=3)
        is_kept = sizes.square() >= _LEAST_SHARE * sizes[0].square()
        self._factors = (axes * sizes / count**0.5)[:, is_kept]
        """(N, R) what each standard normal factor adds to each item's logit."""
        self._landmarks, self._nearest = _landmarks(self._factors)

    def slates(self, situation: Situation, plans: bool) -> Tensor:
        """Without `plans`, it ignores what a slate does to the user, and still explores."""
        env, observation = self._env, situation.observation
        if self._knows_users and (situation.users < 0).any():
            raise InputError(
                "adaptive knows the logged users, and cannot serve others. Set env.history=none."
            )
        users = situation.users * self._knows_users  # In a cold start, nothing may depend on them.
        starts = self._starts(users)
        states, means, root = self._posterior(starts, users, observation)
        spread = torch.linalg.solve_triangular(root, self._landmarks.T, upper=False)
        variances = spread.square().sum(1)
        slates, everything = [], torch.arange(env.simulator.n_items)
        for rows in self._groups(len(users)):
            own, start = _rows_of(states, rows), _rows_of(starts, rows)
            rewards, clicks = self._known(users[rows])
            logits = clicks.logit(_EPSILON) + self._offsets + means[rows] @ self._factors.T
            if own:
                pairs = users[rows], everything.expand(len(rows), -1)
                logits += self._shifts(own, *pairs) - self._shifts(start, *pairs)
            if self._repeats is not None:
                self._shift_repeats(logits, observation[rows], self._repeats)
            scales = (1 + torch.pi / 8 * variances[rows]).rsqrt().index_select(1, self._nearest)
            bonuses = _OPTIMISM * variances[rows].sqrt().index_select(1, self._nearest)
            optimistic = logits.add_(bonuses).mul_(scales).sigmoid_()
            rewards = rewards * optimistic / clicks.clamp_min(_EPSILON)
            asked = situation.only(situation.asked[rows])
            slates.append(chosen_slates(env, asked, rewards, optimistic, own if plans else None))
        return torch.cat(slates)

    def _posterior(
        self, starts: States, users: Tensor, observation: Tensor
    ) -> tuple[States, Tensor, Tensor]:
        """Return the scenarios' states, the factors' (B, R) means, and their precision's root."""
        env, size = self._env, self._env.settings.slate_size
        behaviours = env.simulator.catalogue.behaviours
        requests = min(HISTORY // size, int(observation[:, REQUEST].max()))
        recent = slice(HISTORY - requests * size, HISTORY)
        items = observation[:, ITEMS][:, recent].long().clamp_min(0)
        feedback = unpack(observation[:, FEEDBACK][:, recent], len(behaviours)).float()
        in_session = torch.arange(requests, 0, -1) <= observation[:, REQUEST, None]

        states, logits = starts, torch.zeros(items.shape)
        if requests:
            logits += self._known(users, items)[1].logit(_EPSILON) + self._offsets[items]
        if requests and states:
            at_start = self._shifts(starts, users, items)
            for request in range(requests):
                slots, is_past = slice(request * size, (request + 1) * size), in_session[:, request]
                logits[:, slots] += (
                    self._shifts(states, users, items[:, slots]) - at_start[:, slots]
                )
                states = env.scenarios.replayed(
                    states, users, items[:, slots], feedback[:, slots], env.reward_weights, is_past
                )

        is_evidence = in_session.repeat_interleave(size, 1)
        if self._repeats is not None:  # A repeat's response is mostly that of its last showing.
            is_evidence &= ~repeated(observation[:, ITEMS])[:, recent]
        factors = self._factors[items] * is_evidence[..., None]
        clicks = feedback[..., behaviours.primary_index]
        means, identity = torch.zeros(len(users), factors.shape[2], 1), torch.eye(factors.shape[2])
        for _ in range(_NEWTON_STEPS):
            rates = (logits[..., None] + factors @ means).sigmoid()
            # The floor keeps a step from overshooting where the rates are extreme.
            curvature = (rates * (1 - rates)).clamp_min(0.1)
            root = torch.linalg.cholesky(identity + factors.mT @ (curvature * factors))
            means += torch.cholesky_solve(factors.mT @ (clicks[..., None] - rates) - means, root)
        return states, means[..., 0], root

    def _shift_repeats(self, logits: Tensor, observation: Tensor, repeats: FittedRepeats) -> None:
        seen = observation[:, ITEMS].long()
        shifts, responds = repeats(observation, seen)
        primary = self._env.simulator.catalogue.behaviours.primary_index
        shifts = shifts[..., primary].where(responds, -MAX_SHIFT)
        logits.scatter_add_(1, seen.clamp_min(0), shifts * ((seen >= 0) & ~repeated(seen)))

    def _starts(self, users: Tensor) -> States:
        """A scenario's `start` may read a user's log, so a cold start has the average state."""
        if self._knows_users:
            return self._env.scenarios.initial_states(users)
        return _rows_of(self._typical, torch.zeros_like(users))

    def _known(self, users: Tensor, items: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the rewards and clicks that are expected before any feedback."""
        if self._knows_users:
            return prior_rewards(self._env, users, items)
        rewards, clicks = self._means
        return (rewards[None], clicks[None]) if items is None else (rewards[items], clicks[items])

    def _shifts(self, states: States, users: Tensor, items: Tensor) -> Tensor:
        """Return what the scenarios add to the (B, K) click logits in these states."""
        index = self._env.simulator.catalogue.behaviours.primary_index
        shifts = self._env.scenarios.logit_shifts(states, users, items, index + 1)
        return torch.zeros(()).expand(items.shape) if shifts is None else shifts[..., index]

    def _groups(self, count: int) -> tuple[Tensor, ...]:
        return tuple(torch.arange(count).split(users_at_once(self._env.simulator.n_items)))


def _rows_of(states: States, rows: Tensor) -> States:
    return {label: select(state, rows) for label, state in states.items()}


def _typical(values: Tensor) -> Tensor:
    return values.mean(0, keepdim=True) if values.is_floating_point() else values[:1]


def _landmarks(factors: Tensor) -> tuple[Tensor, Tensor]:
    """Return a few rows that lie far apart, and each row's nearest, whose variance it takes."""
    chosen, nearest = [0], torch.zeros(len(factors), dtype=torch.int64)
    distances = (factors - factors[0]).norm(dim=1)
    while len(chosen) < _LANDMARKS and distances.max() > 0:
        chosen.append(int(distances.argmax()))
        new = (factors - factors[chosen[-1]]).norm(dim=1)
        nearest[new < distances] = len(chosen) - 1
        distances = distances.minimum(new)
    return factors[chosen], nearest
