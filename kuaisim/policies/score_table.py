"""A ranker given as a table of scores, for each user or for everyone."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import pad

from kuaisim.core.errors import InputError
from kuaisim.data.files.id_tables import id_columns, open_id_table, table_name
from kuaisim.data.files.kinds import NUMBER, Kind
from kuaisim.data.files.table import Column
from kuaisim.envs.base import TaskEnv
from kuaisim.policies.base import Constant, Situation
from kuaisim.policies.ranker import Ranker
from kuaisim.ranking.candidates import Candidates
from kuaisim.ranking.item_lists import ItemLists
from kuaisim.simulator.catalogue import LogIndex
from kuaisim.simulator.observation import HISTORY, PADDING, USER

_FEW_ROWS = 0.1
"""A table usually has a few users and items that the log's filter dropped."""
_INFINITY = "CASE WHEN isinf(try_cast({} AS DOUBLE)) THEN try_cast({} AS DOUBLE) END"
_SCORE = Kind(
    f"coalesce({NUMBER.sql}, {_INFINITY})",
    f"{NUMBER.expected}, or -inf for an item that must not be shown",
)


class ScoreTable(Ranker):
    """Lists items by their scores. A score of -inf masks an item, which is then never shown."""

    def __init__(
        self, given: str | pd.DataFrame, catalogue: LogIndex, name: str | None = None
    ) -> None:
        super().__init__(name or table_name(given), catalogue)
        rows = _read(given)
        self.needs_user_ids = "user" in rows
        items = _looked_up(rows["item"], catalogue.item_indices)
        # A table without users has one list, which is numbered 0.
        owners = torch.zeros_like(items)
        if self.needs_user_ids:
            owners = _looked_up(rows["user"], catalogue.user_indices)
        known = (owners >= 0) & (items >= 0)
        if not known.any():
            raise self._no_known_row()
        used = known if self._is_simulated else owners >= 0
        self._rows, self._unused_rows = len(rows), int((~used).sum())
        scores = torch.tensor(rows["score"].to_numpy(np.float64))
        by_user = rows["score"].groupby(owners.numpy())
        is_head = torch.tensor(by_user.rank("first", ascending=False).to_numpy() <= HISTORY)
        self._unknown_share = float((items[is_head & (owners >= 0)] < 0).double().mean())

        is_masked = known & (scores == -torch.inf)
        self._masked = self._pairs(owners[is_masked], items[is_masked])
        items = items.where(items >= 0, catalogue.n_items)
        order = torch.tensor(np.lexsort([items.numpy(), -scores.numpy(), owners.numpy()]))
        order = order[(used & (scores > -torch.inf))[order]]
        self._owners, self._items, self._scores = owners[order], items[order], scores[order]
        self._n_lists = catalogue.n_users if self.needs_user_ids else 1
        self._lists = ItemLists(self._owners, self._items, self._n_lists)
        self._listed_within: Candidates | None = None
        scores_differ = ((self._owners.diff() == 0) & (self._scores.diff() != 0)).any()
        self._longest_tie = 0 if scores_differ else int(self._owners.bincount(minlength=1).max())
        """The length of the longest list, if no list has two different scores."""
        self._is_unranked = False

    def lists(self, situation: Situation) -> Tensor:
        candidates, users = situation.candidates, situation.users
        length = situation.depth
        # Equal scores are a fair way to give one slate for each user, so only longer lists count.
        self._is_unranked |= self._longest_tie > situation.slate_size
        if self.needs_user_ids:
            return self._lists_within(candidates).first(users, length)
        if candidates is None:
            return self._lists.first(torch.zeros_like(users), length)
        best = candidates.best(users, self._shared_scores, length)
        return best.masked_fill(self._shared_scores[best] == -torch.inf, PADDING)

    def scores(self, situation: Situation) -> Tensor:
        shape = len(situation.asked), self.catalogue.n_items
        places, items = torch.cartesian_prod(situation.asked, torch.arange(shape[1])).T
        return self.order(situation, places, items).view(shape)

    def order(self, situation: Situation, places: Tensor, items: Tensor) -> Tensor:
        pairs, scores = self._scores_by_pair
        found = pairs.find(situation.batch[places, USER], items[:, None])[:, 0]
        return pad(scores, (0, 1))[found].where(found >= 0, -torch.inf)

    def constant(self, env: TaskEnv) -> Constant:
        if self.needs_user_ids:
            return super().constant(env)
        if len(self._masked):
            raise InputError(
                f"{self.name} masks items with -inf, which a saved policy cannot do. Remove those "
                "rows, and give the items to `recommend` as `exclude`."
            )
        # Ranks keep the order exactly, which 32-bit scores would not. Unlisted items follow.
        popular = self.catalogue.item_counts.argsort(descending=True, stable=True)
        order = torch.cat([self._items, popular[~torch.isin(popular, self._items)]])
        return Constant(
            "score_table", -order.argsort().float(), {"skips_history": env.settings.skips_history}
        )

    def unknown_share(self) -> float:
        return self._unknown_share

    def is_unranked(self) -> bool:
        return self._is_unranked

    def notes(self) -> list[str]:
        notes = super().notes()
        if self._is_unranked:
            whose = "of a user's" if self.needs_user_ids else "its"
            notes.append(
                f"{self.name} gives all {whose} items the same score, so the order of the "
                "catalogue chose which were shown."
            )
        return [*self._unused_note(), *notes]

    def harmless_notes(self) -> list[str]:
        return self._unused_note() if self._unused_rows < _FEW_ROWS * self._rows else []

    def _unused_note(self) -> list[str]:
        if not self._unused_rows:
            return []
        what = "a user or an item" if self.needs_user_ids else "an item"
        unused = (
            f"{self._unused_rows:,} of the {self._rows:,} rows of {self.name} have "
            f"{what if self._is_simulated else 'a user'} that is not in {self._source}, and are "
            "not used."
        )
        return [unused]

    def _lists_within(self, candidates: Candidates | None) -> ItemLists:
        """Return each user's scored candidates, best first, cached for the latest candidates."""
        if candidates is not self._listed_within:
            owners, items = self._owners, self._items
            if candidates is not None:
                allowed = candidates.allows(owners, items[:, None])[:, 0]
                owners, items = owners[allowed], items[allowed]
            self._listed_within = candidates
            self._lists = ItemLists(owners, items, self._n_lists)
        return self._lists

    def _pairs(self, owners: Tensor, items: Tensor) -> Candidates:
        users = owners if self.needs_user_ids else None
        return Candidates.of_pairs(users, items, self.catalogue.n_users, self.catalogue.n_items)

    @cached_property
    def _shared_scores(self) -> Tensor:
        """(N,) the scores of a table without users. An item that it does not list has -inf."""
        scores = self._scores.new_full((self.catalogue.n_items,), -torch.inf)
        return scores.index_copy_(0, self._items, self._scores)

    @cached_property
    def _scores_by_pair(self) -> tuple[Candidates, Tensor]:
        pairs = self._pairs(self._owners, self._items)
        places = pairs.find(self._owners, self._items[:, None])[:, 0]
        return pairs, self._scores.new_empty(len(pairs)).index_copy_(0, places, self._scores)

    def _no_known_row(self) -> InputError:
        user, item = self.catalogue.user_ids[0], self.catalogue.item_ids[0]
        wanted = f"an item of {self._source}, such as {item}"
        if self.needs_user_ids:
            wanted = f"both a user and an item of {self._source}, such as {user} and {item}"
        return InputError(f"no row of {self.name} has {wanted}. Use the log's own ids.")


def _read(given: str | pd.DataFrame) -> pd.DataFrame:
    """Return `score`, `item` and any `user`."""
    with open_id_table(given, "scores", ["score"]) as table:
        hint = "A table of scores has item_id and score, and user_id if they differ by user."
        ids = id_columns(table, ["item"], hint)
        rows = table.frame({"score": Column("score", _SCORE), **ids}).drop_duplicates()
        duplicates = rows[rows.duplicated([*ids])]
        if len(duplicates):
            pair = " and ".join(f"{key} {duplicates[key].iloc[0]}" for key in ids)
            remedy = "Remove one."
            if "user" not in ids:
                remedy = "If the scores differ by user, name the users' column user_id."
            raise InputError(f"{table.origin} has two scores for {pair}. {remedy}")
        return rows


def _looked_up(ids: pd.Series, look_up: Callable[[pd.Index], Tensor]) -> Tensor:
    """A lookup is slow, so it sees each id only once."""
    codes, distinct = pd.factorize(ids)
    return look_up(distinct)[torch.tensor(codes)]
