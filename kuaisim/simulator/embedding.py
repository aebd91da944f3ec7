"""Turning the items' text or vectors into the numbers that the models learn from."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from kuaisim.core.devices import CPU
from kuaisim.core.errors import InputError, first_line
from kuaisim.core.seeding import seeded
from kuaisim.data.dataset import Dataset
from kuaisim.data.items import Content

_COMPONENTS, _ITEMS_PER_COMPONENT = 64, 3
"""With more components than either allows, they would describe only the items at hand."""
_LENGTH_WEIGHT = 0.25
"""A text's vector ends with this multiple of its length's logarithm. The encoder averages over the
words, which hides how much there is to read."""
_SAMPLED_ITEMS = 2**15


@dataclass(frozen=True)
class Projection:
    """Maps vectors to their principal components, whose variances add up to 1.

    So the vectors' unit does not matter, and they weigh about as much as one categorical feature.
    """

    mean: Tensor
    axes: Tensor

    @classmethod
    def fit(cls, vectors: Tensor) -> Self:
        sample = vectors[:: 1 + len(vectors) // _SAMPLED_ITEMS].double()
        if (sample == sample[:1]).all():
            raise InputError(
                "the items that pass the filter all have the same text or vector, or none. Check "
                "item_text or item_vectors, or remove that key."
            )
        mean = sample.mean(0)
        variances, axes = torch.linalg.eigh((sample - mean).T @ (sample - mean) / len(sample))
        count = min(_COMPONENTS, 1 + len(sample) // _ITEMS_PER_COMPONENT)
        variances, axes = variances.flip(0)[:count], axes.flip(1)[:, :count]
        axes = axes[:, variances > 1e-9 * variances[0]]
        axes = axes * axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()
        return cls(mean.float(), (axes / variances.sum().sqrt()).float())

    def of(self, vectors: Tensor, owners: pd.Index, ids: pd.Index) -> Tensor:
        """Return a row for each of `ids`. One that is not among the vectors' `owners` is zero."""
        components = torch.zeros(len(ids), self.axes.shape[1])
        if not len(vectors):
            return components
        if vectors.shape[1] != len(self.mean):
            raise InputError(
                f"the new items' vectors have {vectors.shape[1]:,} numbers, and those of the "
                f"simulator's items had {len(self.mean):,}. Compute both in the same way."
            )
        components[ids.get_indexer(owners)] = (vectors - self.mean) @ self.axes
        return components


def embedded(dataset: Dataset, device: torch.device = CPU) -> tuple[Dataset, Projection | None]:
    """Return the data set with its items' text or vectors among their attributes."""
    content = dataset.item_content
    if content is None:
        return dataset, None
    vectors = vectors_of(content, dataset.item_layout.encoder, device)
    projection = Projection.fit(vectors)
    components = projection.of(vectors, content.index, dataset.item_ids)
    attributes = replace(dataset.item_attributes, vectors=components)
    return replace(dataset, item_attributes=attributes), projection


def vectors_of(content: Content, encoder: str, device: torch.device = CPU) -> Tensor:
    if isinstance(content, pd.DataFrame):
        return torch.from_numpy(np.array(content, np.float32, order="C"))
    if content.empty:
        return torch.zeros(0, 1)
    places, texts = pd.factorize(content)
    with seeded(0):  # Loading a model draws random numbers.
        model = _load(encoder, device)
    vectors = model.encode(texts.tolist(), normalize_embeddings=True, show_progress_bar=False)
    vectors = np.column_stack([vectors, _LENGTH_WEIGHT * np.log([*map(len, texts)])])
    return torch.from_numpy(vectors.astype(np.float32)[places])


def _load(name: str, device: torch.device) -> Any:
    """Load a sentence encoder. The network is used only if there is no copy on this machine."""
    try:
        from huggingface_hub import file_exists
        from sentence_transformers import SentenceTransformer
    except ImportError:
        raise InputError(
            "item_text needs a sentence encoder. Install it as kuaisim[text], or give vectors of "
            "your own as item_vectors."
        ) from None
    # Whatever the library raises, and it has many kinds of error, the cure is the same.
    with _quiet():
        with suppress(Exception):
            return SentenceTransformer(name, device=str(device), local_files_only=True)
        try:
            if not Path(name).is_absolute():
                # This fails at once without a network, where a download would retry for minutes.
                file_exists(name, "config.json")
            return SentenceTransformer(name, device=str(device))
        except Exception as error:
            if Path(name).is_absolute():
                cure = "That folder must hold a model that sentence-transformers saved."
            else:
                cure = (
                    "Its first use downloads it from Hugging Face, so check its name and the "
                    "network. Without a network, give a folder with a copy as text_encoder, or "
                    "vectors of your own as item_vectors."
                )
            cause = first_line(error).rstrip(".")
            raise InputError(
                f"the text encoder {name} cannot be loaded ({cause:.200}). {cure}"
            ) from error


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the libraries' progress bars, and their warning about each attempt to connect."""
    from transformers.utils import logging as bars

    had_bars, disabled = bars.is_progress_bar_enabled(), logging.root.manager.disable
    bars.disable_progress_bar()
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(disabled)
        if had_bars:
            bars.enable_progress_bar()
