"""KuaiRec (Gao et al., CIKM 2022): its reader, and its fully observed labels."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from kuaisim.core.errors import InputError
from kuaisim.core.paths import PathLike, local_path
from kuaisim.core.seeding import tensor_digest
from kuaisim.data.behaviours import Behaviours
from kuaisim.data.dataset import RawLog, Rows
from kuaisim.data.files.folders import csv_files, is_hidden, single_file
from kuaisim.data.files.kinds import CATEGORY, DAY, TIME, threshold
from kuaisim.data.files.table import Column, InputTable, open_table
from kuaisim.data.readers.features import listed_numbers, read_features
from kuaisim.data.readers.kuairand import USER, VIDEO, read_users, watch_time
from kuaisim.data.readers.rows import RowSchema, SizeLimits, read_rows

POSITIVE = Column("watch_ratio", threshold(">", 2))
"""The KuaiRec paper's definition of a positive."""
_WATCH_RATIOS = {
    "like": POSITIVE.kind,
    "finished": threshold(">=", 1),
    "half_watched": threshold(">=", 0.5),
}
_UNTIMED = RowSchema(
    USER,
    VIDEO,
    {name: Column("watch_ratio", kind) for name, kind in _WATCH_RATIOS.items()},
    time=None,
    time_zone="Asia/Shanghai",
)


def read_kuairec(folder: Path, limits: SizeLimits) -> RawLog:
    """Read the big matrix as the log and the small one as unbiased rows, or the small one alone."""
    log, *small = csv_files(folder, "big_matrix") + csv_files(folder, "small_matrix")
    video_file = single_file(folder, "item_categories")
    user_files = csv_files(folder, "user_features")
    rows = _rows(log, limits)
    tags = read_features(video_file, VIDEO, {"feat": CATEGORY})["feat"]
    return RawLog(
        name=folder.name,
        files=tuple(path.name for path in (log, *small, *user_files, video_file)),
        behaviours=Behaviours(names=tuple(_WATCH_RATIOS), primary="like"),
        rows=rows,
        user_features=read_users(user_files[0]) if user_files else pd.DataFrame(),
        item_features=listed_numbers(tags).to_frame("tag"),
        session_rule="a user's rows of one date",
        unbiased=_rows(small[0], SizeLimits(), among=rows) if small else None,
    )


def _rows(path: Path, limits: SizeLimits, among: Rows | None = None) -> Rows:
    optional = ["timestamp", "date", "play_duration"]
    with open_table([path], ["user_id", "video_id", "watch_ratio"], optional) as table:
        timed = "timestamp" in table.names and table.has_row(f"{table.text('timestamp')} <> ''")
        day = Column("date", DAY) if "date" in table.names else None
        schema = replace(_UNTIMED, amounts=watch_time(table, "play_duration"))
        if timed:
            schema = replace(schema, time=Column("timestamp", TIME.or_nothing), day=day)
        return read_rows(table, schema, limits, among)


MAX_PAIRS = 50_000_000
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
    """KuaiRec's small matrix, in which every user saw every video, and the data outside it."""

    positives: Tensor
    """(U, N) booleans: the small matrix."""
    training: Training
    notes: tuple[str, ...] = ()

    @property
    def tags(self) -> Tensor:
        """(N, T) whether each item of the small matrix has each tag."""
        return self.training.tags[: self.training.judged_items]

    @property
    def fingerprint(self) -> str:
        training = self.training
        return tensor_digest(self.positives, training.users, training.items, training.tags)[:16]


class _KnownIds(NamedTuple):
    """The ids that a column may hold, and the name of the file that lists them."""

    ids: pd.Index
    origin: str


_Known = dict[str, _KnownIds]
"""The known ids, by the name of their column."""


def read_labels(data: PathLike) -> Labels:
    """Read the label tables in a folder, or the official matrices if it has no label tables."""
    folder = local_path(data)
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give KuaiRec's unpacked folder.")
    categories = _require(folder, "item_categories")
    tags = listed_numbers(read_features(categories, VIDEO, {"feat": CATEGORY})["feat"])
    known = {"video_id": _KnownIds(tags.index, categories.name)}
    user_file = _find(folder, "user_features")
    if user_file:
        known["user_id"] = _KnownIds(read_features(user_file, USER, {}).index, user_file.name)
    # A dialogue opens with one of its target's tags, so the small matrix's videos need one.
    tagged = _KnownIds(tags.explode().dropna().index.unique(), f"{categories.name} with a tag")
    if _find(folder, "small_positives"):
        return _from_label_tables(folder, tags, known, tagged)
    return _from_matrices(folder, tags, known, tagged)


def _from_label_tables(folder: Path, tags: pd.Series, known: _Known, tagged: _KnownIds) -> Labels:
    """Read tables that list only the positives, which are far smaller than the matrices."""
    video_file = _require(folder, "small_videos")
    videos = pd.Index(_ids(video_file, {"video_id": tagged}, [VIDEO])["video_id"].unique())
    if videos.empty:
        raise InputError(f"{video_file} has no rows. List every video of the small matrix.")
    small_known = known | {"video_id": _KnownIds(videos, video_file.name)}
    small = _positives(_require(folder, "small_positives"), small_known)
    outside = _positives(_require(folder, "big_positives*"), known)
    return _assemble(small, pd.Index(small["user_id"].unique()), videos, outside, tags)


def _from_matrices(folder: Path, tags: pd.Series, known: _Known, tagged: _KnownIds) -> Labels:
    small_file = _require(folder, "small_matrix")
    big_file = _require(folder, "big_matrix")
    pairs = _ids(small_file, known | {"video_id": tagged}, [USER, VIDEO])
    users = pd.Index(pairs["user_id"].unique())
    videos = pd.Index(pairs["video_id"].unique())
    density = len(pairs) / max(1, len(users) * len(videos))
    if density < _MIN_DENSITY:
        raise InputError(
            f"{small_file} has {density:.1%} of its pairs of a user and a video, so it is not the "
            "fully observed matrix. Give the whole file, or label tables."
        )
    small = _positives(small_file, known, by_ratio=True)
    outside = _positives(big_file, known, by_ratio=True)
    return _assemble(small, users, videos, outside, tags)


def _assemble(
    small: pd.DataFrame, users: pd.Index, videos: pd.Index, outside: pd.DataFrame, tags: pd.Series
) -> Labels:
    """Index the labels. Ids are sorted, so the order of the files' rows has no effect."""
    if len(users) * len(videos) > MAX_PAIRS:
        raise InputError(
            f"the small matrix has {len(users):,} users and {len(videos):,} videos, and the limit "
            f"is {MAX_PAIRS:,} pairs. Give a part of it."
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
    item_tags = tags.reindex(all_videos).reset_index(drop=True).explode().dropna()
    codes, names = pd.factorize(item_tags, sort=True)
    if len(names) > MAX_TAGS:
        raise InputError(f"the videos have {len(names):,} tags, and the limit is {MAX_TAGS}.")
    has_tag = torch.zeros(len(all_videos), len(names), dtype=torch.bool)
    has_tag[item_tags.index.tolist(), codes.tolist()] = True
    note = f"{inside.sum():,} training positives are inside the small matrix, and are left out."
    training = Training(*indices(outside), has_tag, len(all_users), len(videos))
    return Labels(positives, training, (note,) if inside.any() else ())


def _positives(path: Path, known: _Known, by_ratio: bool = False) -> pd.DataFrame:
    """Read the pairs whose watch ratio is over 2, or else a table in which all are positives."""
    required = [USER, VIDEO, POSITIVE] if by_ratio else [USER, VIDEO]
    with open_table([path], [column.name for column in required], [POSITIVE.name]) as table:
        _check_columns(table, required, known)
        if not by_ratio and POSITIVE.name in table.names:
            hint = "Every row of this table must be a positive, over 2. Remove the others."
            table.reject_first(POSITIVE.name, f"NOT {table.value(POSITIVE)}", hint)
        where = table.value(POSITIVE) if by_ratio else "true"
        pairs = table.frame({"user_id": USER, "video_id": VIDEO}, where).drop_duplicates()
    if pairs.empty:
        cause = "no watch_ratio is over 2" if by_ratio else "it has no rows"
        raise InputError(f"{path} has no positives: {cause}. Give the whole file.")
    return pairs


def _ids(path: Path, known: _Known, columns: list[Column]) -> pd.DataFrame:
    """Read the distinct rows of some columns of ids."""
    with open_table([path], [column.name for column in columns]) as table:
        _check_columns(table, columns, known)
        return table.frame({column.name: column for column in columns}).drop_duplicates()


def _check_columns(table: InputTable, columns: list[Column], known: _Known) -> None:
    for column in columns:
        table.check(column)
    for column in columns:
        if column.name in known:
            ids, origin = known[column.name]
            hint = f"That id is unknown: it is not in {origin}. Use the ids of one release."
            table.reject_first(column.name, f"NOT {table.is_among(column, ids)}", hint)


def _find(folder: Path, pattern: str) -> Path | None:
    """Find a CSV file in a folder, or up to two levels below it."""
    searched = [folder, *folder.glob("*/"), *folder.glob("*/*/")]
    paths = [path for place in searched for path in csv_files(place, pattern)]
    paths = sorted(path for path in paths if not is_hidden(path.relative_to(folder)))
    if len(paths) > 1:
        raise InputError(f"{folder} has both {paths[0]} and {paths[1]}. Keep one.")
    return paths[0] if paths else None


def _require(folder: Path, pattern: str) -> Path:
    path = _find(folder, pattern)
    if path is None:
        raise InputError(
            f"{folder} has no {pattern}.csv. It needs item_categories.csv, with either "
            "small_matrix.csv and big_matrix.csv, or the label tables small_positives.csv, "
            "small_videos.csv and big_positives.csv."
        )
    return path
