"""The two forms of a log: `RawLog`, as a reader returns it, and `Dataset`, after filtering.

`split_rows` divides a `Dataset` into the rows for training, validation and testing.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from kuaisim.core.errors import InputError
from kuaisim.data.attributes import Attributes
from kuaisim.data.behaviours import Behaviours
from kuaisim.data.contexts import Contexts
from kuaisim.data.history import Histories
from kuaisim.data.items import Content, ItemLayout, NewItems

DayRanges = tuple[tuple[int, int], ...]
"""The first and last day of each run of days, in order. Days count from 1970."""
DAY_MS = 86_400_000
_NAMED_RANGES = 10


def empty_ranges(logged_days: ArrayLike) -> DayRanges:
    days = np.unique(logged_days)
    before = np.flatnonzero(np.diff(days) > 1)
    return tuple((int(days[index]) + 1, int(days[index + 1]) - 1) for index in before)


def date_of(day: int) -> str:
    return str(np.datetime64(day, "D"))


def empty_day_notes(ranges: DayRanges) -> list[str]:
    if not ranges:
        return []
    count = sum(last - first + 1 for first, last in ranges)
    named = ", ".join(
        date_of(first) if first == last else f"{date_of(first)} to {date_of(last)}"
        for first, last in ranges[:_NAMED_RANGES]
    )
    if len(ranges) > _NAMED_RANGES:
        named += f" and {len(ranges) - _NAMED_RANGES:,} more range(s)"
    return [
        f"Nothing was logged for anybody on {count:,} day(s): {named}. Those days are "
        "treated as unobserved, so return gaps across them are censored, not counted as churn."
    ]


def end_time(times: Tensor) -> Tensor:
    """Return the time at which these rows end. A few stray late ones do not move it."""
    return times.kthvalue(len(times) - len(times) // 1000).values


SplitKind = Literal["days", "last_rows", "last_share"]
Shape = Literal["impressions", "events", "slates", "positives"]


@dataclass(frozen=True)
class Rows:
    """The R rows of a log as they were read, before filtering and sorting."""

    user_ids: pd.Index
    item_ids: pd.Index
    table: pd.DataFrame
    """Its columns `user` and `item` index the ids. With timestamps, it also has `time` (Unix ms),
    `day` (since 1970) and, unless a session is a day, `session`. It may have `request` and
    `propensity`, and in place of times an `order`."""
    feedback: NDArray[np.bool_]  # (R, F)
    read: dict[str, int]
    """How many `rows`, `users` and `items` the files have."""
    dropped: dict[str, int]  # Row counts, by reason.
    duplicates: int
    """How many rows repeat an earlier one in every column. They are kept."""
    context: pd.DataFrame | None = None
    """A categorical column of text for each context column, in the order of `table`."""
    empty_days: DayRanges = ()
    """The days without a row in the whole log, before any of it was cut or filtered."""
    amounts: pd.DataFrame | None = None
    """A column of non-negative numbers for each amount, in the order of `table`."""

    def __len__(self) -> int:
        return len(self.table)


@dataclass(frozen=True)
class RawLog:
    """A log as its reader returns it, with the log's own ids."""

    name: str
    files: tuple[str, ...]
    behaviours: Behaviours
    rows: Rows
    user_features: pd.DataFrame
    """Indexed by id. Each entry is a category, a list of categories or missing."""
    item_features: pd.DataFrame
    session_rule: str
    """What a session is, in words."""
    split: SplitKind = "days"
    unbiased: Rows | None = None
    """Rows whose items no recommender chose. The response model is never trained on them."""
    randomised: bool = False
    """Whether the items of `unbiased` were drawn uniformly. If not, it is a dense block of users
    and items that was cut out of the log."""
    random_rates: dict[str, float] = field(default_factory=dict)
    """The stated rates of some behaviours on uniformly drawn items."""
    partial: bool = False
    """Whether the log holds only some of each user's rows, which distorts sessions and gaps."""
    shape: Shape = "impressions"
    """How the files hold the rows. With `positives`, every row has the one behaviour."""
    anonymous: bool = False
    """Whether the log has no user ids, so that each "user" is a session, a request or a row."""
    notes: tuple[str, ...] = ()
    """Messages that tell the user which choices the reader made for them."""
    fit_notes: tuple[str, ...] = ()
    """Further messages, which matter only to a simulator that is fitted to the log."""
    guessed_keys: dict[str, Any] | None = None
    """The whole description by which a custom log was read, if its behaviours were guessed."""
    item_titles: pd.Series | None = None
    """Text that is indexed by id, if the log has titles. It may lack some items."""
    item_content: Content | None = None
    item_layout: ItemLayout = field(default_factory=ItemLayout)
    new_items: NewItems | None = None
    """Every item of the item tables, if the description asks for those without rows."""
    held_out: pd.DataFrame | None = None
    """The (users, items) labels, by id, of people who are left out of `rows` to score policies."""


@dataclass(frozen=True)
class Dataset:
    """A filtered log. Users and items are indices into `user_ids` and `item_ids`."""

    name: str
    behaviours: Behaviours
    user_ids: pd.Index
    item_ids: pd.Index
    user_attributes: Attributes
    item_attributes: Attributes
    rows: Histories
    times: Tensor
    """(R,) Unix milliseconds."""
    days: Tensor
    """(R,) days since 1970, in the log's time zone."""
    session_keys: Tensor
    """(R,) keys that are equal for the rows of one session of a user."""
    timed: bool
    """Whether the log has timestamps. If not, all days are 0 and `times` is an arbitrary order."""
    split: SplitKind
    contexts: Contexts = field(default_factory=Contexts)
    unbiased: "Dataset | None" = None
    """The `RawLog`'s unbiased rows of these users and items. It also defines the next three."""
    randomised: bool = False
    random_rates: dict[str, float] = field(default_factory=dict)
    partial: bool = False
    empty_days: DayRanges = ()
    """The days, between the first row and the last, on which nothing was logged for anybody."""
    notes: tuple[str, ...] = ()
    amounts: tuple[str, ...] = ()
    """The names of the columns of `rows.amounts`."""
    request_keys: Tensor | None = None
    """(R,) keys that are equal for the rows of one request of a user, if the log has requests."""
    whole_sessions: bool = False
    """Whether a session is a real visit, from a session id or idle time, and not merely a day."""
    positives_only: bool = False
    anonymous: bool = False
    propensities: Tensor | None = None
    """(R,) the probability with which the logging policy chose each row's item, if it is known."""
    item_titles: pd.Index | None = None
    """Each item's title or "", if any item has one. No model learns from them."""
    item_content: Content | None = None
    """The items' text or vectors. A fit begins by turning them into `item_attributes.vectors`."""
    item_layout: ItemLayout = field(default_factory=ItemLayout)
    new_items: NewItems | None = None
    """The items that are added once the fit is done."""

    def select(self, rows: Tensor) -> Self:
        """Keep the rows marked in the (R,) mask, and all the users and items."""
        columns = {}
        for name in ("times", "days", "session_keys", "request_keys", "propensities"):
            column = getattr(self, name)
            if column is not None:
                columns[name] = column[rows]
        return replace(self, rows=self.rows.select(rows), **columns)

    def past_lengths(self) -> Tensor:
        """(R,) how many of the user's rows have an earlier timestamp. A prediction sees those."""
        positions = self.rows.positions
        first_of_its_time = (positions == 0) | (self.times != self.times.roll(1))
        starts = torch.arange(len(positions)).where(first_of_its_time, 0)
        return positions[starts.cummax(0).values]

    def visits(self) -> pd.DataFrame:
        """Return a row for each user and active day, with `user`, `day`, `rows` and two more.

        `days_left` counts the days after the visit, until the log ends or has an empty day. `gap`
        is the number of days until the user's next visit. It is missing unless that falls on one
        of those days.
        """
        rows = pd.DataFrame({"user": self.rows.users.numpy(), "day": self.days.numpy()})
        sessions = rows.groupby(["user", "day"]).size().rename("rows").reset_index()
        day = sessions["day"]
        ends = np.array([first - 1 for first, _ in self.empty_days] + [np.iinfo(np.int64).max])
        days_left = pd.Series(ends[ends.searchsorted(day)]).clip(upper=day.max()) - day
        gap = sessions.groupby("user")["day"].shift(-1) - day
        return sessions.assign(gap=gap.where(gap <= days_left), days_left=days_left)

    def date_range(self) -> tuple[str, str] | None:
        if not self.timed:
            return None
        first, last = (date_of(int(day)) for day in self.days.aminmax())
        return first, last


HELD_OUT_SHARE = 0.15
HELD_OUT_ROWS = 5
_MIN_DAYS = 3
_KNOWN_SHARE = 0.5
"""Users, or items, turn over if those of the training days have less than this of the test rows."""


@dataclass(frozen=True)
class Split:
    """Three (R,) masks that partition the rows."""

    train: Tensor
    valid: Tensor
    test: Tensor

    def sizes(self) -> dict[str, int]:
        return {part: int(mask.sum()) for part, mask in vars(self).items()}


def split_rows(dataset: Dataset) -> Split:
    """Hold out the last days, or else each user's last rows, as `dataset.split` says."""
    if dataset.split == "days":
        return _by_days(dataset)
    users = dataset.rows.users
    held_out = _held_out_rows(dataset.rows, dataset.split)
    if not held_out.any():
        raise InputError(
            f"no user of {dataset.name} has enough rows to hold any out. Give longer histories."
        )
    ages = _ages_with_ties_shuffled(dataset)
    train = ages >= 2 * held_out[users]
    test = ages < held_out[users]
    return Split(train, ~train & ~test, test)


def with_default_split(dataset: Dataset) -> Dataset:
    """Keep the split by days, unless it cannot show what users like and `last_share` can.

    Days are preferred because no training row is then later than a test row. `last_share` leaks
    what other users did later, which passes for taste if items go stale.
    """
    rows = dataset.rows
    own_rows = int(_held_out_rows(rows, "last_share").sum())
    n_days = len(dataset.days.unique())
    if dataset.anonymous or not own_rows:
        return dataset
    if n_days < _MIN_DAYS:
        cause = f"the log has rows on only {n_days} day(s)"
    else:
        split = _by_days(dataset)
        known_users, known_items = (
            column[split.train].bincount(minlength=size)[column[split.test]] > 0
            for column, size in ((rows.users, rows.n_users), (rows.items, len(dataset.item_ids)))
        )
        share = float(known_users.float().mean())
        if share >= _KNOWN_SHARE or known_users.sum() >= own_rows:
            return dataset
        cause = f"only {share:.0%} of the test days' rows are of users who have training rows"
        if known_items.float().mean() < _KNOWN_SHARE:
            note = (
                f"The last days are held out, although {cause}, so the fit may find little taste. "
                "The items go stale, and --split last_share would mistake the time of a user's "
                "visit for their taste."
            )
            return replace(dataset, notes=(*dataset.notes, note))
    note = (
        f"The last {HELD_OUT_SHARE:.0%} of each user's rows are held out (--split last_share), and "
        f"not the last days, because {cause}. So some training rows are later than other users' "
        "test rows."
    )
    return replace(dataset, split="last_share", notes=(*dataset.notes, note))


def _held_out_rows(rows: Histories, kind: SplitKind) -> Tensor:
    """Return how many test rows each of the U users has."""
    if kind == "last_rows":
        return (rows.lengths // 3).clamp_max(HELD_OUT_ROWS)
    return (HELD_OUT_SHARE * rows.lengths + 0.5).long()


def _ages_with_ties_shuffled(dataset: Dataset) -> Tensor:
    """Return `Histories.ages`, with a user's rows of one time in an arbitrary order.

    Those rows are sorted by item, so that the same items would be held out of every basket.
    """
    rows = dataset.rows
    pairs = rows.users * len(dataset.item_ids) + rows.items
    hashes = torch.from_numpy((pd.util.hash_array(pairs.numpy()) >> 40).astype(np.int64))
    moments = rows.starts[rows.users] + dataset.past_lengths()
    order = (moments * 2**24 + hashes).argsort(stable=True)
    return torch.empty_like(order).scatter_(0, order, rows.ages)


def _by_days(dataset: Dataset) -> Split:
    """Test on the last 15% of the days that have rows, and validate on as many before them."""
    days = dataset.days.unique()
    if len(days) < _MIN_DAYS:
        raise InputError(
            f"{dataset.name} has rows on {len(days)} day(s), and training, validation and test "
            f"need one each. Give a log of {_MIN_DAYS} days or more, or use --split last_share."
        )
    held_out = max(1, int(HELD_OUT_SHARE * len(days) + 0.5))
    train = dataset.days < days[-2 * held_out]
    test = dataset.days >= days[-held_out]
    return Split(train, ~train & ~test, test)
