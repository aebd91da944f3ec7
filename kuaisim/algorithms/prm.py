"""PRM (Pei et al., 2019): a transformer re-ranks a first stage's shortlist."""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from kuaisim.algorithms.base import Decision, Exploration, Problem
from kuaisim.algorithms.cf import CFSettings
from kuaisim.algorithms.common.batch import Batch
from kuaisim.algorithms.common.item_scorer import ItemScorer
from kuaisim.algorithms.common.layers import transformer
from kuaisim.algorithms.common.myopic import MyopicLearner
from kuaisim.algorithms.common.networks import adam, optimizer_step
from kuaisim.algorithms.encoders import make_encoder
from kuaisim.ranking.topk import top_of_shortlist

_GROUP = 256
"""The re-ranker takes this many users at once, which bounds the memory of its attention."""


class PRMSettings(CFSettings):
    lr: float = Field(1.5e-3, gt=0)
    noise: float = Field(0.0847, ge=0)
    candidates: int = Field(50, ge=1, le=1000)
    """How many items the first stage passes on: at least a slate, and at most the catalogue."""
    width: int = Field(16, ge=4, le=1024, multiple_of=4)
    """The width of the re-ranker's transformer."""
    reranker_lr: float = Field(1.55e-3, gt=0)
    """The re-ranker's learning rate."""
    reranker_rows: int = Field(32, ge=1)
    """The re-ranker learns from this many of a learner's rows. Each costs it a whole list."""


class Reranker(nn.Module):
    """Adjusts each shortlisted item's first-stage score by attending to all the others."""

    def __init__(self, shortlist: int, item_width: int, width: int) -> None:
        super().__init__()
        self.tokens = nn.Linear(2 * item_width, width)
        self.positions = nn.Parameter(0.1 * torch.randn(shortlist, width))
        self.layers = transformer(width)
        self.head = nn.Linear(width, 1, bias=False)
        nn.init.zeros_(self.head.weight)

    def forward(self, items: Tensor, queries: Tensor) -> Tensor:
        """Score (B, C, D) items, in the first stage's order, for its (B, D) queries."""
        personalised = items * queries[:, None]
        tokens = self.tokens(torch.cat([items, personalised], 2)) + self.positions
        scores: Tensor = personalised.sum(2) + self.head(self.layers(tokens))[..., 0]
        return scores


class PRM(MyopicLearner):
    settings_type = PRMSettings

    settings: PRMSettings

    def __init__(self, settings: PRMSettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        self.encoder = make_encoder(settings, problem)
        self.scorer = ItemScorer(problem.catalogue, problem.indexed)
        self._count = min(max(settings.candidates, problem.slate_size), problem.catalogue.n_items)
        self.reranker = Reranker(self._count, self.scorer.own.shape[1], settings.width)

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return {
            "first_stage": adam([self.encoder, self.scorer], self.settings.lr),
            "reranker": adam([self.reranker], self.settings.reranker_lr),
        }

    def act(self, observation: Tensor, exploration: Exploration | None = None) -> Decision:
        queries = self.scorer.queries(self.encoder(observation))
        generator = exploration.generator if exploration else None
        shortlist, added_noise = self.scorer.best(
            queries,
            observation,
            self._count,
            self.problem.candidates,
            self.settings.noise,
            generator,
        )
        groups = zip(shortlist.split(_GROUP), queries.split(_GROUP), strict=True)
        reranked = [self.reranker(self.scorer.items(items), query) for items, query in groups]
        scores, problem = torch.cat(reranked) + added_noise, self.problem
        positions = top_of_shortlist(
            shortlist, scores, observation, problem.slate_size, problem.candidates
        )
        extras = {"shortlist": shortlist, "positions": positions}
        return Decision(shortlist.gather(1, positions), extras)

    def update(self, batch: Batch) -> dict[str, Tensor]:
        state = self.encoder(batch.observation)
        rewards = self.scaled_rewards(batch.feedback)
        first_loss = binary_cross_entropy_with_logits(self.scorer(state, batch.slate), rewards)

        # The list stays in the first stage's order: with the shown items first, position would
        # give the label away. The softmax is over those shown, as the others have no label.
        rows = slice(self.settings.reranker_rows)
        with torch.no_grad():
            items = self.scorer.items(batch.extras["shortlist"][rows])
            queries = self.scorer.queries(state[rows])
        scores = self.reranker(items, queries).gather(1, batch.extras["positions"][rows])
        list_loss = -(rewards[rows] * scores.log_softmax(1)).sum(1).mean()
        return {
            "first_stage_loss": optimizer_step(self.optimizers["first_stage"], first_loss),
            "list_loss": optimizer_step(self.optimizers["reranker"], list_loss),
        }
