"""The batched env. A task subclasses it to define the reward and when an episode ends."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from kuaisim.core.devices import CPU, Subset, on, synchronising
from kuaisim.core.errors import InputError, unknown
from kuaisim.core.native.calls import can_use
from kuaisim.envs import paper
from kuaisim.envs.actions import ACTIONS, Actions, FusionActions, SlateActions
from kuaisim.envs.compiled_step import CompiledStep
from kuaisim.envs.native_step import NativeStep
from kuaisim.envs.notes import (
    repeat_rule_notes,
    reward_scale_notes,
    scenario_notes,
    simulator_notes,
)
from kuaisim.envs.rng import Purpose
from kuaisim.envs.rules import LeaveRule, most_requests, step_leave_rule
from kuaisim.envs.scenarios.active import ActiveScenarios
from kuaisim.envs.scenarios.registry import SCENARIOS
from kuaisim.envs.settings import CohortSize, TaskSettings
from kuaisim.envs.step import Outcome, Step
from kuaisim.envs.users import Cohort, eligible_users
from kuaisim.ranking.candidate_table import read_candidates
from kuaisim.ranking.candidates import Candidates
from kuaisim.ranking.repeats import RepeatRule
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.observation import REQUEST, USER
from kuaisim.simulator.response import State, select
from kuaisim.simulator.simulator import Simulator

MAX_REQUESTS = 100
"""A safety limit on a session's length. The only truncation is reaching it in the session task."""

Tier = Literal["request", "session", "retention"]


class TaskEnv(ABC):
    """Steps B users together. With `autoreset`, a user who finishes is replaced in that step.

    Get one from `kuaisim.make`. An observation is a (B, WIDTH) int32 tensor, whose columns are
    named by `USER`, `REQUEST`, `SESSION`, `GAP`, `ITEMS` and `FEEDBACK` in `kuaisim.extend`.

    Example:
        ```python
        env = kuaisim.make("session", "sims/kuairand", users=8, action="hyper", autoreset=False)
        observation, total = env.reset(seed=1), torch.zeros(8)
        while env.active.any():
            total += env.step(2 * torch.rand(8, 32) - 1).reward
        print(total)
        ```
    """

    name: ClassVar[str]
    """The task's name."""
    env_id: ClassVar[str]
    settings_type: ClassVar[type[TaskSettings]]
    action_kinds: ClassVar[tuple[str, ...]] = ("slate", "hyper")
    """The first is the batched env's default."""
    vector_action: ClassVar[str] = "hyper"
    """The task's continuous kind of action, which the Gymnasium and RLlib adapters default to."""
    tier: ClassVar[Tier]
    """The task reports the metrics of this time scale and of the shorter ones."""
    primary_metric: ClassVar[str]
    """The metric by which policies are ranked."""
    lower_is_better: ClassVar[bool] = False
    revision: ClassVar[int] = 2
    """Raise it when a change to the code alters the results. Finished trials are then run again."""

    def __init__(
        self,
        simulator: Simulator,
        settings: TaskSettings,
        *,
        users: int | Tensor,
        seed: int,
        action: str,
        autoreset: bool,
        evaluating: bool = False,
        replaces_repeats: bool = True,
    ) -> None:
        """`users` is how many users to draw, or else the (B,) indices of the users to play.

        Without `replaces_repeats`, a slate's hidden repeats are shown, and get no feedback.
        """
        if action not in self.action_kinds:
            raise unknown("action", action, self.action_kinds)
        size = CohortSize.parse(
            {"users": len(users) if isinstance(users, Tensor) else users, "seed": seed}
        )
        self.simulator = simulator
        """The env's `Simulator`."""
        self.settings = settings
        """The env's settings, with their defaults filled in."""
        self.device = simulator.similarity.device
        self.users = size.users
        """B, the number of users in the batch."""
        self.autoreset = autoreset
        """Whether a user who finishes is replaced."""
        self.actions = self._new_actions(action)
        catalogue, given = simulator.catalogue, settings.reward_weights
        self.reward_weights = self.weights(catalogue, given)
        """(F,) each behaviour's weight in an item's reward."""
        self.amount_weights = catalogue.reward_weights(given or {})[1]
        self._pays_amounts = bool(given) and catalogue.dynamics_weights(given) is None
        self._dynamics_weights = self.weights(catalogue, catalogue.dynamics_weights(given))
        self.actions.candidates, self._table_notes = read_candidates(
            settings.candidates, simulator.catalogue, settings.slate_size
        )
        self.replaced_items = 0
        """How many items of slate actions have been replaced for not being candidates."""
        is_replacing = replaces_repeats and action == "slate" and settings.skips_history
        ignores_repeats = settings.repeats == "ignored"
        self._repeat_rule = RepeatRule(catalogue, is_replacing) if ignores_repeats else None
        is_given = isinstance(users, Tensor)
        if not isinstance(users, Tensor):
            share, counts = settings.held_out_users, self._candidate_counts()
            users = eligible_users(catalogue.n_users, share, evaluating, counts)
        self._rules = self._build_rules()
        self.most_requests = min(self._request_limit() or MAX_REQUESTS, MAX_REQUESTS)
        self.cohort = Cohort(simulator, settings, self.users, users, is_given, self.most_requests)
        self.draws_amounts = not autoreset
        self._seed, self._episode = size.seed, 0
        self._active: Tensor | None = None
        self._task_state: State = {}
        self._compiled: CompiledStep | None = None
        scenarios = SCENARIOS.build_all(settings.scenario, simulator, settings)
        primary = catalogue.behaviours.weights({catalogue.behaviours.primary: 1})
        self.scenarios = ActiveScenarios(scenarios, self.cohort, primary)
        self._begin_episodes()
        self._native: NativeStep | None = None
        if not scenarios and self.cohort.is_native_alone:
            self._native = self._native_step()

    @classmethod
    def settings_on(cls, simulator: Simulator, given: Mapping[str, Any] | None) -> TaskSettings:
        """Parse the given settings, with the defaults of the simulator's preset."""
        settings = cls.settings_type.parse({"preset": simulator.preset, **(given or {})})
        if settings.preset != simulator.preset:
            raise InputError(
                f"preset is {settings.preset}, and the simulator was fitted as {simulator.preset}. "
                f"Fit one with `--preset {settings.preset}`, or remove the key."
            )
        return settings

    @classmethod
    def weights(cls, catalogue: Catalogue, given: Mapping[str, float] | None) -> Tensor:
        """Return each behaviour's weight in an item's reward, with shape (F,)."""
        return catalogue.reward_weights(given or catalogue.behaviours.positives)[0]

    @property
    def draws_amounts(self) -> bool:
        """Whether steps have amounts. That costs time, so with `autoreset` it is off by default."""
        return self.cohort.draws_amounts

    @draws_amounts.setter
    def draws_amounts(self, wanted: bool) -> None:
        self.cohort.draws_amounts = wanted or self._pays_amounts
        self.cohort.amounts = self.cohort.amounts[..., :0]

    def notes(self) -> list[str]:
        """Return warnings about settings under which one of the env's assumptions fails."""
        settings = self.settings
        notes = self._table_notes + simulator_notes(self.simulator, settings)
        notes += scenario_notes(self.scenarios, settings, self._rules, self.most_requests)
        if settings.repeats != "ignored":
            return notes
        in_session = min(self._request_limit() or 0, MAX_REQUESTS) * settings.slate_size
        return notes + repeat_rule_notes(
            self.simulator.n_items,
            self._candidate_counts(),
            in_session,
            is_listwise=self.tier == "request",
            is_cold_start=settings.history == "none",
        )

    @property
    def candidates(self) -> Candidates | None:
        """The items that may be shown to each user, or None if any may."""
        return self.actions.candidates

    @property
    def leave_rule(self) -> LeaveRule | None:
        """The rule by which users end a session. The listwise task has none."""
        return self._rules.get("leave")

    def restrict(self, candidates: Candidates) -> None:
        """Replace the env's candidates, without changing which users it draws.

        If a user has too few for a slate, other items fill its end. A fusion pool is drawn from
        the new candidates at the first request of a session.
        """
        self.actions.candidates = candidates.to(self.device)

    def fusion_slates(self, weights: object) -> Tensor:
        """Return the (B, K) slates that (B, F) fusion weights choose, in an env that takes slates.

        Call it once before each step, because a user keeps one pool for a whole session.
        """
        self._fusion.candidates = self.candidates
        return self._slates(self._fusion, self._fusion.checked(weights, self.users, self.device))

    @cached_property
    def _fusion(self) -> Actions:
        return self._new_actions("fusion")

    def _new_actions(self, kind: str) -> Actions:
        catalogue, settings = self.simulator.catalogue, self.settings
        is_indexed = settings.is_indexed(catalogue.n_items)
        actions = ACTIONS[kind](catalogue, settings.slate_size, is_indexed)
        if isinstance(actions, FusionActions) and settings.preset == "paper":
            actions.true_scores = self._true_scores
        return actions

    def _slates(self, actions: Actions, action: Tensor) -> Tensor:
        assert self._active is not None
        if isinstance(actions, SlateActions) and actions.candidates is None:
            return action  # Nothing is ranked, so the seen items are not needed.
        actions.absent = None if self.autoreset else ~self._active
        visible = self.for_ranking(self.with_session(self.cohort.observation))
        return actions.slates(action, visible, partial(self.cohort.noise, Purpose.POOL))

    def _under_repeat_rule(self, slates: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the slates to show and, if only new items get feedback, which of them are new."""
        if self._repeat_rule is None:
            return slates, None
        observation = self.with_session(self.cohort.observation)
        return self._repeat_rule(slates, observation, self.candidates)

    def _candidate_counts(self) -> Tensor | None:
        if self.candidates is None:
            return None
        everyone = torch.arange(self.simulator.catalogue.n_users, device=self.device)
        return self.candidates.counts(everyone)

    def _request_limit(self) -> int | None:
        """Return the most requests that the task's rules let a session have, if that is known."""
        largest_reward = float(self._dynamics_weights.clamp_min(0).sum())
        return most_requests(self._rules["leave"], largest_reward)

    def _reward_scale_notes(self, too_large: str, too_small: str) -> list[str]:
        catalogue = self.simulator.catalogue
        weights = self._dynamics_weights, self.weights(catalogue, None)
        return reward_scale_notes(*weights, catalogue.base_rates, too_large, too_small)

    def reset(self, seed: int | None = None) -> Tensor:
        """Start B episodes, and return their (B, WIDTH) observations.

        Args:
            seed: With a seed, the env starts that seed's first episodes. With none, it goes on to
                episodes that it has not played yet.
        """
        if seed is not None:
            self._seed = CohortSize.parse({"users": self.users, "seed": seed}).seed
            self._episode = 0
        elif self._active is not None:
            self._episode = int(self.cohort.episodes.max()) // self.users + 1
        with on(self.device):
            self.cohort.begin(self._seed, self._episode)
            self._active = torch.ones(self.users, dtype=torch.bool)
            self._begin_episodes()
        return self.cohort.observation.clone()

    def restart(self, mask: Tensor, seeds: Tensor, episodes: Tensor) -> Tensor:
        """Begin chosen episodes in the M rows of a (B,) mask, and return all the observations.

        `seeds` and `episodes` have shape (M,). The env has autoreset, and is on the CPU.
        """
        with torch.inference_mode(), synchronising(True):
            rows = Subset(mask)
            self.cohort.jump(rows, seeds, episodes)
            self._begin_episodes_in(rows)
        return self.cohort.observation.clone()

    def branch(self, sources: Tensor, renewed: Tensor) -> Tensor:
        """Make each row a copy of the row that (B,) `sources` names, and return the observations.

        A copy has the same hidden traits and random numbers, so only its actions set it apart. The
        rows that (B,) `renewed` marks first go back to their episodes' starts.
        """
        with on(self.device), torch.inference_mode():
            rows = Subset(renewed)
            if not rows.is_empty:
                self.cohort.replace(rows, ahead=0)
                self._begin_episodes_in(rows)
            self.cohort.branch(sources)
            self._task_state = select(self._task_state, sources)
            self.actions.state = select(self.actions.state, sources)
            self.scenarios.states = self.scenarios.select(sources)
        return self.cohort.observation.clone()

    def step(self, action: object) -> Step:
        """Take one action for each user. An invalid action raises an error and changes nothing.

        Args:
            action: (B, K) item indices for slates, (B, 32) floats for hyper-actions, or (B, F)
                floats for fusion weights. Floats are between -1 and 1.

        Returns:
            A `Step`.
        """
        if self._active is None or not (self.autoreset or self._active.any()):
            raise InputError("no episode is under way. Call reset() before step().")
        is_plain = self.autoreset and self.candidates is None and not self.cohort.draws_amounts
        if self._native and is_plain and can_use(self._active):
            return self._step_natively(self._native, action)
        # The step is many small operations, and inference mode makes each cheaper.
        with on(self.device), torch.inference_mode():
            tensor = self.actions.checked(action, self.users, self.device)
            step = (self._compiled or self._step)(tensor)
        # The caller may change these copies, and autograd accepts them, unlike inference tensors.
        return Step(*(values.clone() for values in vars(step).values()))

    def compile(self) -> None:
        """On a GPU, step through a CUDA graph from now on. `make(..., compile=True)` calls this."""
        if not self.autoreset or self.candidates is not None:
            raise InputError(
                "compile needs shapes that never change: autoreset, and no candidates."
            )
        if self.device != CPU:
            self._compiled = CompiledStep(self, self._step, self._tensors, self._restore_tensors)

    def _native_step(self) -> NativeStep | None:
        """Return the kernel that does all that `_step` does, if it knows this task's rules."""
        return None

    def _step_natively(self, native: NativeStep, action: object) -> Step:
        if native.observation is not self.cohort.observation:
            self._restore_tensors(native.adopt(self._tensors()))
        actions = self.actions
        if actions.kind == "slate" and type(action) is Tensor and native.takes(action):
            try:
                return native(action)
            except IndexError:
                actions.checked(action, self.users, CPU)  # This says which item is wrong.
                raise
        with torch.inference_mode():
            slates = self._slates(actions, actions.checked(action, self.users, CPU))
        return native(slates)

    def _step(self, action: Tensor) -> Step:
        assert self._active is not None
        cohort, present, before = self.cohort, self._active, self.cohort.observation
        scenarios = self.scenarios
        slates, is_new = self._under_repeat_rule(self._slates(self.actions, action))
        if isinstance(self.actions, SlateActions) and self.actions.replaced is not None:
            self.replaced_items += int(self.actions.replaced[present].sum())
        shifts = scenarios.logit_shifts(scenarios.states, before[:, USER], slates)
        feedback, amounts = cohort.show(slates, is_new, shifts), cohort.amounts
        if not self.autoreset:
            slates, feedback = slates * present[:, None], feedback * present[:, None, None]
            amounts = amounts * present[:, None, None]
        l_reward = feedback.sum(1) @ self._dynamics_weights / self.settings.slate_size
        scenarios.step(slates, feedback, l_reward)
        if not self.autoreset:
            scenarios.measure()
        outcome = self._outcome(l_reward, feedback)
        if self._pays_amounts:
            l_reward = (feedback @ self.reward_weights + amounts @ self.amount_weights).mean(1)
            outcome = outcome if self.tier == "retention" else outcome._replace(reward=l_reward)
        self._advance_counters(cohort.observation, outcome)
        truncated = (cohort.observation[:, REQUEST] >= MAX_REQUESTS) & ~outcome.terminated
        if not self.autoreset:
            outcome = Outcome(*(values * present for values in outcome))
            truncated &= present
            cohort.observation = cohort.observation.where(present[:, None], before)
        final_observation = cohort.observation

        done = outcome.terminated | truncated
        if not self.autoreset:
            self._active = present & ~done
        else:
            finished = Subset(done)
            if not finished.is_empty:
                cohort.replace(finished)
                self._begin_episodes_in(finished)
        return Step(
            observation=cohort.observation,
            reward=outcome.reward,
            terminated=outcome.terminated,
            truncated=truncated,
            final_observation=final_observation,
            active=self._active,
            slate=slates,
            feedback=feedback,
            immediate_reward=l_reward,
            session_end=outcome.session_end,
            return_day=outcome.return_day,
            amounts=amounts,
        )

    @property
    def active(self) -> Tensor:
        """(B,) true for the users who take part in the next step."""
        if self._active is None:
            raise InputError("no episode is under way. Call reset() first.")
        return self._active.clone()

    def with_session(self, observation: Tensor) -> Tensor:
        """Add columns for the session's items before the last 50, so that `top_unseen` skips them.

        Args:
            observation: (B, WIDTH) what the latest `reset` or `step` returned.
        """
        return self.cohort.with_session(observation)

    def for_ranking(self, observation: Tensor) -> Tensor:
        """Keep only the history that a ranking should skip."""
        return observation if self.settings.skips_history else paper.without_history(observation)

    def discount(self, step: Step, gamma: float) -> Tensor:
        """Return the (B,) discount on `final_observation`'s value. A termination makes it zero."""
        return gamma * ~step.terminated

    def snapshot(self) -> dict[str, Any]:
        """Return the env's whole state, which `restore` takes."""
        if self._native:
            self._native.observation = None  # It must not change what the snapshot holds.
        return self._tensors() | {"_seed": self._seed, "_episode": self._episode}

    def restore(self, snapshot: dict[str, Any]) -> None:
        """Go back to the state that `snapshot` returned, so that a planner can try other
        actions."""
        self._seed, self._episode = snapshot["_seed"], snapshot["_episode"]
        self._restore_tensors(snapshot)

    def _tensors(self) -> dict[str, Any]:
        return {
            "_active": self._active,
            "_task_state": self._task_state,
            "cohort": self.cohort.snapshot(),
            "actions": self.actions.state,
            "scenarios": self.scenarios.states,
        }

    def _restore_tensors(self, state: dict[str, Any]) -> None:
        self._active, self._task_state = state["_active"], state["_task_state"]
        self.cohort.restore(state["cohort"])
        self.actions.state = state["actions"]
        self.scenarios.states = state["scenarios"]

    def _true_scores(self, items: Tensor) -> Tensor:
        behaviours = len(self.simulator.behaviours)
        cohort, users = self.cohort, self.cohort.observation[:, USER]
        shifts = self.scenarios.logit_shifts(self.scenarios.states, users, items)
        return cohort.responses.probabilities(cohort.state, users, items, behaviours, shifts).mT

    def _build_rules(self) -> dict[str, Any]:
        """Build the task's rules, under the keys that their states have in `_task_state`."""
        return {}

    def _leaves(self, l_reward: Tensor, feedback: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return the leave rule's new state, and who leaves under it or because of a scenario."""
        rule, noise = self._rules["leave"], self.scenarios.leave_noise(noise)
        state, leaves = step_leave_rule(rule, self._task_state["leave"], l_reward, feedback, noise)
        return state, self.scenarios.with_exits(leaves)

    def _advance_counters(self, observation: Tensor, outcome: Outcome) -> None:
        """Count the request in a new observation."""
        observation[:, REQUEST] += 1

    def _begin_episodes(self) -> None:
        users = self.cohort.observation[:, USER].long()
        self._task_state = self._initial_state(users)
        self.scenarios.begin(users)

    def _begin_episodes_in(self, rows: Subset) -> None:
        if self._task_state or self.scenarios.states:
            users = rows.of(self.cohort.observation[:, USER]).long()
            self._task_state = rows.put_state(self._task_state, self._initial_state(users))
            self.scenarios.begin(users, rows)

    def _initial_state(self, users: Tensor) -> State:
        """Return the task's state for new users with these indices, with a row for each."""
        return {key: rule.start(users) for key, rule in self._rules.items()}

    @abstractmethod
    def _outcome(self, l_reward: Tensor, feedback: Tensor) -> Outcome:
        """Compute a request's reward and who finishes, and replace `_task_state`."""
