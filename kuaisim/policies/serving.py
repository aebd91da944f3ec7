"""The work behind `SavedPolicy.recommend`.

Its arguments are checked and turned from the log's ids into indices. Then a policy that was trained
to give one slate is made to rank any number of items.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self
from warnings import warn

import pandas as pd
import torch
from torch import Tensor

from kuaisim.core.errors import InputError, ResultWarning
from kuaisim.data.files.sources import plain_names
from kuaisim.data.history import Histories
from kuaisim.ranking.candidates import Candidates
from kuaisim.ranking.item_lists import repeated
from kuaisim.ranking.pools import Pools
from kuaisim.ranking.topk import users_at_once
from kuaisim.simulator.catalogue import Catalogue, as_text
from kuaisim.simulator.observation import USER, first_observations

Items = Iterable[Any] | Mapping[Any, Iterable[Any]] | pd.DataFrame | None


@dataclass(frozen=True)
class ItemSets:
    """A set of items for each of B users. Without `users`, all have the same."""

    users: Tensor | None
    items: Tensor

    def mask(self, rows: Tensor, n_items: int) -> Tensor:
        """Return (len(rows), N) booleans for these sorted users."""
        mask = torch.zeros(len(rows), n_items, dtype=torch.bool)
        if self.users is None:
            return mask.index_fill_(1, self.items, True)
        own = torch.isin(self.users, rows)
        mask[torch.searchsorted(rows, self.users[own]), self.items[own]] = True
        return mask


@dataclass(frozen=True)
class Recipients:
    """B distinct users who ask for recommendations. They are numbered from 0 here."""

    users: Tensor
    """(B,) their indices in the catalogue, or -1 for a user who is not in it."""
    order: list[int]
    """The number of each user id that was given."""
    histories: Histories
    candidates: ItemSets | None
    excluded: ItemSets | None

    @classmethod
    def parse(
        cls,
        catalogue: Catalogue,
        user_ids: list[Any],
        history: pd.DataFrame | None,
        candidates: Items,
        exclude: Items,
        is_batch: bool,
    ) -> Self:
        order, ids = pd.factorize(as_text(user_ids), use_na_sentinel=False)
        return cls(
            catalogue.user_indices(ids),
            order.tolist(),
            _histories(catalogue, history, pd.Index(ids), is_batch),
            _item_sets(catalogue, "candidates", candidates, pd.Index(ids)),
            _item_sets(catalogue, "exclude", exclude, pd.Index(ids)),
        )


def _histories(
    catalogue: Catalogue, history: object, owners: pd.Index, is_batch: bool
) -> Histories:
    behaviours = catalogue.behaviours
    required = ["item_id", behaviours.primary]
    if is_batch:
        required.append("user_id")
    if history is None or (isinstance(history, pd.DataFrame) and not len(history)):
        history = pd.DataFrame(columns=required)
    if isinstance(history, pd.DataFrame):
        history = _with_plain_names(history, behaviours.primary)
    if not (
        isinstance(history, pd.DataFrame)
        and set(required) <= set(history.columns)
        and history.columns.is_unique
    ):
        raise InputError(
            f"history must be a DataFrame with the columns {' and '.join(required)}, "
            "and no column twice."
        )
    labels = history.reindex(columns=list(behaviours.names), fill_value=0)
    for name, column in labels.items():
        wrong = column[~column.isin([0, 1, False, True])]
        if len(wrong):
            row, value = wrong.index[0], wrong.tolist()[0]
            raise InputError(f"history, row {row}: {name} is {value!r}. It must be 0 or 1.")
    items = _known_items(catalogue, history["item_id"], "the history")
    users = torch.zeros_like(items)
    if is_batch or ("user_id" in history and history["user_id"].nunique() > 1):
        users = _owners(owners, history["user_id"], "history")
    rows = Histories(len(owners), users, items, torch.tensor(labels.to_numpy(bool)))
    order = users.argsort(stable=True)
    return rows.select(order[((items >= 0) & (users >= 0))[order]])


def _item_sets(catalogue: Catalogue, name: str, given: Items, owners: pd.Index) -> ItemSets | None:
    if given is None:
        return None
    if isinstance(given, Mapping):
        pairs = [(user, item) for user, items in given.items() for item in _listed(name, items)]
        given = pd.DataFrame(pairs, columns=["user_id", "item_id"], dtype=object)
    if isinstance(given, pd.DataFrame):
        table = _with_plain_names(given)
        if "item_id" not in table or not table.columns.is_unique:
            raise InputError(f"{name} must have the column item_id, and no column twice.")
        if "user_id" not in table and len(table.columns) > 1 and not table["item_id"].is_unique:
            raise InputError(
                f"{name} repeats items, and has no user_id. If its items differ by user, name that "
                "column user_id. Otherwise give only item_id."
            )
    else:
        table = pd.DataFrame({"item_id": _listed(name, given)}, dtype=object)
    items = _known_items(catalogue, table["item_id"], name)
    if "user_id" not in table:
        return ItemSets(None, items[items >= 0])
    users = _owners(owners, table["user_id"], name)
    return ItemSets(users[(items >= 0) & (users >= 0)], items[(items >= 0) & (users >= 0)])


def _with_plain_names(table: pd.DataFrame, *others: str) -> pd.DataFrame:
    """Normalise the columns' names, and make a named index a column."""
    indexed = [name for name in table.index.names if name and name not in table.columns]
    table = table.reset_index(indexed) if indexed else table
    return table.set_axis(plain_names(table.columns, ["user_id", "item_id", *others]), axis=1)


def _listed(name: str, items: Any) -> list[Any]:
    listed = list(items) if pd.api.types.is_list_like(items) else None
    if listed is None or any(map(pd.api.types.is_list_like, listed)):
        raise InputError(
            f"{name} must be a list of item ids, a dict of such lists by user id, or a DataFrame "
            "with item_id and optionally user_id."
        )
    return listed


def _known_items(catalogue: Catalogue, ids: pd.Series, name: str) -> Tensor:
    items = catalogue.item_indices(ids)
    if len(items) and (items < 0).all():
        example = catalogue.item_ids[:1].tolist()[0]
        warn(f"no item of {name} is known. Ids look like {example!r}.", stacklevel=5)
    return items


def _owners(owners: pd.Index, ids: pd.Series, name: str) -> Tensor:
    users = torch.tensor(owners.get_indexer(as_text(ids)))
    if len(users) and (users < 0).all():
        warn(f"no user_id of {name} is among the users that were given.", stacklevel=5)
    return users


if TYPE_CHECKING:
    from kuaisim.policies.saved import SavedPolicy


class _RowCandidates(Candidates):
    """The candidates of a few distinct users, one of whom may be unknown."""

    def __init__(self, users: Tensor, allowed: Tensor) -> None:
        super().__init__(allowed.flatten().nonzero()[:, 0], *allowed.shape)
        self._users, self._rows = users.long().sort()

    def _list_of(self, users: Tensor) -> Tensor:
        return self._rows[torch.searchsorted(self._users, users.long())]


@torch.no_grad()
def rank(policy: "SavedPolicy", recipients: Recipients, k: int) -> list[Tensor]:
    """Return each user's best `k` items, or all that they may get if those are fewer.

    Items of the history come after all the others.
    """
    n_items, histories = policy.catalogue.n_items, recipients.histories
    observations = first_observations(histories)
    observations[:, USER] = recipients.users  # Its -1 marks an unknown user there too.
    seen = ItemSets(histories.users, histories.items)
    best_among = _by_slates if policy.action_kind == "slate" else _by_scores
    found: dict[int, list[Tensor]] = defaultdict(list)
    for group in _groups(policy, recipients.users):
        allowed = torch.ones(len(group), n_items, dtype=torch.bool)
        if recipients.candidates:
            allowed &= recipients.candidates.mask(group, n_items)
        if recipients.excluded:
            allowed &= ~recipients.excluded.mask(group, n_items)
        had, wanted = seen.mask(group, n_items), torch.full((len(group),), k)
        for among in (allowed & ~had, allowed & had):
            counts = among.sum(1).minimum(wanted)
            wanted -= counts
            if counts.any():
                lists = best_among(policy, observations[group], among, counts)
                for user, items, count in zip(group.tolist(), lists, counts, strict=True):
                    found[user].append(items[:count])
    nothing = torch.zeros(0, dtype=torch.int64)
    return [torch.cat([nothing, *found[user]]) for user in recipients.order]


def _groups(policy: "SavedPolicy", users: Tensor) -> Iterator[Tensor]:
    """Candidates are kept by user index, so a slate policy takes one unknown user at a time."""
    turns = torch.zeros_like(users)
    if policy.action_kind == "slate":
        turns = torch.tensor(pd.Series(users.numpy()).groupby(users.numpy()).cumcount().to_numpy())
    for turn in turns.unique():
        yield from (turns == turn).nonzero()[:, 0].split(users_at_once(policy.catalogue.n_items))


def _by_scores(
    policy: "SavedPolicy", observation: Tensor, allowed: Tensor, counts: Tensor
) -> Tensor:
    catalogue, scores = policy.catalogue, policy.item_scores(observation)
    if policy.action_kind == "fusion":
        # With no noise, a pool of the whole catalogue is in the catalogue's order.
        noise = torch.zeros(len(observation), 1 + catalogue.n_items)
        pools = Pools(catalogue, catalogue.n_items).draw(observation, noise)
        scores = (policy.act(observation)[:, None] @ pools["scores"])[:, 0]
    assert scores is not None
    return scores.masked_fill(~allowed, -torch.inf).topk(int(counts.max())).indices


def _by_slates(
    policy: "SavedPolicy", observation: Tensor, allowed: Tensor, counts: Tensor
) -> Tensor:
    """Ask for a slate, and then for more among the items that are left, until there are enough."""
    left, size = allowed.clone(), int(counts.max())
    ranked = torch.zeros(len(left), size + policy.slate_size, dtype=torch.int64)
    filled, candidates = torch.zeros_like(counts), None
    while (filled < counts).any():
        waiting = filled < counts
        slates = policy.act_within(observation, candidates).long()
        usable = left.gather(1, slates) & ~repeated(slates) & waiting[:, None]
        if candidates is None:  # The plain slate is kept only if all of it may be shown.
            usable &= usable.all(1, keepdim=True)
        elif not usable.any():
            warn(_IGNORES_CANDIDATES, ResultWarning, stacklevel=5)
            scores = policy.catalogue.item_counts.masked_fill(~left, -1)
            slates = scores.topk(min(policy.slate_size, left.shape[1])).indices
            usable = left.gather(1, slates) & waiting[:, None]
        rows, slots = usable.nonzero().T
        ranked[rows, filled[rows] + usable.cumsum(1)[rows, slots] - 1] = slates[rows, slots]
        left[rows, slates[rows, slots]] = False
        filled = filled + usable.sum(1)
        if (filled < counts).any():
            candidates = _RowCandidates(observation[:, USER], left)
    return ranked


_IGNORES_CANDIDATES = (
    "The policy gave no further item that may be shown, so the list goes on with popular ones. "
    "Its algorithm must rank within `problem.candidates` to avoid that."
)
