"""The rows of a real log that an estimate can use, with their propensities."""

from dataclasses import dataclass, replace
from datetime import date
from typing import Self

import numpy as np
import pandas as pd
import torch

from kuaisim.core.errors import InputError, unknown
from kuaisim.data.dataset import RawLog, Rows, date_of
from kuaisim.data.prepare import titles_of
from kuaisim.evaluation.off_policy.weighted_log import Array
from kuaisim.simulator.catalogue import LogIndex
from kuaisim.simulator.simulator import Simulator

MAX_POSITIONS = 49
"""The reader counts all later positions as one."""
_UNSEEN_ITEMS = 0.05
_UNEVEN = 0.2
"""In a uniform log, the items' true shares may vary by this share of their mean, unremarked."""


@dataclass(frozen=True)
class LoggedRows:
    """`table` has the columns of `Rows.table`, with `reward`, `propensity` and any `slot`.

    Its users and items are indices into `index`, which is that of the whole log.
    """

    log: RawLog
    index: LogIndex
    table: pd.DataFrame
    is_random_log: bool
    is_uniform: bool
    n_items: int
    """How many different items these rows show."""
    notes: list[str]
    shows_history: bool = True
    """Whether a policy is told of the user's earlier rows."""

    @classmethod
    def of(cls, log: RawLog, uniform: bool, reward_weights: dict[str, float] | None) -> Self:
        rows, is_random_log = _usable_rows(log, uniform)
        table = rows.table.assign(reward=rewards_of(log, rows, reward_weights))
        if is_random_log:
            table["user"] = log.rows.user_ids.get_indexer(rows.user_ids)[table["user"]]
            table["item"] = log.rows.item_ids.get_indexer(rows.item_ids)[table["item"]]
        notes = []
        if rows.context is not None and "position" in rows.context:
            positions = rows.context["position"].cat
            numbers = positions.categories.astype(int)
            ranks = numbers.argsort().argsort()
            if numbers.max() - numbers.min() >= len(numbers):
                notes.append(f"The positions {sorted(numbers)} count as consecutive slots.")
            table["slot"] = ranks.astype(np.int8)[positions.codes]
        counts = np.bincount(table["item"])
        n_items, is_uniform = int(np.count_nonzero(counts)), "propensity" not in table
        if is_uniform:
            table["propensity"] = 1 / n_items
            notes.append(
                f"The {'random log' if is_random_log else 'log'}'s items are taken to be drawn "
                f"uniformly from the {n_items:,} that it shows."
            )
            if (counts == 1).sum() > _UNSEEN_ITEMS * len(table):
                notes.append("Many items show only once, so there were more to draw from.")
        shown = np.bincount(log.rows.table["item"], minlength=len(log.rows.item_ids))
        ids, titles = (log.rows.user_ids, log.rows.item_ids), titles_of(log, log.rows.item_ids)
        index = LogIndex(log.behaviours, *ids, torch.tensor(shown), item_titles=titles)
        return cls(log, index, table, is_random_log, is_uniform, n_items, notes)

    def uniformity_warnings(self) -> list[str]:
        counts = np.bincount(self.table["item"])
        mean, variance = counts[counts > 0].mean(), counts[counts > 0].var()
        by_chance = mean * (1 + 4 * np.sqrt(2 / self.n_items))
        if not self.is_uniform or variance - by_chance < (_UNEVEN * mean) ** 2:
            return []
        return [
            f"These rows do not look uniform: an item is shown from {counts[counts > 0].min():,} "
            f"to {counts.max():,} times. Without its true propensities, every estimate is biased."
        ]

    def training_warnings(
        self, simulator: Simulator, uses_model: bool, uses_validation: bool
    ) -> list[str]:
        """Warn if these seem to include the rows from which the simulator made the policy.

        One that `uses_model` has learned from all the rows that the response model has.
        """
        if self.is_random_log or (simulator.catalogue.user_indices(self.index.user_ids) < 0).all():
            return []
        overlaps, remedy = simulator.name == self.log.name, "a log of other rows"
        report, dates = simulator.report, list[str]()
        if report is not None:
            parts = ["train", "valid"] if uses_validation else ["train"]
            if uses_model and report.knows_test_rows:
                parts = list(report.days)
            dates = [day for part in parts for day in report.days[part] or ()]
        if dates and "day" in self.table:
            first, last = np.array([min(dates), max(dates)], "datetime64[D]").astype(int).tolist()
            overlaps = bool(self.table["day"].between(first, last).any())
            remedy = f"--since {date_of(last + 1)}"
        if not overlaps:
            return []
        return [
            "The policy is made from the simulator's training rows, and this log seems to hold "
            f"those. If so, every estimate is too high. Give {remedy}."
        ]

    def kept(self, rows: Array, reason: str) -> Self:
        """Keep the rows that a mask marks. `reason` ends the sentence that counts the others."""
        if rows.all():
            return self
        if not rows.any():
            raise InputError(f"no row of {self.log.name} can be used, since all {reason}")
        note = f"{(~rows).sum():,} of {len(rows):,} rows are left out, since they {reason}"
        return replace(self, table=self.table[rows], notes=[*self.notes, note])

    def since(self, day: date) -> Self:
        if "day" not in self.table:
            raise InputError("these rows have no timestamps, so --since cannot choose among them.")
        is_later = self.table["day"].to_numpy() >= np.datetime64(day, "D").astype(int)
        return self.kept(is_later, f"are from before {day}.")

    def in_slates(self, size: int) -> Self:
        """Order the rows by user, time, request and slot. Keep the requests that have all slots."""
        if not {"request", "slot"} <= {*self.table}:
            raise InputError("--slots needs `columns.request_id` and `columns.position`.")
        table = self.table.assign(request=self.table.groupby(["user", "request"]).ngroup())
        if table.duplicated(["request", "slot"]).any():
            raise InputError(
                "a request has two rows with one position. Give each request its own request_id."
            )
        by_request = table.groupby("request")
        times = {
            clock: by_request[clock].transform("min")
            for clock in ("session", "time")
            if clock in table
        }
        table = table.assign(**times, whole=by_request["slot"].transform("size") == size)
        table = table.sort_values(["user", *times, "request", "slot"])
        reason = f"are in requests that lack some of the first {size} positions."
        return replace(self, table=table).kept(table["whole"].to_numpy(), reason)


def rewards_of(log: RawLog, rows: Rows, weights: dict[str, float] | None) -> Array:
    outcomes = dict(zip(log.behaviours.names, rows.feedback.T, strict=True))
    if rows.amounts is not None:
        outcomes |= {str(name): values for name, values in rows.amounts.items()}
    rewards = np.zeros(len(rows))
    for name, weight in (weights or {log.behaviours.primary: 1}).items():
        if name not in outcomes:
            raise InputError(f"reward_weights: {unknown('behaviour or amount', name, outcomes)}")
        rewards += weight * np.asarray(outcomes[name], float)
    return rewards


def _usable_rows(log: RawLog, uniform: bool) -> tuple[Rows, bool]:
    """Return the rows whose propensities are known, and whether they are the random log."""
    has_propensities = "propensity" in log.rows.table
    if uniform and has_propensities:
        raise InputError("give either --uniform or `columns.propensity`, not both.")
    if log.shape == "positives":
        raise InputError("an estimate needs a log of all the items shown, not only the positives.")
    if uniform or has_propensities:
        return log.rows, False
    if log.unbiased is not None and log.randomised:
        return log.unbiased, True
    raise InputError(
        f"{log.name} does not say how likely each item was to be shown. In its description, name "
        "`columns.propensity` or a `random_log`. If its items were drawn uniformly, add --uniform."
    )
