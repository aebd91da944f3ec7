"""The policies that do not learn and can be exported, in the form in which a policy is stored."""

from abc import ABC
from typing import Annotated, ClassVar

import torch
from torch import Tensor

from kuaisim.algorithms.base import Algorithm, Decision, Exploration, Problem
from kuaisim.algorithms.common.batch import Batch
from kuaisim.algorithms.settings import AlgorithmSettings
from kuaisim.core.settings import Neutral
from kuaisim.envs.paper import without_history
from kuaisim.ranking.topk import top_unseen


class Fixed(Algorithm, ABC):
    """It acts by one table of `values`, and never learns."""

    learns_from = "steps"
    settings_type: ClassVar[type[AlgorithmSettings]] = AlgorithmSettings

    values: Tensor

    def __init__(self, settings: AlgorithmSettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        size = problem.catalogue.n_items if problem.action == "slate" else problem.action_width
        self.register_buffer("values", torch.zeros(size))

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return {}

    def update(self, batch: Batch) -> dict[str, Tensor]:
        return {}


class FixedRankingSettings(AlgorithmSettings):
    skips_history: Annotated[bool, Neutral(True)] = True


class FixedRanking(Fixed):
    action_kind = "slate"
    reads_session = True
    settings_type = FixedRankingSettings

    settings: FixedRankingSettings

    def act(self, observation: Tensor, exploration: Exploration | None = None) -> Decision:
        problem = self.problem
        if not self.settings.skips_history:
            observation = without_history(observation)
        return Decision(
            top_unseen(self.values, observation, problem.slate_size, problem.candidates)
        )

    def item_scores(self, observation: Tensor) -> Tensor:
        return self.values.expand(len(observation), -1)


class FixedWeights(Fixed):
    action_kind = "fusion"

    def act(self, observation: Tensor, exploration: Exploration | None = None) -> Decision:
        return Decision(self.values.expand(len(observation), -1))


EXPORTED: dict[str, type[Fixed]] = {
    **dict.fromkeys(
        ("popular", "best_rate", "best_fixed", "trending", "score_table"), FixedRanking
    ),
    **dict.fromkeys(("uniform", "click_only"), FixedWeights),
}
