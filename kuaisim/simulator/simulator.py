"""A simulator: a catalogue, the users' logged histories, and the models that were fitted."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Self
from warnings import warn

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from kuaisim.core.devices import CPU, moved, on, resolve_device
from kuaisim.core.errors import InputError, ResultWarning
from kuaisim.core.paths import Location, PathLike
from kuaisim.core.plugins.sources import SentPlugins, plugins_to_send, source_digest
from kuaisim.core.seeding import in_fixed_order, one_thread, seeded
from kuaisim.core.serialization import Bundle
from kuaisim.data.custom.description import FeatureTable, VectorTable
from kuaisim.data.custom.item_tables import read_new_items
from kuaisim.data.history import Histories
from kuaisim.data.items import ItemLayout, NewItems
from kuaisim.simulator.amounts import AmountModel
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.correction import CorrectedResponses, Correction, Responses
from kuaisim.simulator.leaving import LeaveModel
from kuaisim.simulator.models.base import ScoredModel
from kuaisim.simulator.new_items import NEEDS_POSTERIOR, with_items
from kuaisim.simulator.report import FitReport
from kuaisim.simulator.response import Preset
from kuaisim.simulator.returns import ReturnModel
from kuaisim.simulator.slate_effects import PositionModel, RepeatModel
from kuaisim.simulator.stored_form import (
    FORMAT,
    read_exposure,
    read_response_model,
    read_small_model,
    without_test_rows,
)
from kuaisim.simulator.stored_log import StoredLog


class Simulator:
    """Simulated users. Get them from `fit` or `load_simulator`, and step them with `make`.

    A simulator is always built from its stored form, so a new one and its reloaded copy are equal.

    Example:
        ```python
        simulator = kuaisim.load_simulator("sims/kuairand")
        tags = simulator.catalogue.item_attribute("tag")
        print(simulator.item_ids[tags.has(3).numpy()])  # The log's ids of the items with tag 3.
        ```
    """

    def __init__(self, bundle: Bundle) -> None:
        self._stored: Bundle | Location = bundle
        about = bundle.about
        self._plugin_sources: dict[str, str] = about.get("plugin_sources", {})
        self.name: str = about["name"]
        """The name of the log that it was fitted to."""
        self.preset: Preset = about["preset"]
        """The preset with which it was fitted: `calibrated` or `paper`."""
        self.checksum = bundle.checksum
        """A digest of everything that it stores. Equal simulators have equal checksums."""
        self.fit_report: dict[str, Any] = about["fit"]
        """What the fit measured, such as the model's scores on the held-out rows."""
        self.report = FitReport.from_dict(self.fit_report) if "model" in self.fit_report else None
        """The same as typed parts. It is None for a known truth and for a refit."""
        self.catalogue = Catalogue.from_stored(bundle)
        """The `Catalogue`, which holds the ids, the item attributes such as tags, and
        statistics."""
        self.histories = Histories(self.catalogue.n_users, **bundle.tensors("histories"))
        """The logged rows from which the users start, as `Histories`."""
        self.similarity = bundle.tensors("similarity")["vectors"]
        """(N, 32) unit vectors of the items' features. They are zero if there are no features."""
        self.model_name: str = about["model"]
        with one_thread(), seeded(0):
            self.model = read_response_model(bundle, self.catalogue)
            self.start_states = self.model.start(self.histories)
            self.exposure = read_exposure(bundle, self.catalogue)
            """The exposure model, or None if release 0.1.0 fitted this simulator."""
        self.correction: Correction | None = None
        """The selection correction, or None if this simulator has none."""
        if "correction" in bundle.parts:
            self.correction = Correction(**bundle.tensors("correction"))
        self.amount_model: AmountModel | None = None
        """The model of amounts, or None if the log has no amounts."""
        if "amounts" in bundle.parts:
            self.amount_model = AmountModel(**bundle.tensors("amounts"))
        self.returns: ReturnModel | None = None
        """The return model, or None if the log has no timestamps or no users."""
        if "returns" in bundle.parts:
            self.returns = ReturnModel(self.catalogue).requires_grad_(False)
            self.returns.load_state_dict(bundle.tensors("returns"))
        self.leave_model = read_small_model(LeaveModel, self.fit_report.get("leaving"))
        """When users leave, or None if the log does not have enough whole sessions."""
        self.position_model = read_small_model(PositionModel, self.fit_report.get("positions"))
        """The effect of an item's position, or None if the log has no positions."""
        self.repeat_model = read_small_model(RepeatModel, self.fit_report.get("repeats"))
        """The effect of showing an item again, or None if the log has too few repeats."""

    @classmethod
    def by_reference(cls, folder: Location) -> Self:
        """Load from a folder that every node can read, and that does not change.

        It keeps no second copy in its stored form, and Ray sends it as the folder's name.
        """
        simulator = cls(FORMAT.read(folder))
        drop_stored_form(simulator, folder)
        return simulator

    @property
    def _bundle(self) -> Bundle:
        return self._stored if isinstance(self._stored, Bundle) else FORMAT.read(self._stored)

    @cached_property
    def log(self) -> StoredLog | None:
        """The log's split and its randomised rows, or None if this simulator does not keep them.

        A known truth, a refit, the paper preset and release 0.1.0's simulators do not.
        """
        bundle = self._bundle
        if self.report is None or "log" not in bundle.parts:
            return None
        return StoredLog.from_stored(bundle, self.catalogue, self.histories, self.report)

    @cached_property
    def now(self) -> pd.Timestamp | None:
        """The time of the log's last row in UTC, or None if this simulator keeps no times."""
        if self.log is None or self.log.times is None:
            return None
        return pd.Timestamp(int(self.log.times.max()), unit="ms", tz="UTC")

    @cached_property
    def match_factors(self) -> tuple[Tensor, Tensor]:
        """The users' and the items' factors under the exposure model."""
        assert self.exposure is not None
        device = self.similarity.device
        with one_thread(), on(device), in_fixed_order(device):
            return self.exposure.factors(self.histories)

    def training_rows(self) -> pd.DataFrame:
        """Return the logged rows that `compare` does not test on, to train a ranker with.

        The columns are `user_id`, `item_id`, the behaviours, the amounts and, if the log has times,
        `timestamp` in UTC. Each user's rows are in order.
        """
        return self._logged_rows(is_test=False)

    def test_rows(self) -> pd.DataFrame:
        """Return the other logged rows, in the same columns, to measure a ranker on."""
        return self._logged_rows(is_test=True)

    def _logged_rows(self, is_test: bool) -> pd.DataFrame:
        if self.log is None:
            raise InputError("this simulator does not record its held-out rows. Fit a new one.")
        kept = (self.log.split.test == is_test).cpu()
        rows = moved(self.histories, CPU).select(kept)
        table = pd.DataFrame(
            {"user_id": self.user_ids[rows.users], "item_id": self.item_ids[rows.items]}
        )
        table[list(self.behaviours)] = rows.feedback.long().numpy()
        if rows.amounts is not None:
            table[list(self.amounts)] = rows.amounts.numpy()
        if self.log.times is not None:
            times = self.log.times.cpu()[kept].numpy()
            table["timestamp"] = pd.to_datetime(times, unit="ms", utc=True)
        return table

    def reward(
        self,
        user_ids: Any,
        slates: Any,
        histories: Any = None,
        weights: Mapping[str, float] | None = None,
        pessimism: float = 0,
        **settings: Any,
    ) -> NDArray[np.float64]:
        """Return the L-rewards that an env gives these slates on average, at the first request.

        It draws nothing and changes nothing, so the same slate always gets the same reward.

        Args:
            user_ids: B of the log's user ids. They may repeat.
            slates: B lists of K of the log's item ids, or a (B, K) array.
            histories: B lists of item ids, of any length, in place of each user's last 50 logged
                items. All of them count as seen, and under `repeats="fitted"` as seen with no
                response. They do not change a user's taste.
            weights: Each behaviour's or amount's weight, as in the env's `reward_weights`.
            pessimism: How many standard deviations of a slate's reward, over 16 worlds, to
                subtract from it.
            **settings: The env's `rho`, `repeats`, `history`, `positions`,
                `selection_correction`, `context` and `world`.

        Returns:
            (B,) rewards.

        Example:
            ```python
            simulator = kuaisim.load_simulator("sims/kuairand")
            slates = simulator.item_ids[:12].reshape(2, 6)
            print(simulator.reward(simulator.user_ids[:2], slates, pessimism=1))
            ```
        """
        from kuaisim.envs.rewards import rewards_in_ids  # The rules are the envs' own.

        return rewards_in_ids(self, user_ids, slates, histories, weights, pessimism, settings)

    @cached_property
    def kept_rewards(self) -> dict[str, Any]:
        """What `reward` built for its latest few settings."""
        return {}

    def with_items(self, table: pd.DataFrame | PathLike, id: str = "item_id") -> "Simulator":
        """Return a simulator that also has these new items, which it knows only by their features.

        Each responds as the logged items with such features do, and its uncertainty makes it differ
        between worlds. The other items keep their indices and their responses.

        Args:
            table: A DataFrame or a file with a row for each item. It needs the columns that gave
                the simulator's items their features, and their text or vectors. Items that the
                simulator already has are left as they are.
            id: The table's column of ids.

        Returns:
            The new `Simulator`. This one does not change.

        Example:
            ```python
            simulator = kuaisim.load_simulator("sims/kuairand")
            features = dict.fromkeys(simulator.catalogue.item_attributes.columns) | {"tag": 3}
            print(simulator.with_items(pd.DataFrame({"item_id": [900_001], **features})))
            ```
        """
        stored = self._bundle.about.get("item_layout")
        if stored is None or not self.model.has_worlds:
            raise InputError(NEEDS_POSTERIOR)
        layout, attributes = ItemLayout(**stored), self.catalogue.item_attributes
        given = FeatureTable.parse({"file": table, "id": id})
        vectors = VectorTable(file=given.file, id=given.id) if layout.vectors else None
        new = read_new_items(given, vectors, id, layout, attributes.columns)
        new = new.without(self.catalogue.item_ids)
        no_items = ["The table has no item that the simulator lacks, so none is added."]
        for note in new.notes(attributes) if len(new.ids) else no_items:
            warn(note, ResultWarning, stacklevel=2)
        return with_new_items(self, new)

    def responses(
        self, share: float, context: Mapping[str, object] | None, world: int | None = None
    ) -> Responses:
        """Return the responses to a policy's items, with this share of the correction."""
        if context and self.preset == "paper":
            raise InputError("context: the paper preset ignores contexts. Remove the key.")
        model, correction = self.model, self.correction
        if world is not None:
            if not model.has_worlds:
                raise InputError(
                    f"world: this simulator's model, {self.model_name}, has no posterior to draw "
                    "a world from. Remove the key, or fit a log of impressions with the default "
                    "model."
                )
            model = model.in_world(world)
            correction = correction and correction.in_world(world)
        codes = self.catalogue.contexts.codes_of(context or {}).to(self.similarity.device)
        if correction is None or not (share or codes.any()):
            return Responses(model)
        assert isinstance(model, ScoredModel)
        assert self.exposure is not None
        scaled, popularity = correction.scaled(share), self.exposure.popularity
        return CorrectedResponses(model, scaled, self.match_factors, popularity, codes)

    def source_notes(self) -> list[str]:
        """Warn if the response model is a plug-in that has been edited since the fit."""
        return [
            f"The source of {name} has changed since this simulator was fitted, so its users may "
            "respond differently. Restore that source, or fit again."
            for name, saved in self._plugin_sources.items()
            if source_digest(name) != saved
        ]

    @one_thread()
    def before_test(self) -> Self:
        """Return the simulator of the log without its test rows, for checks on those rows.

        Its users start from their earlier rows, and its models never saw a test response. It shares
        the few coefficients of the selection correction, the positions and the return model.
        Train against it if you will score the result on `test_rows()`.

        Example:
            ```python
            earlier = kuaisim.load_simulator("sims/kuairand").before_test()
            print(earlier.reward(earlier.user_ids[:1], [earlier.item_ids[:6]]))
            ```
        """
        if self.log is None:
            raise InputError("this simulator keeps no test rows. Fit it to a log again.")
        return type(self)(without_test_rows(self._bundle, self.log, self.catalogue))

    @property
    def n_items(self) -> int:
        """N, the number of items."""
        return self.catalogue.n_items

    @property
    def behaviours(self) -> tuple[str, ...]:
        """The behaviours' names, in the order of a feedback tensor's last dimension."""
        return self.catalogue.behaviours.names

    @property
    def amounts(self) -> tuple[str, ...]:
        """The names of the non-negative outcomes, such as watch time, that are drawn too."""
        return tuple(self.catalogue.amounts)

    @property
    def item_ids(self) -> NDArray[Any]:
        """Each item's id in the log, by item index."""
        return np.asarray(self.catalogue.item_ids)

    @property
    def user_ids(self) -> NDArray[Any]:
        """Each user's id in the log, by user index."""
        return np.asarray(self.catalogue.user_ids)

    def to(self, device: str | torch.device) -> Self:
        """Return the same simulator with its models and catalogue on `device`."""
        device = resolve_device(device)
        if device == self.similarity.device:
            return self
        copy = type(self)(self._bundle)
        copy.log = self.log
        copy.catalogue = moved(copy.catalogue, device)
        copy.histories = moved(copy.histories, device)
        copy.similarity = moved(copy.similarity, device)
        copy.start_states = moved(copy.start_states, device)
        copy.correction = moved(copy.correction, device)
        copy.amount_model = moved(copy.amount_model, device)
        with on(device):
            copy.model.to(device).eval()
            for module in filter(None, (copy.returns, copy.exposure)):
                module.to(device)
        return copy

    def save(self, path: PathLike | Location) -> None:
        """Write the simulator to a folder or URI, which `load_simulator` can open."""
        FORMAT.write(path, self._bundle)

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickled, (self._stored, plugins_to_send(self.model_name))

    def __deepcopy__(self, memo: object) -> Self:
        """Skip the copy: a simulator never changes, and Gymnasium and RLlib copy freely."""
        return self

    def __repr__(self) -> str:
        return f"<Simulator {self.name}: {len(self.user_ids):,} users, {self.n_items:,} items>"


def drop_stored_form(simulator: Simulator, folder: Location) -> None:
    """Free the memory of a simulator's stored form. `folder` has a copy that does not change."""
    _ = simulator.log  # It is decoded now, so that using it does not read the folder again.
    simulator._stored = folder


@one_thread()
def with_new_items(simulator: Simulator, new: NewItems) -> Simulator:
    if not len(new.ids):
        return simulator
    return Simulator(FORMAT.pack(*with_items(simulator._bundle, new)))


def _unpickled(stored: Bundle | Location, plugins: SentPlugins) -> Simulator:
    plugins.install()
    return Simulator(stored) if isinstance(stored, Bundle) else Simulator.by_reference(stored)


SimulatorLike = Simulator | PathLike


def load_simulator(path: PathLike | Location) -> Simulator:
    """Open a stored simulator, and verify its checksums.

    Args:
        path: A folder or URI that `kuaisim fit` or `Simulator.save` wrote.

    Returns:
        The `Simulator`.

    Example:
        ```python
        simulator = kuaisim.load_simulator("sims/kuairand")
        print(simulator.behaviours, simulator.n_items)
        ```
    """
    return Simulator(FORMAT.read(path))


def as_simulator(simulator: SimulatorLike | None) -> Simulator:
    if isinstance(simulator, Simulator):
        return simulator
    if simulator is None:
        raise InputError("no simulator was given. Set `simulator` to a folder from `kuaisim fit`.")
    return load_simulator(simulator)
