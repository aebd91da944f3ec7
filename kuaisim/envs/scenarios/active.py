"""Runs an env's scenarios: holds their states, checks their results and combines their effects."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from kuaisim.core.devices import Subset
from kuaisim.core.errors import InputError
from kuaisim.core.seeding import derive_seed
from kuaisim.envs.plugins import checked
from kuaisim.envs.rng import Purpose
from kuaisim.envs.scenarios.base import Interaction, Plan, Scenario
from kuaisim.envs.users import Cohort
from kuaisim.simulator.observation import USER
from kuaisim.simulator.response import Noise, State, select, shifted_noise

States = dict[str, State]
"""Each scenario's state, by its label."""


class ActiveScenarios:
    """The scenarios of one env. If it has none, every method leaves its argument as it is."""

    def __init__(self, scenarios: Mapping[str, Scenario], cohort: Cohort, primary: Tensor) -> None:
        """`primary` is the (F,) one-hot vector of the primary behaviour."""
        self.scenarios = scenarios
        self._cohort = cohort
        self._primary = primary
        # Each scenario's random numbers depend on its label, and not on which others are on.
        self._streams = {label: derive_seed(0, "scenario", label) for label in scenarios}
        self.states: States = {}
        """The states are replaced and never changed in place, since a snapshot may share them."""
        self.metrics: dict[str, Tensor] = {}
        """The (B,) values that `measure` found."""

    def initial_states(self, users: Tensor) -> States:
        return {
            label: _checked_state(scenario, "start", scenario.start(users), len(users))
            for label, scenario in self.scenarios.items()
        }

    def begin(self, users: Tensor, subset: Subset | None = None) -> None:
        """Start and draw the users of every row, or of those in `subset`."""
        states = {}
        for label, start in self.initial_states(users).items():
            scenario = self.scenarios[label]
            noise = _Noise(self._cohort, Purpose.USER, self._streams[label], subset)
            state = start
            if scenario.defines("draw"):
                drawn = scenario.draw(_copy(start), noise)
                state = _checked_state(scenario, "draw", drawn, len(users), start)
            states[label] = state if subset is None else subset.put_state(self.states[label], state)
        self.states = states

    def select(self, indices: Tensor) -> States:
        return {label: select(state, indices) for label, state in self.states.items()}

    def defining(self, method: str) -> Iterator[tuple[str, Scenario]]:
        """Yield the scenarios that define this method and have any strength, with labels."""
        for label, scenario in self.scenarios.items():
            if scenario.options.strength and scenario.defines(method):
                yield label, scenario

    def logit_shifts(
        self, states: States, users: Tensor, items: Tensor, behaviours: int | None = None
    ) -> Tensor | None:
        """Return the (B, K, F) shifts of the first `behaviours`, or None if nothing shifts them."""
        total = None
        shape = (*items.shape, len(self._primary))
        for label, scenario in self.defining("logit_shifts"):
            shifts = scenario.logit_shifts(states[label], users.long(), items)
            shifts = checked(scenario, "logit_shifts", shifts, shape[:2], (len(items), 1), shape)
            if shifts.dim() == 2:
                shifts = shifts[..., None] * self._primary[:behaviours]
            shifts = scenario.options.strength * shifts[..., :behaviours]
            total = shifts if total is None else total + shifts
        return None if total is None else total.expand(*items.shape, -1)

    def step(self, slates: Tensor, feedback: Tensor, l_reward: Tensor) -> None:
        if not self.scenarios:
            return
        users = self._cohort.observation[:, USER].long()

        def noise_of(label: str) -> Noise:
            return _Noise(self._cohort, Purpose.SCENARIO, self._streams[label])

        self.states = self._stepped(self.states, users, slates, feedback, l_reward, noise_of)

    def replayed(
        self,
        states: States,
        users: Tensor,
        slates: Tensor,
        feedback: Tensor,
        weights: Tensor,
        rows: Tensor,
    ) -> States:
        """Step the marked rows of any states through a past request. Random numbers are 1/2."""

        def typical(count: int) -> Tensor:
            return torch.full((len(users), count), 0.5)

        l_reward, marked = feedback.mean(1) @ weights, Subset(rows)
        after = self._stepped(states, users, slates, feedback, l_reward, lambda _: typical)
        return {
            label: marked.put_state(state, marked.of_state(after[label]))
            for label, state in states.items()
        }

    def _stepped(
        self,
        states: States,
        users: Tensor,
        slates: Tensor,
        feedback: Tensor,
        l_reward: Tensor,
        noise_of: Callable[[str], Noise],
    ) -> States:
        clicks, after = feedback @ self._primary, {}
        for label, scenario in self.scenarios.items():
            interaction = Interaction(users, slates, feedback, clicks, l_reward, noise_of(label))
            state = scenario.step(_copy(states[label]), interaction)
            after[label] = _checked_state(scenario, "step", state, len(users), states[label])
        return after

    def measure(self) -> None:
        self.metrics = {
            f"{label}/{name}": checked(scenario, "metrics", values, self._cohort.episodes.shape)
            for label, scenario in self.scenarios.items()
            for name, values in scenario.metrics(self.states[label]).items()
        }

    def leave_noise(self, noise: Tensor) -> Tensor:
        """Change a leave rule's (B,) noise so that `noise < p` has the shifted probability."""
        for label, scenario in self.defining("leave_shift"):
            shift = scenario.leave_shift(self.states[label])
            shift = checked(scenario, "leave_shift", shift, noise.shape)
            noise = shifted_noise(noise, scenario.options.strength * shift)
        return noise

    def with_exits(self, leaves: Tensor) -> Tensor:
        """Add the users who end their sessions because of a scenario to these (B,) booleans."""
        for label, scenario in self.defining("exit_probability"):
            probability = scenario.exit_probability(self.states[label])
            probability = checked(scenario, "exit_probability", probability, leaves.shape)
            noise = self._cohort.noise(Purpose.ENDINGS, 1, self._streams[label])[:, 0]
            leaves = leaves | (noise < scenario.options.strength * probability)
        return leaves

    def satisfaction(self, subset: Subset, l_reward: Tensor) -> Tensor:
        """Return what the return rule gets for these users, given their mean L-rewards."""
        total = l_reward
        for label, scenario in self.defining("satisfaction"):
            values = scenario.satisfaction(subset.of_state(self.states[label]), l_reward)
            values = checked(scenario, "satisfaction", values, l_reward.shape)
            total = total + scenario.options.strength * (values - l_reward)
        return total

    def next_session(self, subset: Subset, days: Tensor) -> None:
        states = {}
        for label, scenario in self.scenarios.items():
            before = subset.of_state(self.states[label])
            after = scenario.next_session(_copy(before), days)
            after = _checked_state(scenario, "next_session", after, len(days), before)
            states[label] = subset.put_state(self.states[label], after)
        self.states = states

    def planned_values(self, states: States, plan: Plan) -> Tensor:
        for label, scenario in self.defining("planner"):
            values = scenario.planner(states[label], plan)
            values = checked(scenario, "planner", values, plan.values.shape)
            plan = replace(plan, values=values)
        return plan.values

    def planned_weights(self, users: Tensor) -> Tensor | None:
        """Return the mean of the planners' (B, F) fusion weights, or None if there are none."""
        shape = (len(users), len(self._primary))
        scaled = []
        for label, scenario in self.defining("fusion_planner"):
            weights = scenario.fusion_planner(self.states[label], users)
            weights = checked(scenario, "fusion_planner", weights, shape)
            scaled.append(torch.nn.functional.normalize(weights).clamp(-1, 1))
        return torch.stack(scaled).mean(0) if scaled else None


class _Noise:
    """One scenario's random numbers for one use. Each call takes the next columns."""

    def __init__(
        self, cohort: Cohort, use: Purpose, stream: int, subset: Subset | None = None
    ) -> None:
        self._cohort, self._use, self._stream, self._subset = cohort, use, stream, subset
        self._used = 0

    def __call__(self, count: int) -> Tensor:
        start = self._used
        self._used += count
        numbers = self._cohort.noise(self._use, self._used, self._stream)[:, start:]
        return numbers if self._subset is None else self._subset.of(numbers)


def _copy(state: State) -> State:
    """A scenario may change its state in place, and a snapshot may share those tensors."""
    return {name: values.clone() for name, values in state.items()}


def _checked_state(
    scenario: Scenario, method: str, state: object, users: int, before: State | None = None
) -> State:
    where = f"{type(scenario).__name__}.{method}"
    if not (isinstance(state, dict) and all(isinstance(part, Tensor) for part in state.values())):
        raise InputError(f"{where} must return the state, which is a dict of tensors.")
    if before is not None and state.keys() != before.keys():
        raise InputError(f"{where} must return the keys {sorted(before)}, not {sorted(state)}.")
    for name, values in state.items():
        shape = (users, *values.shape[1:]) if before is None else before[name].shape
        checked(scenario, f"{method}, under {name!r},", values, shape)
    return state
