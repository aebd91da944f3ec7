"""Telling a ranker function from a function of the env's observations."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Any, Literal

import torch
from torch import Tensor

from kuaisim.policies.agents import ObservationFunction
from kuaisim.policies.base import Policy, Situation
from kuaisim.policies.ranker_function import RankerFunction, Requests
from kuaisim.simulator.observation import first_observations
from kuaisim.simulator.simulator import Simulator

_FIELDS = {field.name for field in fields(Requests)}


def declared_argument(function: Callable[[Any], Any]) -> Literal["requests", "observation"] | None:
    """Say what a function takes, if the name or the annotation of its parameter shows that."""
    try:
        parameter = next(iter(inspect.signature(function).parameters.values()))
    except (StopIteration, ValueError):  # It has no parameter, or is built into Python.
        return None
    if parameter.name == "requests" or parameter.annotation in (Requests, "Requests"):
        return "requests"
    return "observation" if parameter.name == "observation" else None


class UndeclaredFunction(Policy):
    """A function whose signature does not say what it takes, such as `lambda x: ...`.

    It is given the observations, and is a ranker if it asks those for a field of `Requests`. The
    first real request decides, because a trial call would disturb a function that keeps a state.
    """

    is_repeatable = False

    def __init__(self, agent: ObservationFunction, ranker: RankerFunction) -> None:
        super().__init__(agent.name, agent.catalogue)
        self.action_kind = agent.action_kind
        self.code = agent.code
        self._policy: Policy = agent
        self._ranker = ranker

    def slates(self, situation: Situation) -> Tensor:
        return self._answer(situation, lambda policy: policy.slates(situation))

    def order(self, situation: Situation, places: Tensor, items: Tensor) -> Tensor:
        return self._answer(situation, lambda policy: policy.order(situation, places, items))

    def notes(self) -> list[str]:
        return self._policy.notes()

    def filler_share(self) -> float:
        return self._policy.filler_share()

    def unknown_share(self) -> float:
        return self._policy.unknown_share()

    def can_repeat(self) -> bool:
        return self._policy.can_repeat()

    def failures(self) -> list[str]:
        return self._policy.failures()

    def tried_on(self, simulator: Simulator) -> Policy:
        """Decide now, by a trial call, and return the agent or the ranker."""
        assert isinstance(self._policy, ObservationFunction)
        batch = first_observations(simulator.histories)[:2]
        situation = Situation(batch, torch.arange(len(batch)), slate_size=1)
        try:
            self._policy.actions(situation)
        except AttributeError as error:
            if not _asks_for_requests(error, situation.visible):
                raise
            return self._ranker
        return self._policy

    def _answer(self, situation: Situation, ask: Callable[[Policy], Tensor]) -> Tensor:
        try:
            return ask(self._policy)
        except AttributeError as error:
            if not _asks_for_requests(error, situation.visible):
                raise
        self._policy, self.action_kind = self._ranker, "slate"
        return ask(self._ranker)


def _asks_for_requests(error: AttributeError, batch: Tensor) -> bool:
    return error.obj is batch and error.name in _FIELDS
