"""The catalogue, which holds everything that a policy may know about the users and items."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, TypeVar, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from kuaisim.core.errors import InputError, unknown
from kuaisim.core.serialization import Bundle, Part
from kuaisim.data.attributes import Attribute, Attributes
from kuaisim.data.behaviours import Behaviours
from kuaisim.data.contexts import Contexts
from kuaisim.data.dataset import Dataset
from kuaisim.data.files.sources import check_exact_ids
from kuaisim.simulator.item_vectors import VECTOR_WIDTH as VECTOR_WIDTH
from kuaisim.simulator.item_vectors import content_vectors, item_vectors
from kuaisim.simulator.production_ranker import ProductionRanker


@dataclass(frozen=True)
class LogIndex:
    """All that is needed to call a ranker in the log's own ids. It takes no fitting."""

    behaviours: Behaviours
    """The F kinds of feedback, as `Behaviours`."""
    user_ids: pd.Index
    """Each user's id in the log, by user index."""
    item_ids: pd.Index
    """Each item's id in the log, by item index."""
    item_counts: Tensor
    """(N,) how often each item was shown."""
    item_titles: pd.Index | None = field(default=None, kw_only=True)
    """Each item's title by item index, or None if the log has no titles. An item without one has
    the empty text."""

    @property
    def n_users(self) -> int:
        """U, the number of users."""
        return len(self.user_ids)

    @property
    def n_items(self) -> int:
        """N, the number of items."""
        return len(self.item_ids)

    def user_indices(self, ids: Iterable[object]) -> Tensor:
        """Look up the log's user ids, given as text or numbers. An unknown id gives -1."""
        return torch.tensor(self._user_texts.get_indexer(as_text(ids)))

    def item_indices(self, ids: Iterable[object]) -> Tensor:
        """Look up the log's item ids, given as text or numbers. An unknown id gives -1."""
        return torch.tensor(self._item_texts.get_indexer(as_text(ids)))

    @cached_property
    def _user_texts(self) -> pd.Index:
        return self.user_ids.astype(str)

    @cached_property
    def _item_texts(self) -> pd.Index:
        return self.item_ids.astype(str)


def as_text(ids: Any) -> pd.Index:
    """Convert ids to text. pandas often turns integers into floats, and 7.0 still means id 7."""
    values = pd.Series(ids)
    check_exact_ids(values)
    values = values.convert_dtypes()
    if values.dtype == object:  # The ids are of mixed types.
        values = values.map(_without_decimals)
    return pd.Index(values.astype(str).str.strip())


def _without_decimals(value: object) -> object:
    return f"{value:.0f}" if isinstance(value, float) and value.is_integer() else value


T = TypeVar("T")
PRIOR_ROWS = 20
"""An item's rates are smoothed with this many rows at the overall rate."""


@dataclass(frozen=True)
class Catalogue(LogIndex):
    """Ids, features and statistics. The statistics come from the training rows only.

    A scenario, a rule or a metric has it as `self.simulator.catalogue`, and an algorithm or an
    encoder as `self.problem.catalogue`. Tensors hold indices, and not the log's ids.

    Example:
        ```python
        catalogue = kuaisim.load_simulator("sims/kuairand").catalogue
        print(catalogue.item_attributes.columns)  # The names that `item_attribute` takes.
        tags = catalogue.item_attribute("tag")
        click_rates = catalogue.item_rates[:, catalogue.behaviours.primary_index]
        print(click_rates[tags.has(3)].mean())
        ```
    """

    user_attributes: Attributes
    """The users' features. `.columns` lists them, and `.column(name)` gives an `Attribute`."""
    item_attributes: Attributes
    """The items' features. `.columns` lists the names that `item_attribute` takes, and
    `.vectors` has up to 64 principal components of their text or vectors, or is None."""
    base_rates: Tensor
    """(F,) the share of rows with each behaviour."""
    item_rates: Tensor
    """(N, F) each item's smoothed rate of each behaviour."""
    item_vectors: Tensor
    """(N, 32) the public item vectors, by which a hyper-action scores the items."""
    user_sessions: Tensor
    """(U,) on how many days each user came."""
    ranker: ProductionRanker
    contexts: Contexts
    amounts: dict[str, float] = field(default_factory=dict)
    """The A amounts' names, each with its scale: the 95th percentile of its values above 0."""
    item_amounts: Tensor | None = None
    """(N, A) each item's smoothed mean amounts, if there are any."""
    item_ages: Tensor | None = None
    """(N,) the days from each item's last row to the log's last day, if the log has times."""

    def item_labels(self, items: Tensor) -> list[str]:
        """Return a label for each item: its title, or its id as text if it has no title.

        Args:
            items: A 1-D tensor of item indices, such as one slate.

        Example:
            ```python
            catalogue = kuaisim.load_simulator("sims/kuairand").catalogue
            print(catalogue.item_labels(catalogue.item_counts.topk(3).indices))
            ```
        """
        if items.dim() != 1 or items.is_floating_point() or items.dtype == torch.bool:
            raise InputError(
                f"item_labels takes a 1-D tensor of item indices, and was given {items.dtype} "
                f"of shape {tuple(items.shape)}. Give integers, such as one slate."
            )
        indices = items.tolist()
        for index in indices:
            if not 0 <= index < self.n_items:
                raise InputError(
                    f"no item has the index {index}. Give indices from 0 to {self.n_items - 1}, "
                    "and not the log's ids."
                )
        ids = self._item_texts.take(indices).tolist()
        if self.item_titles is None:
            return ids
        titles = self.item_titles.take(indices)
        return [title or item_id for title, item_id in zip(titles, ids, strict=True)]

    def reward_weights(self, given: Mapping[str, float]) -> tuple[Tensor, Tensor]:
        """Return the (F,) weights of the behaviours, and the (A,) weights of the amounts."""
        names = [*self.behaviours.names, *self.amounts]
        for name in given:
            if name not in names:
                raise unknown("behaviour or amount" if self.amounts else "behaviour", name, names)
        weights = torch.tensor([float(given.get(name, 0)) for name in names])
        return weights[: len(self.behaviours)], weights[len(self.behaviours) :]

    def dynamics_weights(self, given: dict[str, float] | None) -> dict[str, float] | None:
        """Return the reward weights that leaving and returning depend on, or None for the default.

        Those rules assume the scale of the behaviours, so a reward with an amount is not used.
        """
        return None if any((given or {}).get(name) for name in self.amounts) else given

    def item_attribute(self, name: str) -> Attribute:
        """Return one of the items' features, such as `tag`, as an `Attribute`."""
        columns = self.item_attributes.columns
        if name not in columns:
            hint = f"They have: {', '.join(columns)}." if columns else "They have none."
            raise InputError(
                f"the simulator's items have no attribute {name!r}. {hint} Name another, or fit "
                "a log whose item features include it."
            )
        return self.item_attributes.column(name)

    def derived(self, build: Callable[["Catalogue"], T]) -> T:
        """Return `build(self)`, made once, so that every network shares a large, fixed table."""
        if build not in self._derived:
            with torch.inference_mode(False):
                self._derived[build] = build(self)
        return cast(T, self._derived[build])

    @cached_property
    def _derived(self) -> dict[object, object]:
        return {}

    @classmethod
    def from_training(cls, train: Dataset, collaborative: bool = True) -> Self:
        rows = train.rows
        n_items = len(train.item_ids)
        counts = torch.bincount(rows.items, minlength=n_items).float()
        positives = torch.zeros(n_items, len(train.behaviours))
        positives.index_add_(0, rows.items, rows.feedback.float())
        base_rates = (positives.sum(0) + 0.5) / (len(rows) + 1)
        rates = (positives + PRIOR_ROWS * base_rates) / (counts[:, None] + PRIOR_ROWS)
        leave_one_out = (positives + PRIOR_ROWS * base_rates)[rows.items] - rows.feedback.float()
        leave_one_out /= counts[rows.items, None] - 1 + PRIOR_ROWS
        visitors = torch.tensor(train.visits()["user"].to_numpy())
        return cls(
            behaviours=train.behaviours,
            user_ids=train.user_ids,
            item_ids=train.item_ids,
            user_attributes=train.user_attributes,
            item_attributes=train.item_attributes,
            base_rates=base_rates,
            item_counts=counts,
            item_rates=rates,
            item_vectors=item_vectors(train, base_rates, rates, collaborative),
            user_sessions=visitors.bincount(minlength=rows.n_users),
            ranker=ProductionRanker.fit(
                train, content_vectors(train.item_attributes), rates, leave_one_out
            ),
            contexts=train.contexts,
            item_titles=train.item_titles,
            **_amount_statistics(train, counts),
        )

    def stored(self) -> tuple[dict[str, Any], dict[str, Part]]:
        """Return the manifest's entries and the files. Per-user data goes only in `users`."""
        about: dict[str, Any] = {
            "behaviours": self.behaviours.model_dump(),
            "user_features": self.user_attributes.names,
            "item_features": self.item_attributes.names,
        }
        if self.contexts.values:
            about["contexts"] = self.contexts.values
        if self.amounts:
            about["amounts"] = list(self.amounts.items())
        tables = {name: getattr(self, name) for name in _STATISTICS}
        statistics = {name: table for name, table in tables.items() if table is not None}
        if self.item_attributes.vectors is not None:
            statistics["content_vectors"] = self.item_attributes.vectors
        items = _table(self.item_ids, self.item_attributes)
        if self.item_titles is not None:
            items["title"] = self.item_titles
        return about, {
            "users": _table(self.user_ids, self.user_attributes).assign(
                sessions=self.user_sessions.numpy()
            ),
            "items": items,
            "statistics": statistics,
            "ranker": vars(self.ranker),
        }

    @classmethod
    def from_stored(cls, bundle: Bundle) -> Self:
        users, items = bundle.table("users"), bundle.table("items")
        statistics = bundle.tensors("statistics")
        attributes = _attributes(items, bundle.about["item_features"])
        attributes = replace(attributes, vectors=statistics.pop("content_vectors", None))
        return cls(
            behaviours=Behaviours.model_validate(bundle.about["behaviours"]),
            user_ids=pd.Index(users["id"], name=None),
            item_ids=pd.Index(items["id"], name=None),
            user_attributes=_attributes(users, bundle.about["user_features"]),
            item_attributes=attributes,
            user_sessions=torch.tensor(users["sessions"].to_numpy()),
            ranker=ProductionRanker(**bundle.tensors("ranker")),
            contexts=Contexts(bundle.about.get("contexts", {})),
            amounts=dict(bundle.about.get("amounts", [])),
            item_titles=pd.Index(items["title"].tolist()) if "title" in items else None,
            **statistics,
        )


_STATISTICS = (
    "base_rates",
    "item_counts",
    "item_rates",
    "item_vectors",
    "item_amounts",
    "item_ages",
)


def item_ages(items: Tensor, days: Tensor, n_items: int) -> Tensor:
    """Return `Catalogue.item_ages`, given (R,) rows. An item without a row is older than all."""
    ages = (days.max() - days).int()
    youngest = ages.new_full((n_items,), torch.iinfo(ages.dtype).max)
    return youngest.scatter_reduce_(0, items, ages, "amin")


def _amount_statistics(train: Dataset, counts: Tensor) -> dict[str, Any]:
    values = train.rows.amounts
    if values is None:
        return {}
    scales = [
        float(np.quantile(column[column > 0], 0.95)) if column.any() else 1.0
        for column in values.T.numpy()
    ]
    totals = torch.zeros(len(counts), len(scales)).index_add_(0, train.rows.items, values)
    return {
        "amounts": dict(zip(train.amounts, scales, strict=True)),
        "item_amounts": (totals + PRIOR_ROWS * values.mean(0)) / (counts[:, None] + PRIOR_ROWS),
    }


def _table(ids: pd.Index, attributes: Attributes) -> pd.DataFrame:
    return pd.DataFrame({"id": ids, "features": list(attributes.codes.numpy())})


def _attributes(table: pd.DataFrame, names: list[str]) -> Attributes:
    return Attributes(torch.tensor(np.stack(table["features"].tolist())), tuple(names))
