"""Policies that map a batch of observations to an env's actions, as an RL agent does."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from kuaisim.core.devices import CPU
from kuaisim.core.errors import InputError
from kuaisim.envs.actions import ACTIONS, Actions
from kuaisim.envs.features import Features
from kuaisim.policies.base import Policy, Situation
from kuaisim.ranking.index import is_indexed
from kuaisim.ranking.repeats import RepeatRule
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.observation import HISTORY, WIDTH


class Agent(Policy):
    """Gives actions of its `action_kind`, which become slates here just as they do in an env.

    It acts on the whole batch, so that an agent may keep a state for each place in it. For that
    reason it is asked only once, and `RepeatRule` replaces any hidden repeats in its slates.
    """

    catalogue: Catalogue
    _converter: tuple[Catalogue, tuple[int, bool], Actions] | None = None
    _replaced = _shown = 0

    @abstractmethod
    def actions(self, situation: Situation) -> object:
        """Return an action for each of the batch's B users."""

    def slates(self, situation: Situation) -> Tensor:
        action, batch = self.actions(situation), situation.batch
        if self.action_kind == "fusion":
            assert situation.env is not None
            return situation.env.fusion_slates(action)[situation.asked]
        converter = self._converter_for(situation)
        slates = converter.checked(action, len(batch), CPU)
        converter.candidates, batch = situation.candidates, situation.for_ranking(batch)
        if self.action_kind == "hyper":
            return converter.slates(slates, batch, None)[situation.asked]
        own = slates[situation.asked, : situation.slate_size]
        rule = RepeatRule(self._catalogue_in(situation))
        slates = rule(own, batch[situation.asked], situation.candidates)[0]
        self._replaced += int((slates != own).sum())
        self._shown += slates.numel()
        return slates

    def notes(self) -> list[str]:
        if not self._replaced:
            return []
        return [
            f"{self._replaced / self._shown:.1%} of the items that {self.name} chose had been "
            f"shown in the session, before the last {HISTORY}. Unseen items with the next best "
            "logged rates were shown in their place, which understates a personalised policy. "
            "To show its own next choices, give `top_unseen` the observation as it was received."
        ]

    def _catalogue_in(self, situation: Situation) -> Catalogue:
        """Return the catalogue whose item vectors and features its actions refer to."""
        env = situation.home or situation.env
        return self.catalogue if env is None else env.simulator.catalogue

    def _searches_index(self, situation: Situation) -> bool:
        retrieval = "auto" if situation.env is None else situation.env.settings.retrieval
        return situation.candidates is None and is_indexed(retrieval, self.catalogue.n_items, False)

    def _converter_for(self, situation: Situation) -> Actions:
        """Building one copies the item vectors, so the last one is kept."""
        catalogue, size = self._catalogue_in(situation), situation.slate_size
        if self.action_kind == "slate":
            size = self.slate_size or size
        shape = size, self._searches_index(situation)
        last = self._converter
        if last is None or last[0] is not catalogue or last[1] != shape:
            last = self._converter = catalogue, shape, ACTIONS[self.action_kind](catalogue, *shape)
        return last[2]


class ObservationFunction(Agent):
    """A user's function of the batched env's (B, WIDTH) tensor."""

    is_repeatable = False

    def __init__(
        self, name: str, catalogue: Catalogue, function: Callable[[Any], object], action_kind: str
    ) -> None:
        super().__init__(name, catalogue)
        self.code = function
        self.action_kind = action_kind

    def actions(self, situation: Situation) -> object:
        return self.code(situation.visible)


@runtime_checkable
class Predictor(Protocol):
    """A model with Stable-Baselines3's interface."""

    def predict(self, observation: Any, *, deterministic: bool) -> tuple[Any, Any]: ...


class GymnasiumAgent(Agent):
    """A model or a function that was trained through the Gymnasium or RLlib adapters."""

    is_repeatable = False

    def __init__(
        self,
        name: str,
        catalogue: Catalogue,
        model: Predictor | Callable[[Any], object],
        action_kind: str,
        observation: str,
    ) -> None:
        """`observation` is the adapters' setting: `features` or `ids`."""
        super().__init__(name, catalogue)
        self.code = model
        self.action_kind = action_kind
        self._observation = observation
        self._features: tuple[Catalogue, int, Features] | None = None

    def actions(self, situation: Situation) -> object:
        features, visible = self._features_for(situation), situation.visible
        array = (visible if self._observation == "ids" else features(visible)).numpy()
        if isinstance(self.code, Predictor):
            return self.code.predict(array, deterministic=True)[0]
        return self.code(array)

    def _features_for(self, situation: Situation) -> Features:
        catalogue, size = self._catalogue_in(situation), situation.slate_size
        last = self._features
        if last is None or last[0] is not catalogue or last[1] != size:
            features = Features(catalogue, size)
            width = WIDTH if self._observation == "ids" else features.width
            self._check_space("observation", (width,))
            self._check_space("action", ACTIONS[self.action_kind](catalogue, size).space.shape)
            last = self._features = catalogue, size, features
        return last[2]

    def _check_space(self, name: str, shape: tuple[int, ...]) -> None:
        space = getattr(self.code, f"{name}_space", None)
        if space is not None and space.shape != shape:
            raise InputError(
                f"the model's {name}s have shape {space.shape}, and this env's have {shape}. "
                "Use the simulator, task, `observation` and `action` that it was trained with."
            )
