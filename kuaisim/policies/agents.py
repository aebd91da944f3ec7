"""Runs a policy that was trained through the Gymnasium or RLlib adapters, on NumPy arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from kuaisim.core.errors import InputError
from kuaisim.envs.base import TaskEnv
from kuaisim.envs.features import Features
from kuaisim.simulator.observation import WIDTH


@runtime_checkable
class Predictor(Protocol):
    """A model with Stable-Baselines3's interface."""

    def predict(self, observation: Any, *, deterministic: bool) -> tuple[Any, Any]: ...


@dataclass(frozen=True)
class FeaturePolicy:
    model: Predictor | Callable[[Any], object]
    observation: str | None
    """The adapters' `observation`. It is `features` unless it is `ids`."""

    def acting_in(self, env: TaskEnv) -> Callable[[Tensor], object]:
        model, features = self.model, Features(env.simulator.catalogue, env.settings.slate_size)
        is_flat = self.observation != "ids"
        given = (features.width if is_flat else WIDTH,)
        for name, shape in (("observation", given), ("action", env.actions.space.shape)):
            space = getattr(model, f"{name}_space", None)
            if space is not None and space.shape != shape:
                raise InputError(
                    f"the model's {name}s have shape {space.shape}, and this env's have {shape}. "
                    "Use the simulator, task, `observation` and `action` that it was trained with."
                )

        def act(observation: Tensor) -> object:
            array = (features(observation) if is_flat else observation).numpy()
            if isinstance(model, Predictor):
                return model.predict(array, deterministic=True)[0]
            return model(array)

        return act
