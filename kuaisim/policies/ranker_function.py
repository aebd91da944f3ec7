"""A ranker given as a function that returns item ids, best first."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from kuaisim.core.errors import InputError
from kuaisim.data.behaviours import unpack
from kuaisim.envs.paper import without_history
from kuaisim.policies.base import Situation
from kuaisim.policies.ranker import Ranker
from kuaisim.ranking.candidates import Candidates
from kuaisim.ranking.item_lists import ItemLists, within
from kuaisim.ranking.seen import seen_items
from kuaisim.ranking.topk import users_at_once
from kuaisim.simulator.catalogue import LogIndex
from kuaisim.simulator.observation import FEEDBACK, HISTORY, ITEMS, PADDING, USER

_LONGEST_LIST = 4096
_LONGEST_ORDER = 512
"""A function that ignores the candidates is asked for this many items, to find them in its list."""
_MANY_USERS = 0.25
"""If more than this share of the users needed a longer list, later requests start with it."""


@dataclass(frozen=True, repr=False)
class Requests:
    """The argument of a ranker function, which returns item ids for each user, best first.

    Give the function wherever a policy is taken, or name it as `package.module:function`.

    Example:
        ```python
        def newest_first(requests):
            newest = sorted(requests.item_ids, reverse=True)[: requests.slate_size]
            return [newest for _ in requests.user_ids]


        print(kuaisim.evaluate(newest_first, "sims/kuairand", "listwise", users=64).metrics)
        ```
    """

    user_ids: NDArray[Any]
    """The log's ids of the users. If an id repeats, each is an independent copy of that user."""
    history: pd.DataFrame
    """Each user's last 50 items, oldest first, with `item_id` and a column for each behaviour, as
    `SavedPolicy.recommend` takes them. The index is the user's position in `user_ids`."""
    item_ids: NDArray[Any]
    """The simulator's catalogue. Any other id that the ranker returns is skipped."""
    slate_size: int
    """How many items to return. It is more than are shown if shorter lists had too few items
    that are unseen and among the candidates."""
    candidates: Sequence[NDArray[Any]] | None = None
    """The ids that each user may be shown, in the order of `user_ids`, or None if any may be."""
    now: pd.Timestamp | None = None
    """The time in UTC at which the simulator stands, which is that of its last logged row, or of
    the last before the test rows when `compare` checks those. It does not move in an episode. For a
    real log, it is that of the first row that is valued. It is None if there are no times."""
    item_titles: NDArray[Any] | None = None
    """The title of each of `item_ids`, or None if the log has no titles. An item without one has
    the empty text."""

    def __repr__(self) -> str:
        """Printing the requests does not count as reading the history."""
        shown = (f"{field.name}={vars(self)[field.name]!r}" for field in fields(self))
        return f"Requests({', '.join(shown)})"

    def __getattribute__(self, name: str) -> Any:
        if name == "history":  # `RankerFunction` needs to know whether it is read.
            object.__setattr__(self, "_history_was_read", True)
        return object.__getattribute__(self, name)


class _Listed(NamedTuple):
    """The items of several lists, end to end and in order."""

    owners: Tensor
    """(L,) the list that each is in."""
    items: Tensor
    positions: Tensor
    """(L,) each one's place in the list as the function gave it."""

    def where(self, kept: Tensor) -> "_Listed":
        return _Listed(*(values[kept] for values in self))


class RankerFunction(Ranker):
    """Asks for a slate's worth of items, and for longer lists while too few can be shown."""

    is_repeatable = False

    def __init__(self, name: str, catalogue: LogIndex, function: Callable[[Requests], Any]) -> None:
        super().__init__(name, catalogue)
        self.code = function
        self._user_ids, self._item_ids = np.array(catalogue.user_ids), np.array(catalogue.item_ids)
        self._item_ids.flags.writeable = False
        self._titles = None
        if catalogue.item_titles is not None:
            self._titles = np.array(catalogue.item_titles, object)
            self._titles.flags.writeable = False
        self._unknown = self._returned = 0
        self._reads_history = self._has_repeated = self._ignores_candidates = False
        self._needed_length = 0
        """The longest lists that many users have needed so far. Later requests start with those."""
        self._failure: tuple[int, str] | None = None
        """The shortest long list for which the function has failed, and how it failed."""

    def skipped(self, situation: Situation) -> Tensor:
        if self._may_repeat(situation):
            return without_history(situation.observation)
        return super().skipped(situation)

    def slates(self, situation: Situation) -> Tensor:
        slates = super().slates(situation)
        if self._may_repeat(situation):
            is_seen = within(slates, super().skipped(situation)[:, ITEMS]) & (slates != PADDING)
            self._has_repeated |= bool(is_seen.any())
        return slates

    def _may_repeat(self, situation: Situation) -> bool:
        """A function that reads the history may repeat items on purpose, if repeats can pay."""
        repeats_pay = situation.env is None or situation.env.settings.repeats != "ignored"
        return repeats_pay and self._reads_history

    def lists(self, situation: Situation) -> Tensor:
        size, candidates = situation.slate_size, situation.candidates
        lists = torch.full((len(situation.asked), situation.depth), PADDING)
        allowed = (
            self.catalogue.n_items if candidates is None else candidates.counts(situation.users)
        )
        short = torch.arange(len(lists))
        lengths = self._lengths(situation)
        shortest = next((each for each in lengths if each >= self._needed_length), lengths[-1])
        length: int | None = shortest
        while length is not None:
            listed = self._ask(situation.only(situation.asked[short]), length)
            if listed is None:
                if length == shortest:  # Start again, with the lengths that still work.
                    return self.lists(situation)
                break
            if len(short) > _MANY_USERS * len(lists):
                self._needed_length = length
            found = ItemLists(listed.owners, listed.items, len(short))
            lists[short] = found.first(torch.arange(len(short)), lists.shape[1])
            present = lists != PADDING
            unseen = present & ~within(lists, seen_items(self.skipped(situation)))
            short = ((unseen.sum(1) < size) & (present.sum(1) < allowed)).nonzero()[:, 0]
            if not len(short):
                break
            # Unknown ids in this answer may have made longer lists worth asking for.
            length = next((each for each in self._lengths(situation) if each > length), None)
        if self._unknown == self._returned > 0:
            raise InputError(
                f"{self.name} gave no item of {self._source}. Return the log's own ids, such as "
                f"{self.catalogue.item_ids[0]}, which `requests.item_ids` lists."
            )
        return lists

    def order(self, situation: Situation, places: Tensor, items: Tensor) -> Tensor:
        """An item gets minus its position in the list that has the given items as candidates."""
        users, catalogue = situation.batch[:, USER], self.catalogue
        wanted = Candidates.of_pairs(users[places], items, catalogue.n_users, catalogue.n_items)
        values = torch.full((len(wanted),), -torch.inf, dtype=torch.float64)
        asked = places.unique()
        asked = asked[wanted.counts(users[asked]).argsort(stable=True)]
        at_once = users_at_once(_LONGEST_ORDER)
        for first in range(0, len(asked), at_once):
            part = replace(situation, asked=asked[first : first + at_once], candidates=wanted)
            listed = self._ranked_candidates(part, int(wanted.counts(part.users).max()))
            found = wanted.find(part.users[listed.owners], listed.items[:, None])[:, 0]
            values[found] = (-listed.positions).double()
        return values[wanted.find(users[places], items[:, None])[:, 0]]

    def _ranked_candidates(self, situation: Situation, count: int) -> _Listed:
        """Ask for `count` items, or for a long list if the function ignores the candidates."""
        listed, tried = None, None
        while True:
            longest = self._lengths(situation)[-1]
            # Unknown ids use up places, so the list is longer by their share.
            needed = _LONGEST_ORDER / max(0.1, 1 - self.unknown_share())
            length = min(longest, max(count, round(needed)) if self._ignores_candidates else count)
            if listed is not None and tried is not None and length < 1.25 * tried:
                return listed
            listed, tried = self._ask(situation, max(length, situation.slate_size)), length

    def unknown_share(self) -> float:
        return self._unknown / max(1, self._returned)

    def can_repeat(self) -> bool:
        return self._reads_history

    def notes(self) -> list[str]:
        notes = []
        if self._unknown:
            fate = "and skipped" if self._is_simulated else "so no row can value them"
            notes.append(
                f"{self.unknown_share():.1%} of the ids from {self.name} are not in "
                f"{self._source}, {fate}."
            )
        if self._has_repeated:
            notes.append(
                f"{self.name} reads the history and lists items from it. Repeats can get feedback "
                "here, so they were shown. If that is not meant, have it leave them out."
            )
        return notes + self.failures() + super().notes()

    def failures(self) -> list[str]:
        if not self._failure:
            return []
        length, cause = self._failure
        return [
            f"Shorter lists from {self.name} are used, because it failed when it was asked for "
            f"{length:,} items: {cause}"
        ]

    def _lengths(self, situation: Situation) -> list[int]:
        """Return the lengths of list to ask for, from a slate's size up."""
        size, n_items = situation.slate_size, self.catalogue.n_items
        longest = min(n_items, _LONGEST_LIST)
        # A function that skips the history may be unable to list the whole catalogue.
        wanted = (
            16 * size,
            max(16 * size, situation.depth),
            64 * size,
            256 * size,
            n_items - HISTORY - 1,
            n_items,
        )
        longer = {min(length, longest) for length in wanted}
        if self._unknown:  # They use up places, so a list may need to be longer than the catalogue.
            longer |= {min(4 * n_items, _LONGEST_LIST), _LONGEST_LIST}
        limit = self._failure[0] if self._failure else _LONGEST_LIST + 1
        return [size, *sorted(length for length in longer if size < length < limit)]

    def _ask(self, situation: Situation, length: int) -> _Listed | None:
        """Return the candidates that the function lists, or None if it fails on a long list."""
        parts = [torch.zeros(3, 0, dtype=torch.int64)]
        group = users_at_once(length)
        for first in range(0, len(situation.asked), group):
            part = situation.only(situation.asked[first : first + group])
            try:
                listed = self._listed(self._call(self._requests(part, length)))
            except InputError as error:
                if length == situation.slate_size:
                    raise
                self._failure = length, repr(error.__cause__) if error.__cause__ else str(error)
                return None
            if part.candidates is not None:
                users = part.users[listed.owners]
                is_allowed = part.candidates.allows(users, listed.items[:, None])[:, 0]
                self._ignores_candidates |= not is_allowed.all()
                listed = listed.where(is_allowed)
            parts.append(torch.stack([listed.owners + first, listed.items, listed.positions]))
        return _Listed(*torch.cat(parts, 1))

    def _requests(self, situation: Situation, length: int) -> Requests:
        observation, names = situation.observation, list(self.catalogue.behaviours.names)
        known = observation[:, ITEMS] >= 0
        labels = unpack(observation[:, FEEDBACK][known], len(names)).long().numpy()
        history = pd.DataFrame(labels, known.nonzero()[:, 0].numpy(), names)
        history.insert(0, "item_id", self._item_ids[observation[:, ITEMS][known].numpy()])
        user_ids = self._user_ids[situation.users.numpy()]
        if situation.home is not None and situation.env is not None:  # Some have no index at home.
            users = situation.env.cohort.observation[situation.asked, USER]
            user_ids = situation.env.simulator.user_ids[users.numpy()]
        allowed = self._allowed_ids(situation.candidates, situation.users)
        now = situation.log_start
        if self._is_simulated and situation.env is not None:
            now = situation.env.simulator.now
        return Requests(user_ids, history, self._item_ids, length, allowed, now, self._titles)

    def _allowed_ids(
        self, candidates: Candidates | None, users: Tensor
    ) -> list[NDArray[Any]] | None:
        if candidates is None:
            return None
        distinct = users if candidates.by_user else users[:1]
        lists = [self._item_ids[items.numpy()] for items in candidates.lists(distinct)]
        for ids in lists:
            ids.flags.writeable = False
        return lists if candidates.by_user else lists * len(users)

    def _call(self, requests: Requests) -> Any:
        """Return the function's lists of ids, of which there is one for each user."""
        try:
            given = self.code(requests)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)[1:]
            where = f" at {frames[0].filename}, line {frames[0].lineno}" if frames else ""
            raise InputError(
                f"{self.name} raised {type(error).__name__} ({error}){where}. It must be a "
                "function of one kuaisim.extend.Requests. If it takes a simulator's observations, "
                "name its parameter `observation`."
            ) from error
        self._reads_history |= "_history_was_read" in vars(requests)
        lists = _without_tensors(given.to_numpy() if isinstance(given, pd.DataFrame) else given)
        users = len(requests.user_ids)
        if not (_is_list(lists) and len(lists) == users and all(map(_is_list, lists))):
            raise InputError(
                f"{self.name} must return a list of item ids for each of the {users} users that "
                f"it is given, in their order. It returned {given!r:.80}."
            )
        return lists

    def _listed(self, lists: Any) -> _Listed:
        """Turn lists of ids into indices. An id that comes twice in a list counts only once."""
        kinds = {
            ids.dtype if isinstance(ids, np.ndarray) and ids.ndim == 1 else None for ids in lists
        }
        if len(kinds) == 1 and kinds.pop() is not None:
            all_ids = np.concatenate(list(lists))
        else:
            all_ids = np.fromiter(chain.from_iterable(lists), object)
        try:  # The lookup is slow, so it sees each id only once.
            codes, distinct = pd.factorize(all_ids, use_na_sentinel=False)
        except TypeError:  # Something that cannot be hashed, such as a list, is an unknown id.
            codes, distinct = np.arange(len(all_ids)), all_ids
        items = self.catalogue.item_indices(list(distinct))[torch.tensor(codes)]
        lengths = torch.tensor([*map(len, lists)])
        owners = torch.repeat_interleave(lengths)
        positions = torch.arange(len(items)) - (lengths.cumsum(0) - lengths)[owners]

        known, n_items = items >= 0, self.catalogue.n_items
        self._unknown += int((~known).sum())
        self._returned += len(items)
        items = items.where(known, n_items)
        is_repeat = torch.tensor(pd.Index((owners * (n_items + 1) + items).numpy()).duplicated())
        kept = known & ~is_repeat if self._is_simulated else ~known | ~is_repeat
        return _Listed(owners, items, positions).where(kept)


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
