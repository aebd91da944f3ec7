"""Runs an external ranker as a policy. It is a function or a table of scores, in the log's ids."""

import inspect
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import pandas as pd
from torch import Tensor

from kuaisim.core.plugins.loading import is_plugin, load
from kuaisim.core.plugins.sources import running_digest
from kuaisim.data.files.id_tables import content_digest, table_content
from kuaisim.data.files.sources import is_table
from kuaisim.envs.base import TaskEnv
from kuaisim.policies.baselines import HEURISTIC_NAMES
from kuaisim.policies.ranker_function import FunctionRanker
from kuaisim.policies.score_table import ScoreTable
from kuaisim.simulator.catalogue import Catalogue


@runtime_checkable
class ExternalRanker(Protocol):
    def slates(self, env: TaskEnv, observation: Tensor) -> Tensor:
        """Return the (B, K) slates of the env's users, under its current candidates."""

    def scores(self, observation: Tensor, rows: Tensor, items: Tensor, slate_size: int) -> Tensor:
        """Return the (R,) float64 score of `items[r]` for `observation[rows[r]]`.

        An item that the ranker does not list scores -inf. `slate_size` is the length of the lists
        that a function is ordinarily asked for.
        """

    def notes(self) -> list[str]:
        """Describe how the slates so far have differed from what the ranker asked for."""


def is_score_table(name: str) -> bool:
    return is_table(Path(name.partition("?")[0] if "://" in name else name))


def is_code(name: str) -> bool:
    """Tell `package.module:name` from a URI, and from a folder with a colon in its name."""
    return is_plugin(name) and "/" not in name and not Path(name).exists()


def is_ranker(name: str) -> bool:
    return is_score_table(name) or (is_code(name) and not inspect.isclass(load_function(name)))


def is_evaluation_only(name: str) -> bool:
    """Heuristic baselines and external rankers are fixed: they are evaluated, but not trained."""
    return name in HEURISTIC_NAMES or is_ranker(name)


def load_ranker(given: str | pd.DataFrame, catalogue: Catalogue) -> ExternalRanker:
    if isinstance(given, pd.DataFrame) or is_score_table(given):
        return ScoreTable(given, catalogue)
    return FunctionRanker(given, load_function(given), catalogue)


def digest_of(name: str) -> str:
    """Hash a table's content, or the source of a function or class."""
    if is_score_table(name):
        return content_digest(table_content(name, "scores"))
    return running_digest(name)


def load_function(name: str) -> Any:
    module = name.partition(":")[0]
    return load(name, "function or class", lambda it: getattr(it, "__module__", "") == module)
