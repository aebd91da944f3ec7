"""Ranking any number of items with a policy that was trained to give one slate."""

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
class ServingRequests:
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
    required = ["item_id", behaviours.primary] + ["user_id"] * is_batch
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
        if len(wrong := column[~column.isin([0, 1, False, True])]):
            row, value = wrong.index[0], wrong.tolist()[0]
            raise InputError(f"history, row {row}: {name} is {value!r}. It must be 0 or 1.")
    items = _known_items(catalogue, history["item_id"], "the history")
    if not is_batch and "user_id" in history and history["user_id"].nunique() > 1:
        warn(
            "history has several values of user_id, but all its rows are taken as this user's. To "
            "use only the user's own rows, give the id in a list.",
            ResultWarning,
            stacklevel=4,
        )
    users = _owners(owners, history["user_id"], "history") if is_batch else torch.zeros_like(items)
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
    if not pd.api.types.is_list_like(items) or any(
        map(pd.api.types.is_list_like, items := list(items))
    ):
        raise InputError(
            f"{name} must be a list of item ids, a dict of such lists by user id, or a DataFrame "
            "with item_id and optionally user_id."
        )
    return list(items)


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
    from kuaisim.policies.trained import Policy

_GROUP_PAIRS = 2**20
"""Users are served in groups of about this many user-item pairs."""


class _RowCandidates(Candidates):
    """The candidates of a few distinct users, one of whom may be unknown."""

    def __init__(self, users: Tensor, allowed: Tensor) -> None:
        super().__init__(allowed.flatten().nonzero()[:, 0], *allowed.shape)
        self._users, self._rows = users.long().sort()

    def _list_of(self, users: Tensor) -> Tensor:
        return self._rows[torch.searchsorted(self._users, users.long())]


@torch.no_grad()
def rank(policy: "Policy", requests: ServingRequests, k: int, may_repeat: bool) -> list[Tensor]:
    """Return each user's best `k` items, or all that they may get if those are fewer.

    Items of the history come after all the others, unless `may_repeat` is true.
    """
    n_items, histories = policy.catalogue.n_items, requests.histories
    observations = first_observations(histories)
    observations[:, USER] = requests.users  # Its -1 marks an unknown user there too.
    seen, found = ItemSets(histories.users, histories.items), {}
    for rows in _groups(policy, requests.users):
        allowed = torch.ones(len(rows), n_items, dtype=torch.bool)
        if requests.candidates:
            allowed &= requests.candidates.mask(rows, n_items)
        if requests.excluded:
            allowed &= ~requests.excluded.mask(rows, n_items)
        had = seen.mask(rows, n_items) & (not may_repeat)
        tiers = allowed & ~had, allowed & had
        ranker = _by_slates if policy.action_kind == "slate" else _by_scores
        counts = [tiers[0].sum(1).clamp_max(k)]
        counts.append(tiers[1].sum(1).minimum(k - counts[0]))
        lists = [
            ranker(policy, observations[rows], tier, count) if count.any() else rows[:, None][:, :0]
            for tier, count in zip(tiers, counts, strict=True)
        ]
        for place, row in enumerate(rows.tolist()):
            found[row] = torch.cat(
                [it[place, : n[place]] for it, n in zip(lists, counts, strict=True)]
            )
    return [found[row] for row in requests.order]


def _groups(policy: "Policy", users: Tensor) -> Iterator[Tensor]:
    """Candidates are kept by user index, so a slate policy takes one unknown user at a time."""
    turns = pd.Series(users.numpy()).groupby(users.numpy()).cumcount().to_numpy()
    turn_of = torch.tensor(turns) * (policy.action_kind == "slate")
    for turn in turn_of.unique():
        yield from (
            (turn_of == turn)
            .nonzero()[:, 0]
            .split(max(1, _GROUP_PAIRS // policy.catalogue.n_items))
        )


def _by_scores(policy: "Policy", observation: Tensor, allowed: Tensor, counts: Tensor) -> Tensor:
    catalogue, action = policy.catalogue, policy.act(observation)
    if policy.action_kind == "hyper":
        scores = action @ catalogue.item_vectors.T
    else:  # With no noise, a pool of the whole catalogue is in the catalogue's order.
        noise = torch.zeros(len(observation), 1 + catalogue.n_items)
        pools = Pools(catalogue, catalogue.n_items).draw(observation, noise)
        scores = (action[:, None] @ pools["scores"])[:, 0]
    return scores.masked_fill(~allowed, -torch.inf).topk(int(counts.max())).indices


def _by_slates(policy: "Policy", observation: Tensor, allowed: Tensor, counts: Tensor) -> Tensor:
    """Ask for a slate, and then for more among the items that are left, until there are enough."""
    left, size = allowed.clone(), int(counts.max())
    ranked = torch.zeros(len(left), size + policy.slate_size, dtype=torch.int64)
    filled, acting = torch.zeros_like(counts), policy.restricted(None)
    while (waiting := filled < counts).any():
        slates = acting.act(observation).long()
        usable = left.gather(1, slates) & ~repeated(slates) & waiting[:, None]
        if acting.candidates is None:  # The plain slate is kept only if all of it may be shown.
            usable &= usable.all(1, keepdim=True)
        elif not usable.any():
            warn(_IGNORES_CANDIDATES, ResultWarning, stacklevel=5)
            scores = policy.catalogue.item_counts.masked_fill(~left, -1)
            slates = scores.topk(min(policy.slate_size, left.shape[1])).indices
            usable = left.gather(1, slates) & waiting[:, None]
        rows, slots = usable.nonzero().T
        ranked[rows, filled[rows] + usable.cumsum(1)[rows, slots] - 1] = slates[rows, slots]
        left[rows, slates[rows, slots]] = False
        if ((filled := filled + usable.sum(1)) < counts).any():
            acting = policy.restricted(_RowCandidates(observation[:, USER], left))
    return ranked


_IGNORES_CANDIDATES = (
    "The policy gave no further item that may be shown, so the list goes on with popular ones. "
    "Its algorithm must rank within `problem.candidates` to avoid that."
)
