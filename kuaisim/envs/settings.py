"""The settings that every task has."""

from typing import Annotated

from pydantic import Field

from kuaisim.core.plugins.loading import Choices
from kuaisim.core.settings import Neutral, RewardWeights, Seed, Settings
from kuaisim.envs.scenarios.registry import SCENARIOS
from kuaisim.envs.users import CohortSettings
from kuaisim.ranking.candidate_table import CandidatesSetting
from kuaisim.ranking.index import Retrieval, is_indexed

MAX_USERS = 100_000


class TaskSettings(CohortSettings):
    reward_weights: RewardWeights = None
    """Each behaviour's or amount's weight in an item's reward. Each task has a default."""
    candidates: Annotated[CandidatesSetting, Neutral(None)] = None
    """The items that may be shown: a table with `item_id` and optionally `user_id`, or `{last_days:
    N}` for the items of the log's last N days. By default, all may be."""
    scenario: Annotated[Choices | None, Neutral(None)] = None
    """One or several assumptions about long-term behaviour, which are added to the simulator."""
    retrieval: Annotated[Retrieval, Neutral("auto")] = "auto"
    """Whether rankings score every item or search an index. `auto` chooses by the catalogue."""

    _scenario = SCENARIOS.several("scenario")

    @property
    def skips_history(self) -> bool:
        """Whether rankings leave out what a user has just seen. The original's do not."""
        return self.preset != "paper"

    def is_indexed(self, n_items: int) -> bool:
        return is_indexed(self.retrieval, n_items, self.candidates is not None)


class CohortSize(Settings):
    users: int = Field(ge=1, le=MAX_USERS)
    seed: Seed
