"""A ranker given as a function that returns item ids, best first."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from kuaisim.core.errors import InputError
from kuaisim.data.behaviours import unpack
from kuaisim.envs.base import TaskEnv
from kuaisim.ranking.candidates import Candidates
from kuaisim.ranking.item_lists import ItemLists
from kuaisim.simulator.catalogue import LogIndex
from kuaisim.simulator.observation import FEEDBACK, HISTORY, ITEMS, PADDING, USER

_LONGEST_LIST = 4096
_IDS_AT_ONCE = 2**20
"""Long lists are asked for in batches of users that add up to about this many ids."""


@dataclass(frozen=True)
class Requests:
    """The argument of a ranker function, which returns item ids for each user, best first.

    Name the function as `package.module:function` wherever a policy is taken.

    Example:
        ```python
        def unseen_first(requests):
            seen = requests.history.groupby(level=0)["item_id"].agg(set)
            rows, size = range(len(requests.user_ids)), requests.slate_size
            unseen = ([it for it in requests.item_ids if it not in seen.get(r, ())] for r in rows)
            return [items[:size] for items in unseen]
        ```
    """

    user_ids: NDArray[Any]
    """The log's ids of the users. If an id repeats, each is an independent copy of that user."""
    history: pd.DataFrame
    """Each user's last 50 items, oldest first, with `item_id` and a column for each behaviour, as
    `Policy.recommend` takes them. The index is the user's position in `user_ids`."""
    item_ids: NDArray[Any]
    """The simulator's catalogue. Any other id that the ranker returns is skipped."""
    slate_size: int
    """How many items to return. With `candidates`, it can be far more than are shown."""
    candidates: Sequence[NDArray[Any]] | None = None
    """The ids that each user may be shown, in the order of `user_ids`, or None if any may be."""


class FunctionRanker:
    """Shows the first allowed items of each list. If too few are, it asks for longer lists."""

    def __init__(self, name: str, function: Callable[[Requests], Any], catalogue: LogIndex) -> None:
        self._name, self._function, self._catalogue = name, function, catalogue
        self._user_ids, self._item_ids = np.array(catalogue.user_ids), np.array(catalogue.item_ids)
        self._item_ids.flags.writeable = False
        self._unknown = self._returned = self._filled = self._shown = 0
        self._needed_length = 0
        """The longest lists that a slate has needed so far."""
        self._failure: tuple[int, str] | None = None
        """The shortest long list for which the function has failed, and how it failed."""

    def slates(self, env: TaskEnv, observation: Tensor) -> Tensor:
        size, active = env.settings.slate_size, env.active
        slates = torch.zeros(env.users, size, dtype=torch.int64)
        if env.candidates is None:
            slates[active] = self.first_known(observation[active], size)
        else:
            own = self._first_allowed(observation[active], size, env.candidates)
            self._filled += int((own == PADDING).sum())
            self._shown += own.numel()
            visible = env.for_ranking(observation[active])
            slates[active] = env.candidates.fill(visible, own, self._catalogue.item_counts)
        return slates

    def scores(self, observation: Tensor, rows: Tensor, items: Tensor, slate_size: int) -> Tensor:
        """An item's score is minus its position in the longest list that the function gives."""
        wanted = Candidates.of_pairs(rows, items, len(observation), self._catalogue.n_items)
        asked = rows.unique()
        for length in reversed(self._lengths(slate_size)):
            found = self._ask_for_allowed(observation[asked], asked, wanted, length, slate_size)
            if found is not None:
                break
        assert found is not None  # A failure at the ordinary length raises.
        owners, listed, positions = found
        scores = torch.full((len(wanted),), -torch.inf, dtype=torch.float64)
        places = wanted.find(asked[owners], listed[:, None])[:, 0]
        scores.scatter_reduce_(0, places, (-positions).double(), "amax")
        return scores[wanted.find(rows, items[:, None])[:, 0]]

    def failure_notes(self) -> list[str]:
        if not self._failure:
            return []
        return [
            f"Shorter lists from {self._name} are used, because it failed when it was asked for "
            f"{self._failure[0]:,} items: {self._failure[1]}"
        ]

    def notes(self) -> list[str]:
        name, notes = self._name, []
        if self._unknown:
            share = self._unknown / self._returned
            notes.append(
                f"{share:.1%} of the ids from {name} are not in the simulator, and skipped."
            )
        notes += self.failure_notes()
        if self._filled:
            notes.append(
                f"{self._filled / self._shown:.1%} of the items shown are popular candidates, "
                f"where {name} listed too few of the user's. Have it rank `requests.candidates`."
            )
        return notes

    def first_known(self, observation: Tensor, size: int) -> Tensor:
        """Return the first (B, size) known items of the function's lists."""
        requests = self._requests(observation, size, None)
        owners, items, _ = self._ask(requests)
        lists = ItemLists(owners, items, len(observation))
        if (counts := lists.counts[:-1]).min() < size:
            row = int(counts.argmin())
            raise self._too_few_known(requests.user_ids[row], int(counts[row]), size)
        return lists.first(torch.arange(len(observation)), size)

    def _first_allowed(self, observation: Tensor, size: int, candidates: Candidates) -> Tensor:
        """Return the first (B, size) allowed items of the function's lists, padded with -1."""
        users = observation[:, USER].long()
        slates = torch.full((len(users), size), PADDING)
        needed, short = candidates.counts(users).clamp_max(size), torch.arange(len(users))
        lengths = self._lengths(size)
        for length in (it for it in lengths if it >= min(self._needed_length, lengths[-1])):
            found = self._ask_for_allowed(
                observation[short], users[short], candidates, length, size
            )
            if found is None:
                if len(short) == len(users):  # Start again, with the lengths that still work.
                    return self._first_allowed(observation, size, candidates)
                break
            self._needed_length = length
            slates[short] = ItemLists(*found[:2], len(short)).first(torch.arange(len(short)), size)
            if not len(short := ((slates != PADDING).sum(1) < needed).nonzero()[:, 0]):
                break
        if self._unknown == self._returned > 0:
            raise self._too_few_known(self._user_ids[int(users[0])], 0, size)
        return slates

    def _lengths(self, size: int) -> list[int]:
        """Return the lengths of list to ask for, from the ordinary `size` up."""
        n_items = self._catalogue.n_items
        longest = min(n_items, _LONGEST_LIST)
        # A function that skips the history may be unable to list the whole catalogue.
        longer = {
            min(it, longest) for it in (16 * size, 256 * size, n_items - HISTORY - 1, n_items)
        }
        limit = self._failure[0] if self._failure else longest + 1
        return [size, *sorted(it for it in longer if size < it < limit)]

    def _ask_for_allowed(
        self, observation: Tensor, users: Tensor, candidates: Candidates, length: int, size: int
    ) -> tuple[Tensor, Tensor, Tensor] | None:
        """Like `_ask`, for allowed items only. Return None if a list longer than `size` fails."""
        parts = [torch.zeros(3, 0, dtype=torch.int64)]
        for rows in _batches(len(users), max(1, _IDS_AT_ONCE // length)):
            allowed = self._allowed_ids(candidates, users[rows])
            try:
                owners, items, positions = self._ask(
                    self._requests(observation[rows], length, allowed)
                )
            except InputError as error:
                if length == size:
                    raise
                self._failure = length, repr(error.__cause__) if error.__cause__ else str(error)
                return None
            found = torch.stack([owners + rows.start, items, positions])
            parts.append(found[:, candidates.allows(users[found[0]], items[:, None])[:, 0]])
        owners, items, positions = torch.cat(parts, 1)
        return owners, items, positions

    def _allowed_ids(self, candidates: Candidates, users: Tensor) -> list[NDArray[Any]]:
        distinct = users if candidates.by_user else users[:1]
        lists = [self._item_ids[items.numpy()] for items in candidates.lists(distinct)]
        for ids in lists:
            ids.flags.writeable = False
        return lists if candidates.by_user else lists * len(users)

    def _requests(
        self, observation: Tensor, slate_size: int, candidates: list[NDArray[Any]] | None
    ) -> Requests:
        known, names = observation[:, ITEMS] >= 0, list(self._catalogue.behaviours.names)
        labels = unpack(observation[:, FEEDBACK][known], len(names)).long().numpy()
        history = pd.DataFrame(labels, known.nonzero()[:, 0].numpy(), names)
        history.insert(0, "item_id", self._item_ids[observation[:, ITEMS][known].numpy()])
        users = self._user_ids[observation[:, USER].numpy()]
        return Requests(users, history, self._item_ids, slate_size, candidates)

    def _ask(self, requests: Requests) -> tuple[Tensor, Tensor, Tensor]:
        """Return the row, the index and the position in its list of each known item, in order."""
        try:
            given = self._function(requests)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)[1:]
            where = f" at {frames[0].filename}, line {frames[0].lineno}" if frames else ""
            raise InputError(
                f"{self._name} raised {type(error).__name__} ({error}){where}. It must be a "
                "function of one kuaisim.extend.Requests."
            ) from error
        lists = _without_tensors(given.to_numpy() if isinstance(given, pd.DataFrame) else given)
        users = len(requests.user_ids)
        if not (_is_list(lists) and len(lists) == users and all(map(_is_list, lists))):
            raise InputError(
                f"{self._name} must return a list of item ids for each of the {users} users that "
                f"it is given, in their order. It returned {given!r:.80}."
            )
        items, lengths = self._item_indices(lists), torch.tensor([*map(len, lists)])
        rows = torch.repeat_interleave(lengths)
        positions = torch.arange(len(items)) - (lengths.cumsum(0) - lengths)[rows]
        known = items >= 0
        self._unknown += int((~known).sum())
        self._returned += len(items)
        return rows[known], items[known], positions[known]

    def _item_indices(self, lists: Any) -> Tensor:
        """Look up the ids of all the lists. The lookup is slow, so it sees each id only once."""
        kinds = {it.dtype if isinstance(it, np.ndarray) and it.ndim == 1 else None for it in lists}
        if len(kinds) == 1 and kinds.pop() is not None:
            ids = np.concatenate(list(lists))
        else:
            ids = np.fromiter(chain.from_iterable(lists), object)
        try:
            codes, distinct = pd.factorize(ids, use_na_sentinel=False)
        except TypeError:  # Something that cannot be hashed, such as a list, is an unknown id.
            codes, distinct = np.arange(len(ids)), ids
        return self._catalogue.item_indices(list(distinct))[torch.tensor(codes)]

    def _too_few_known(self, user_id: object, count: int, size: int) -> InputError:
        return InputError(
            f"{self._name} gave user {user_id} {count} of the simulator's items, and a slate needs "
            f"{size}. Return the log's own ids, and choose among `requests.item_ids` or give "
            "longer lists."
        )


def _batches(count: int, size: int) -> Iterator[slice]:
    return (slice(first, first + size) for first in range(0, count, size))


def _without_tensors(value: Any) -> Any:
    """Turn a tensor, a list of tensors or lists of single-valued tensors into NumPy's values."""
    if isinstance(value, Tensor):
        return value.numpy(force=True)[()]
    if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor | list | tuple):
        return [_without_tensors(part) for part in value]
    return value


def _is_list(value: object) -> bool:
    arrays = (np.ndarray, pd.Series, pd.Index)
    return isinstance(value, list | tuple) or (isinstance(value, arrays) and value.ndim > 0)
