"""A ranker given as a table of user, item and score."""

from collections.abc import Collection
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
from kuaisim.envs.paper import without_history
from kuaisim.ranking.candidates import Candidates
from kuaisim.ranking.item_lists import ItemLists, within
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.observation import HISTORY, ITEMS, PADDING, USER

_FILLERS_AT_ONCE = 2**22
_INFINITY = "CASE WHEN isinf(try_cast({} AS DOUBLE)) THEN try_cast({} AS DOUBLE) END"
_SCORE = Kind(
    f"coalesce({NUMBER.sql}, {_INFINITY})",
    f"{NUMBER.expected}, or -inf for an item that must not be shown",
)


class ScoreTable:
    """Shows a user's best unseen items. Where those run out, the most popular fill the slate.

    A score of -inf masks an item, which is then not shown, even as a filler.
    """

    def __init__(self, given: str | pd.DataFrame, catalogue: Catalogue) -> None:
        self._name, self._catalogue = table_name(given), catalogue
        rows = read_scores(given, ["user", "item"])
        users, items = catalogue.user_indices(rows["user"]), catalogue.item_indices(rows["item"])
        known = (users >= 0) & (items >= 0)
        self._rows, self._unknown = len(rows), int((~known).sum())
        if not known.any():
            raise InputError(
                f"no row of {self._name} has both a user and an item of the simulator, such as "
                f"{catalogue.user_ids[0]} and {catalogue.item_ids[0]}. Use the log's own ids."
            )
        scores = rows["score"].to_numpy()[known.numpy()]
        users, items = users[known], items[known]
        masked = torch.tensor(scores == -np.inf)
        sizes = catalogue.n_users, catalogue.n_items
        self._masked = Candidates.of_pairs(users[masked], items[masked], *sizes)
        order = np.lexsort([items, -scores, users])
        order = order[scores[order] > -np.inf]
        self._users, self._items = users[order], items[order]
        self._scores = torch.tensor(scores[order], dtype=torch.float64)
        self._held_to: Candidates | None = None
        self._lists = ItemLists(self._users, self._items, catalogue.n_users)
        self._every_item = Candidates(torch.arange(catalogue.n_items), None, catalogue.n_items)
        self._filled = self._shown = 0

    def slates(self, env: TaskEnv, observation: Tensor) -> Tensor:
        users, size = observation[:, USER].long(), env.settings.slate_size
        scored = self._allowed_lists(env.candidates).first(users, HISTORY + size)
        usable = (scored != PADDING) & ~within(scored, observation[:, ITEMS])
        popular = torch.full((len(users), HISTORY + 2 * size), PADDING)
        is_short = usable.sum(1) < size
        if is_short.any():
            popular[is_short] = self._fillers(users[is_short], popular.shape[1], env.candidates)
        items = torch.cat([scored, popular], 1)
        # Seen and masked items are shown only where too few others are left.
        tiers = within(items, observation[:, ITEMS]).int()
        tiers[:, scored.shape[1] :] += 2 * self._masked.allows(users, popular)
        tiers[:, scored.shape[1] :] += 4 * within(popular, scored)
        chosen = (tiers + 8 * (items == PADDING)).argsort(stable=True)[:, :size]
        slates, filled = items.gather(1, chosen), chosen >= scored.shape[1]
        if env.candidates is not None:  # This completes the slate of a user with too few.
            slates = env.candidates.choose(without_history(observation), slates, size)
        self._filled += int(filled[env.active].sum())
        self._shown += filled[env.active].numel()
        return slates

    def scores(self, observation: Tensor, rows: Tensor, items: Tensor, slate_size: int) -> Tensor:
        pairs, scores = self._scores_by_pair
        found = pairs.find(observation[rows, USER], items[:, None])[:, 0]
        return pad(scores, (0, 1))[found].where(found >= 0, -torch.inf)

    def notes(self) -> list[str]:
        unknown = (
            f"{self._unknown:,} of the {self._rows:,} rows of {self._name} have a user or an item "
            "that is not in the simulator, and are not used."
        )
        filled = (
            f"{self._filled / max(1, self._shown):.1%} of the items shown are popular ones, where "
            f"{self._name} had no unseen item left for the user."
        )
        return [unknown] * bool(self._unknown) + [filled] * bool(self._filled)

    def _fillers(self, users: Tensor, count: int, candidates: Candidates | None) -> Tensor:
        """Return the users' (B, count) most popular candidates, with the masked ones last."""
        candidates, parts = self._every_item if candidates is None else candidates, []
        depth = count + int(self._masked.counts(users).max())
        for group in users.split(max(1, _FILLERS_AT_ONCE // depth)):
            items = candidates.best(group, self._catalogue.item_counts, depth)
            is_last = self._masked.allows(group, items).int() + 2 * (items == PADDING)
            parts.append(items.gather(1, is_last.argsort(stable=True)[:, :count]))
        return torch.cat(parts)

    def _allowed_lists(self, candidates: Candidates | None) -> ItemLists:
        """Return each user's scored candidates, best first."""
        if candidates is not self._held_to:
            users, items = self._users, self._items
            if candidates is not None:
                allowed = candidates.allows(users, items[:, None])[:, 0]
                users, items = users[allowed], items[allowed]
            self._held_to = candidates
            self._lists = ItemLists(users, items, self._catalogue.n_users)
        return self._lists

    @cached_property
    def _scores_by_pair(self) -> tuple[Candidates, Tensor]:
        users, items, catalogue = self._users, self._items, self._catalogue
        pairs = Candidates.of_pairs(users, items, catalogue.n_users, catalogue.n_items)
        places = pairs.find(users, items[:, None])[:, 0]
        return pairs, self._scores.new_empty(len(pairs)).index_copy_(0, places, self._scores)


def read_scores(given: str | pd.DataFrame, required: Collection[str]) -> pd.DataFrame:
    """Return `score`, `item` and any `user`. `required` lists the ids that must be there."""
    with open_id_table(given, "scores", ["score"]) as table:
        ids = id_columns(table, required, "A table of scores has user_id, item_id and score.")
        rows = table.frame({"score": Column("score", _SCORE), **ids}).drop_duplicates()
        if len(duplicates := rows[rows.duplicated([*ids])]):
            pair = " and ".join(f"{key} {duplicates[key].iloc[0]}" for key in ids)
            raise InputError(f"{table.origin} has two scores for {pair}. Remove one.")
        return rows
