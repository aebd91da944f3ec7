"""Adding items without rows to a stored simulator.

Every table of the items gains rows, and no earlier row changes. A new item's row is what the fitted
items' rows lead one to expect of its features, unless it counts logged rows.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from kuaisim.core.errors import InputError
from kuaisim.core.serialization import Bundle, Part
from kuaisim.data.attributes import Attributes
from kuaisim.data.items import NewItems
from kuaisim.data.prepare import MAX_ITEMS
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.embedding import Projection, vectors_of
from kuaisim.simulator.item_vectors import content_vectors
from kuaisim.simulator.models.posterior.model import Posterior
from kuaisim.simulator.models.posterior.new_items import predicted, with_new_items
from kuaisim.simulator.production_ranker import ProductionRanker

CHECKED = "checked_"
"""A part with this prefix holds the tensors that differ in a fit that never saw the test rows."""
NEEDS_POSTERIOR = (
    "new items need the default response model, because only it knows how uncertain they are. Fit "
    "a log of all the items shown, and leave out the model and the preset."
)
_OTHER_SCALE = 2
_NEVER_SHOWN = -50.0
"""The logarithm of a new item's share of the log."""

Tensors = dict[str, Tensor]


def with_items(bundle: Bundle, new: NewItems) -> tuple[dict[str, Any], dict[str, Part]]:
    """Return the manifest's entries and the files of the simulator that has these items too."""
    catalogue = Catalogue.from_stored(bundle)
    ids = catalogue.item_ids.append(_typed_ids(new.ids, catalogue.item_ids))
    if len(ids) > MAX_ITEMS:
        raise InputError(
            f"with {len(new.ids):,} new items, the simulator would have {len(ids):,}, and the "
            f"limit is {MAX_ITEMS:,}. Add fewer."
        )
    # Items that were added earlier come last, and nothing is learned from them.
    n_fitted = int(bundle.tensors("histories")["items"].max()) + 1
    fitted = catalogue.item_attributes.select(slice(n_fitted))
    rows = _Rows(fitted, _attributes(bundle, catalogue.item_attributes, new))
    catalogue = replace(
        rows.catalogue(catalogue), item_ids=ids, item_titles=_titles(catalogue, new)
    )

    parts: dict[str, Part] = {name: bundle.encoded(name) for name in bundle.parts}
    parts |= catalogue.stored()[1]
    parts["similarity"] = {"vectors": catalogue.ranker.content}
    extenders = {
        "model": rows.model,
        "amounts": rows.amounts,
        "exposure": rows.exposure,
        "log": rows.log,
    }
    for name in bundle.parts.keys() & extenders.keys():
        tensors = bundle.tensors(name)
        parts[name] = extended = tensors | extenders[name](tensors)
        if CHECKED + name in bundle.parts:
            checked = tensors | bundle.tensors(CHECKED + name)
            parts[CHECKED + name] = differing(checked | extenders[name](checked), extended)
    return bundle.about, parts


def differing(tensors: Mapping[str, Tensor], others: Mapping[str, Tensor]) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if not tensor.equal(others[name])}


def _typed_ids(texts: pd.Index, known: pd.Index) -> pd.Index:
    if known.dtype.kind not in "iu":
        return texts
    for text in texts:
        try:
            is_exact = str(known.dtype.type(text)) == text
        except (ValueError, OverflowError):
            is_exact = False
        if not is_exact:
            raise InputError(
                f"the log's item ids are whole numbers, and a new item's is {text!r:.80}. Write "
                "the ids alike in both, or give the log's as text."
            )
    return pd.Index([*map(int, texts)], dtype=known.dtype)


def _attributes(bundle: Bundle, known: Attributes, new: NewItems) -> Attributes:
    attributes = known.encode_alike(new.features)
    if new.content is None:
        return attributes
    vectors = vectors_of(new.content, bundle.about["item_layout"]["encoder"])
    projection = Projection(**bundle.tensors("projection"))
    components = projection.of(vectors, new.content.index, new.ids)
    assert known.vectors is not None
    # The regressions are linear, so they must not reach beyond the items that they have seen.
    excess = components.norm(dim=1, keepdim=True) / known.vectors.norm(dim=1).max()
    if excess.median() > _OTHER_SCALE:
        raise InputError(
            f"the new items' vectors are {float(excess.median()):.0f} times as far from the "
            "average as any of the simulator's items. Compute and normalise both in the same way."
        )
    return replace(attributes, vectors=components / excess.clamp_min(1))


def _titles(catalogue: Catalogue, new: NewItems) -> pd.Index | None:
    old = [""] * catalogue.n_items if catalogue.item_titles is None else [*catalogue.item_titles]
    given = {} if new.titles is None else new.titles.to_dict()
    titles = old + [given.get(item_id, "") for item_id in new.ids]
    return pd.Index(titles) if any(titles) else None


class _Rows:
    """Gives each part's tables their rows for the `new` items."""

    def __init__(self, fitted: Attributes, new: Attributes) -> None:
        self._fitted, self._new = fitted, new

    def _expected(self, table: Tensor) -> Tensor:
        return torch.cat([table, predicted(self._fitted, self._new, table)[0]])

    def _filled(self, table: Tensor, value: Tensor | float) -> Tensor:
        rows = torch.as_tensor(value).to(table.dtype)
        return torch.cat([table, rows.expand(len(self._new.codes), *table.shape[1:])])

    def catalogue(self, old: Catalogue) -> Catalogue:
        primary, amounts = old.behaviours.primary_index, old.item_amounts
        if amounts is not None:
            amounts = self._filled(amounts, old.item_counts @ amounts / old.item_counts.sum())
        n_fitted = len(self._fitted.codes)
        content = content_vectors(self._fitted.joined(self._new), n_fitted)[n_fitted:]
        ranker = ProductionRanker(
            item_scores=self._expected(old.ranker.item_scores),
            match_weights=old.ranker.match_weights,
            content=torch.cat([old.ranker.content, content]),
            primary_rates=self._filled(old.ranker.primary_rates, old.base_rates[primary]),
        )
        return replace(
            old,
            item_attributes=old.item_attributes.joined(self._new),
            item_counts=self._filled(old.item_counts, 0),
            item_rates=self._filled(old.item_rates, old.base_rates),
            item_vectors=self._expected(old.item_vectors),
            item_amounts=amounts,
            item_ages=None if old.item_ages is None else self._filled(old.item_ages, 0),
            ranker=ranker,
        )

    def model(self, tensors: Tensors) -> Tensors:
        posterior = Posterior(*(tensors[name] for name in Posterior._fields))
        return with_new_items(posterior, self._fitted, self._new)._asdict()

    def amounts(self, tensors: Tensors) -> Tensors:
        """An amount's factors are log-normal. A class that never has the amount stays zero."""
        items = tensors["items"]
        means, variances = predicted(self._fitted, self._new, items.clamp_min(1e-20).log())
        return {"items": torch.cat([items, (means + variances / 2).exp() * items.any(0)])}

    def exposure(self, tensors: Tensors) -> Tensors:
        """The correction must treat a new item as it does the items that gave it its effects."""
        names = ("towers.item_ids", "popularity", "item_offsets")
        extended = {name: self._expected(tensors[name]) for name in names}
        return extended | {"log_shares": self._filled(tensors["log_shares"], _NEVER_SHOWN)}

    def log(self, tensors: Tensors) -> Tensors:
        return {"block_items": self._filled(tensors["block_items"], False)}
