"""The benchmark's subsets, each of which picks the same rows out of any copy of a data set."""

from collections.abc import Callable
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Literal, NamedTuple

import pandas as pd

from kuaisim.core.errors import InputError
from kuaisim.core.seeding import derive_seed
from kuaisim.data.dataset import RawLog
from kuaisim.data.readers.jester import JOKES, read_jester
from kuaisim.data.readers.kuairand import read_kuairand
from kuaisim.data.readers.rows import SizeLimits

Reader = Callable[[Path, SizeLimits], RawLog]
SubsetName = Literal["kuairand-v1", "jester-v1"]
HELD_OUT_PEOPLE = 573
"""Of the 973 who rated every joke. The fit keeps the other 400."""


class Subset(NamedTuple):
    data_set: str
    reader: Reader
    """The reader of the whole data set, by whose files its folder is found."""
    read: Reader


def _kuairand(folder: Path, limits: SizeLimits) -> RawLog:
    return read_kuairand(folder, limits, standard_since=date(2022, 4, 25))


def _jester(folder: Path, limits: SizeLimits) -> RawLog:
    """Keep the listed people. Of those who rated every joke, hold out the first by a hash."""
    _, _, listed = Path(__file__).with_name("jester_people.txt").read_text().partition("\n")
    log = read_jester(folder, limits, pd.Index(listed.split()))
    rows = log.rows
    ids = {"user": rows.user_ids[rows.table["user"]], "item": rows.item_ids[rows.table["item"]]}
    likes = pd.DataFrame(ids).assign(like=rows.feedback[:, 0])
    counts = likes.groupby("user")["item"].agg(["size", "nunique"])
    complete = counts.index[(counts == JOKES).all(axis=1)]
    if len(complete) <= HELD_OUT_PEOPLE:
        raise InputError(
            f"jester-v1 holds out {HELD_OUT_PEOPLE} people who rated each joke once, and only "
            f"{len(complete)} of its people in {folder} did. Give the whole of "
            "jester_dataset_1_1.zip, without --max-users or --max-items."
        )
    held_out = sorted(complete, key=lambda user: derive_seed(user, "held out"))[:HELD_OUT_PEOPLE]
    kept = ~likes["user"].isin(held_out).to_numpy()
    rest = replace(
        rows,
        table=rows.table[kept].reset_index(drop=True),
        feedback=rows.feedback[kept],
        dropped=rows.dropped | {"held-out people": int((~kept).sum())},
    )
    labels = likes[~kept].pivot(index="user", columns="item", values="like")
    return replace(log, rows=rest, held_out=labels)


SUBSETS: dict[SubsetName, Subset] = {
    "kuairand-v1": Subset("KuaiRand-Pure", read_kuairand, _kuairand),
    "jester-v1": Subset("Jester", read_jester, _jester),
}
