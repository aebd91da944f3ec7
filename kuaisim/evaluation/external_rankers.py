"""Runs an external ranker as a policy. It is a function or a table of scores, in the log's ids."""

import hashlib
import inspect
import traceback
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from kuaisim.core.errors import InputError
from kuaisim.core.plugin_sources import source_digest
from kuaisim.core.plugins import is_plugin, load
from kuaisim.data.behaviours import unpack
from kuaisim.data.files.sources import is_table
from kuaisim.envs.base import TaskEnv
from kuaisim.envs.observation import FEEDBACK, ITEMS, USER
from kuaisim.evaluation.heuristics import HEURISTIC_NAMES
from kuaisim.evaluation.score_table import ScoreTable, table_content
from kuaisim.simulator.catalogue import Catalogue


@dataclass(frozen=True)
class Requests:
    """The argument of a ranker function, which returns item ids for each user, best first."""

    user_ids: NDArray[Any]
    """An id may appear more than once. Each appearance is an independent copy of that user."""
    history: pd.DataFrame
    """Each user's last 50 items, oldest first, with `item_id` and a column for each behaviour, as
    `Policy.recommend` takes them. The index is the user's position in `user_ids`."""
    item_ids: NDArray[Any]
    """The simulator's catalogue. Any other id that the ranker returns is skipped."""
    slate_size: int


@runtime_checkable
class ExternalRanker(Protocol):
    def slates(self, env: TaskEnv, observation: Tensor) -> Tensor: ...

    def notes(self) -> list[str]:
        """Describe how the slates so far have differed from what the ranker asked for."""


def is_score_table(name: str) -> bool:
    return is_table(Path(name.partition("?")[0] if "://" in name else name))


def is_code(name: str) -> bool:
    """Tell `package.module:name` from a URI, and from a folder with a colon in its name."""
    return is_plugin(name) and "/" not in name and not Path(name).exists()


def is_ranker(name: str) -> bool:
    return is_score_table(name) or (is_code(name) and not inspect.isclass(_load(name)))


def is_evaluation_only(name: str) -> bool:
    """Heuristic baselines and external rankers are fixed: they are evaluated, but not trained."""
    return name in HEURISTIC_NAMES or is_ranker(name)


def load_ranker(given: str | pd.DataFrame, catalogue: Catalogue) -> ExternalRanker:
    if isinstance(given, pd.DataFrame) or is_score_table(given):
        return ScoreTable(given, catalogue)
    return _FunctionRanker(given, catalogue)


def digest_of(name: str) -> str:
    """Hash a table's content, or the source of a function or class."""
    if is_score_table(name):
        return hashlib.sha256(table_content(name)).hexdigest()[:16]
    return source_digest(name)


def _load(name: str) -> Any:
    module = name.partition(":")[0]
    return load(name, "function or class", lambda it: getattr(it, "__module__", "") == module)


class _FunctionRanker:
    def __init__(self, name: str, catalogue: Catalogue) -> None:
        self._name, self._function, self._catalogue = name, _load(name), catalogue
        self._user_ids, self._item_ids = np.array(catalogue.user_ids), np.array(catalogue.item_ids)
        self._item_ids.flags.writeable = False
        self._unknown = self._returned = 0

    def slates(self, env: TaskEnv, observation: Tensor) -> Tensor:
        requests = self._requests(observation[env.active], env.settings.slate_size)
        try:
            lists = self._function(requests)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)[1:]
            where = f" at {frames[0].filename}, line {frames[0].lineno}" if frames else ""
            raise InputError(
                f"{self._name} raised {type(error).__name__} ({error}){where}. It must be a "
                "function of one kuaisim.extend.Requests."
            ) from error
        slates = torch.zeros(env.users, requests.slate_size, dtype=torch.int64)
        slates[env.active] = self._first_known(lists, requests)
        return slates

    def notes(self) -> list[str]:
        share = self._unknown / max(1, self._returned)
        note = f"{share:.1%} of the ids from {self._name} are not in the simulator, and skipped."
        return [note] * bool(self._unknown)

    def _requests(self, observation: Tensor, slate_size: int) -> Requests:
        known, names = observation[:, ITEMS] >= 0, list(self._catalogue.behaviours.names)
        labels = unpack(observation[:, FEEDBACK][known], len(names)).long().numpy()
        history = pd.DataFrame(labels, known.nonzero()[:, 0].numpy(), names)
        history.insert(0, "item_id", self._item_ids[observation[:, ITEMS][known].numpy()])
        users = self._user_ids[observation[:, USER].numpy()]
        return Requests(users, history, self._item_ids, slate_size)

    def _first_known(self, given: Any, requests: Requests) -> Tensor:
        lists = np.asarray(given) if isinstance(given, pd.DataFrame | Tensor) else given
        users, size = len(requests.user_ids), requests.slate_size
        if not (_is_list(lists) and len(lists) == users and all(map(_is_list, lists))):
            raise InputError(
                f"{self._name} must return a list of item ids for each of the {users} users that "
                f"it is given, in their order. It returned {given!r:.80}."
            )
        ids = list(chain.from_iterable(lists))
        items = self._catalogue.item_indices(ids)
        rows = torch.arange(users).repeat_interleave(torch.tensor([*map(len, lists)]))
        known = items >= 0
        self._unknown += int((~known).sum())
        self._returned += len(ids)
        counts = rows[known].bincount(minlength=users)
        if counts.min() < size:
            row = int(counts.argmin())
            raise InputError(
                f"{self._name} gave user {requests.user_ids[row]} {int(counts[row])} of the "
                f"simulator's items, and a slate needs {size}. Return the log's own ids, and "
                "choose among `requests.item_ids` or give longer lists."
            )
        return items[known][(counts.cumsum(0) - counts)[:, None] + torch.arange(size)]


def _is_list(value: object) -> bool:
    arrays = (np.ndarray, pd.Series, pd.Index)
    return isinstance(value, list | tuple) or (isinstance(value, arrays) and value.ndim > 0)
