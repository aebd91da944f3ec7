"""What tables say about items, apart from any logged row."""

from dataclasses import dataclass, field
from typing import Self

import pandas as pd

from kuaisim.data.attributes import Attributes

Content = pd.Series | pd.DataFrame
"""Each item's text, or a row of its vector's numbers. It is indexed by id, and may lack items."""


@dataclass(frozen=True)
class ItemLayout:
    """How the log's item tables were read. A simulator keeps it, to read new items alike."""

    lists: dict[str, str] = field(default_factory=dict)
    """The separator of each feature that holds lists, unless it is a usual one."""
    bins: dict[str, list[float]] = field(default_factory=dict)
    """For each feature that was cut into bins, the number at which each bin begins."""
    text: list[str] = field(default_factory=list)
    """The columns of text, which the `encoder` embeds."""
    encoder: str = ""
    vectors: list[str] = field(default_factory=list)
    """The column of lists, or the columns of numbers, that gave the vectors."""


@dataclass(frozen=True)
class NewItems:
    """Items without rows. The ids are text, and index the other fields."""

    ids: pd.Index
    features: pd.DataFrame
    titles: pd.Series | None
    content: Content | None

    def without(self, known: pd.Index) -> Self:
        ids = self.ids[~self.ids.isin(known.astype(str))]
        titles, content = (among(part, ids) for part in (self.titles, self.content))
        assert not isinstance(titles, pd.DataFrame)
        return type(self)(ids, self.features.reindex(ids), titles, content)

    def notes(self, known: Attributes) -> list[str]:
        """Say what the simulator, whose items have the `known` attributes, cannot use."""
        notes = []
        for name in known.columns:
            values = self.features[name].explode().dropna().astype(str)
            unknown = values[~(f"{name}=" + values).isin(known.names)]
            if len(unknown):
                notes.append(
                    f"{unknown.index.nunique():,} new item(s) have a {name} that the simulator "
                    f"does not know, such as {unknown.iloc[0]!r:.80}. It counts as missing."
                )
        if self.content is not None and len(self.content) < len(self.ids):
            notes.append(
                f"{len(self.ids) - len(self.content):,} new item(s) have no "
                f"{'text' if self.content.ndim == 1 else 'vector'}, and get the average vector."
            )
        return notes


def among(content: Content | None, ids: pd.Index) -> Content | None:
    """Keep the entries of these ids, in their order."""
    return None if content is None else content.loc[ids[ids.isin(content.index)]]
