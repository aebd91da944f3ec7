"""Reading a log and preparing it, in one step."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from kuaisim.data.dataset import Dataset, RawLog, SplitRule
from kuaisim.data.prepare import MIN_INTERACTIONS, prepare
from kuaisim.data.readers.registry import Data, read_log
from kuaisim.data.readers.rows import SizeLimits


class LoadSettings(SizeLimits):
    min_interactions: int = Field(MIN_INTERACTIONS, ge=1)
    """Users and items with fewer rows are dropped, repeatedly, until none is left to drop."""
    split: SplitRule | None = None
    """Which rows are held out for testing: the last 15% of the `days`, each user's 5 `last_rows`,
    or each user's `last_share` of 15%. As many before them are for validation. By default, the
    reader chooses the rule that suits its data set."""

    def load(self, data: Data, keys: Mapping[str, Any] | None = None) -> tuple[RawLog, Dataset]:
        """Return the log as it was read, and prepared. `keys` are those of its description."""
        log = read_log(data, self, keys)
        return log, prepare(log, self.min_interactions, self.split)

    def dataset(self, data: Data, keys: Mapping[str, Any] | None = None) -> Dataset:
        return self.load(data, keys)[1]
