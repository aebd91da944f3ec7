"""KuaiRec's fully observed labels, and the positives outside them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from kuaisim.core.errors import InputError
from kuaisim.core.paths import PathLike, local_path
from kuaisim.core.seeding import tensor_digest
from kuaisim.data.files.kinds import CATEGORY
from kuaisim.data.files.table import Column, open_table
from kuaisim.data.readers.features import listed_numbers, read_features
from kuaisim.data.readers.kuairand import USER, VIDEO
from kuaisim.data.readers.kuairec import POSITIVE
from kuaisim.data.readers.rows import csv_files, is_among, is_hidden

MAX_CELLS = 50_000_000
MAX_TAGS = 256
_MIN_DENSITY = 0.9


@dataclass(frozen=True)
class Training:
    """The data that a conversational `Method` may learn from, in `kuaisim study kuairec`.

    "Judged" users and items are the U and N of the small matrix. They have the first indices.

    Example:
        ```python
        from kuaisim.extend import Training

        users, items = torch.tensor([0, 1, 1]), torch.tensor([2, 0, 2])
        training = Training(users, items, torch.eye(3).bool(), n_users=2, judged_items=2)
        print(training.items.bincount(minlength=len(training.tags)))  # Each item's positives.
        ```
    """

    users: Tensor
    """(R,) the user of each positive pair outside the small matrix."""
    items: Tensor
    """(R,) the item of each of those pairs."""
    tags: Tensor
    """(all items, T) whether each item has each of the T tags."""
    n_users: int
    """The number of all users, judged or not."""
    judged_items: int
    """N, the number of items that a dialogue can recommend."""


@dataclass(frozen=True)
class Labels:
    positives: Tensor
    """(U, N) booleans: the small matrix."""
    training: Training
    notes: tuple[str, ...] = ()

    @property
    def tags(self) -> Tensor:
        """(N, T)"""
        return self.training.tags[: self.training.judged_items]

    @property
    def fingerprint(self) -> str:
        training = self.training
        return tensor_digest(self.positives, training.users, training.items, training.tags)[:16]


def read_labels(data: PathLike) -> Labels:
    """Read the label tables in a folder, or the official matrices if it has no label tables."""
    if not (folder := local_path(data)).is_dir():
        raise InputError(f"{folder} is not a folder. Give KuaiRec's unpacked folder.")
    categories = _require(folder, "item_categories")
    tags = listed_numbers(read_features(categories, VIDEO, {"feat": CATEGORY})["feat"])
    known = {"video_id": (tags.index, categories.name)}
    if users := _find(folder, "user_features"):
        known["user_id"] = (read_features(users, USER, {}).index, users.name)
    tagged = (tags.explode().dropna().index.unique(), f"{categories.name} with a tag")

    if file := _find(folder, "small_positives"):
        listed = _require(folder, "small_videos")
        videos = pd.Index(_ids(listed, {"video_id": tagged}, [VIDEO])["video_id"].unique())
        if videos.empty:
            raise InputError(f"{listed} has no rows. List every video of the small matrix.")
        small = _positives(file, known | {"video_id": (videos, listed.name)})
        outside = _positives(_require(folder, "big_positives*"), known)
        return _assemble(small, pd.Index(small["user_id"].unique()), videos, outside, tags)

    file, big = _require(folder, "small_matrix"), _require(folder, "big_matrix")
    pairs = _ids(file, known | {"video_id": tagged}, [USER, VIDEO])
    small_users, videos = (pd.Index(pairs[name].unique()) for name in pairs)
    if (density := len(pairs) / max(1, len(small_users) * len(videos))) < _MIN_DENSITY:
        raise InputError(
            f"{file} has {density:.1%} of its cells, so it is not the fully observed matrix. "
            "Give the whole file, or label tables."
        )
    small, outside = (_positives(path, known, by_ratio=True) for path in (file, big))
    return _assemble(small, small_users, videos, outside, tags)


_Known = dict[str, tuple[pd.Index, str]]
"""For each column, the ids that it may hold and the name of the file that lists them."""


def _assemble(
    small: pd.DataFrame, users: pd.Index, videos: pd.Index, outside: pd.DataFrame, tags: pd.Series
) -> Labels:
    """Index the labels. Ids are sorted, so the order of the files' rows has no effect."""
    if len(users) * len(videos) > MAX_CELLS:
        raise InputError(
            f"the small matrix has {len(users):,} users and {len(videos):,} videos, and the limit "
            f"is {MAX_CELLS:,} cells. Give a part of it."
        )
    inside = outside["user_id"].isin(users) & outside["video_id"].isin(videos)
    if inside.all():
        raise InputError("every training positive is inside the small matrix. Give others.")
    outside = outside[~inside]
    all_users = users.sort_values().append(pd.Index(outside["user_id"]).difference(users))
    all_videos = videos.sort_values().append(pd.Index(outside["video_id"]).difference(videos))

    def indices(pairs: pd.DataFrame) -> tuple[Tensor, Tensor]:
        keys = all_users.get_indexer(pd.Index(pairs["user_id"])) * len(all_videos)
        keys = np.sort(keys + all_videos.get_indexer(pd.Index(pairs["video_id"])))
        return torch.tensor(keys // len(all_videos)), torch.tensor(keys % len(all_videos))

    positives = torch.zeros(len(users), len(videos), dtype=torch.bool)
    positives[indices(small)] = True
    each = tags.reindex(all_videos).reset_index(drop=True).explode().dropna()
    codes, names = pd.factorize(each, sort=True)
    if len(names) > MAX_TAGS:
        raise InputError(f"the videos have {len(names):,} tags, and the limit is {MAX_TAGS}.")
    has_tag = torch.zeros(len(all_videos), len(names), dtype=torch.bool)
    has_tag[each.index.tolist(), codes.tolist()] = True
    note = f"{inside.sum():,} training positives are inside the small matrix, and are left out."
    training = Training(*indices(outside), has_tag, len(all_users), len(videos))
    return Labels(positives, training, (note,) * bool(inside.any()))


def _positives(path: Path, known: _Known, by_ratio: bool = False) -> pd.DataFrame:
    pairs = _ids(path, known, [USER, VIDEO], POSITIVE if by_ratio else None, listed=not by_ratio)
    if pairs.empty:
        cause = "no watch_ratio is over 2" if by_ratio else "it has no rows"
        raise InputError(f"{path} has no positives: {cause}. Give the whole file.")
    return pairs


def _ids(
    path: Path,
    known: _Known,
    columns: list[Column],
    only: Column | None = None,
    listed: bool = False,
) -> pd.DataFrame:
    """Read the distinct rows for which `only` holds. If `listed`, every row must be a positive."""
    extra = [POSITIVE.name] if listed else []
    with open_table([path], [it.name for it in (*columns, only) if it], extra) as table:
        for column in (*columns, *filter(None, [only])):
            table.check(column)
        for column in columns:
            if column.name in known:
                ids, origin = known[column.name]
                unknown = f"NOT {is_among(table, table.value(column), ids)}"
                hint = f"That id is unknown: it is not in {origin}. Use the ids of one release."
                table.reject_first(column.name, unknown, hint)
        if listed and POSITIVE.name in table.names:
            hint = "Every row of this table must be a positive, over 2. Remove the others."
            table.reject_first(POSITIVE.name, f"NOT {table.value(POSITIVE)}", hint)
        where = table.value(only) if only else "true"
        return table.frame({it.name: it for it in columns}, where).drop_duplicates()


def _find(folder: Path, pattern: str) -> Path | None:
    folders = [folder, *folder.glob("*/"), *folder.glob("*/*/")]
    paths = [path for it in folders for path in csv_files(it, pattern)]
    paths = sorted(path for path in paths if not is_hidden(path.relative_to(folder)))
    if len(paths) > 1:
        raise InputError(f"{folder} has both {paths[0]} and {paths[1]}. Keep one.")
    return paths[0] if paths else None


def _require(folder: Path, pattern: str) -> Path:
    if (path := _find(folder, pattern)) is None:
        raise InputError(
            f"{folder} has no {pattern}.csv. It needs item_categories.csv, with either "
            "small_matrix.csv and big_matrix.csv, or the label tables small_positives.csv, "
            "small_videos.csv and big_positives.csv."
        )
    return path
