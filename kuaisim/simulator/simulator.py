"""A simulator: a catalogue, the users' logged histories, a response model and a return model."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from kuaisim.core.devices import moved, on
from kuaisim.core.errors import InputError
from kuaisim.core.paths import Location, PathLike
from kuaisim.core.seeding import one_thread, seeded
from kuaisim.core.serialization import Bundle, Format
from kuaisim.data.history import Histories
from kuaisim.simulator.catalogue import Catalogue, content_vectors
from kuaisim.simulator.models.registry import MODELS
from kuaisim.simulator.response import Preset, ResponseModel
from kuaisim.simulator.return_model import ReturnModel

FORMAT = Format("simulator", version=1, remake="kuaisim fit")


class Simulator:
    """Simulated users. Get them from `fit` or `load_simulator`, and step them with `make`.

    A simulator is always built from its stored form, so a new one and its reloaded copy are equal.
    """

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        about = bundle.about
        self.name: str = about["name"]
        self.preset: Preset = about["preset"]
        self.checksum = bundle.checksum
        self.fit_report: dict[str, Any] = about["fit"]
        self.catalogue = Catalogue.from_stored(bundle)
        self.histories = Histories(self.catalogue.n_users, **bundle.tensors("histories"))
        self.similarity = bundle.tensors("similarity")["vectors"]
        """(N, 32) unit vectors of the items' features. They are zero if there are no features."""
        if about["model"] not in MODELS:
            raise InputError(f"unknown response model {about['model']!r}. Upgrade kuaisim.")
        kind = MODELS[about["model"]]
        with one_thread(), seeded(0):
            stored = kind.settings_type.neutral_values() | about["model_settings"]
            settings = kind.settings_type.parse(stored)
            self.model = kind(self.catalogue, settings, self.preset)
            self.model.load_state_dict(bundle.tensors("model"))
            self.model.requires_grad_(False).eval()
            self.start_states = self.model.start(self.histories)
        self.returns: ReturnModel | None = None
        """This is None for a log without timestamps."""
        if "returns" in bundle.parts:
            self.returns = ReturnModel(self.catalogue).requires_grad_(False)
            self.returns.load_state_dict(bundle.tensors("returns"))

    @classmethod
    def assemble(
        cls,
        name: str,
        catalogue: Catalogue,
        histories: Histories,
        model: ResponseModel,
        returns: ReturnModel | None,
        fit_report: Mapping[str, Any],
    ) -> Self:
        about, parts = catalogue.stored()
        about |= {
            "name": name,
            "model": model.name,
            "model_settings": model.settings.model_dump(),
            "preset": model.preset,
            "fit": fit_report,
        }
        parts |= {
            "model": model.state_dict(),
            "similarity": {"vectors": content_vectors(catalogue.item_attributes)},
            "histories": {key: getattr(histories, key) for key in ("users", "items", "feedback")},
        }
        if returns is not None:
            parts["returns"] = returns.state_dict()
        return cls(FORMAT.pack(about, parts))

    @property
    def n_items(self) -> int:
        return self.catalogue.n_items

    @property
    def behaviours(self) -> tuple[str, ...]:
        """The behaviours' names, in the order of a feedback tensor's last dimension."""
        return self.catalogue.behaviours.names

    @property
    def item_ids(self) -> NDArray[Any]:
        """Each item's id in the log, by item index."""
        return np.asarray(self.catalogue.item_ids)

    @property
    def user_ids(self) -> NDArray[Any]:
        """Each user's id in the log, by user index."""
        return np.asarray(self.catalogue.user_ids)

    def to(self, device: torch.device) -> Self:
        """Return the same simulator with its models and catalogue on `device`."""
        if device == self.similarity.device:
            return self
        copy = type(self)(self._bundle)
        for name in ("catalogue", "histories", "similarity", "start_states"):
            setattr(copy, name, moved(getattr(copy, name), device))
        with on(device):
            copy.model.to(device).eval()
            if copy.returns is not None:
                copy.returns.to(device)
        return copy

    def save(self, path: PathLike | Location) -> None:
        """Write the simulator to a folder or URI, which `load_simulator` can open."""
        FORMAT.write(path, self._bundle)

    def __reduce__(self) -> tuple[type[Self], tuple[Bundle]]:
        return type(self), (self._bundle,)

    def __deepcopy__(self, memo: object) -> Self:
        """Skip the copy: a simulator never changes, and Gymnasium and RLlib copy freely."""
        return self

    def __repr__(self) -> str:
        return f"<Simulator {self.name}: {len(self.user_ids):,} users, {self.n_items:,} items>"


SimulatorLike = Simulator | PathLike


def load_simulator(path: PathLike | Location) -> Simulator:
    """Return the simulator in a folder or URI from `kuaisim fit`, after verifying its checksums."""
    return Simulator(FORMAT.read(path))


def as_simulator(simulator: SimulatorLike | None) -> Simulator:
    if isinstance(simulator, Simulator):
        return simulator
    if simulator is None:
        raise InputError("no simulator was given. Set `simulator` to a folder from `kuaisim fit`.")
    return load_simulator(simulator)
