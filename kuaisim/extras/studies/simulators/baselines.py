"""Policies of widely different quality, which a good simulator ranks as the truth does."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from kuaisim.core.seeding import generator
from kuaisim.envs.users import CohortSettings
from kuaisim.ranking.topk import TopKRanker
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.observation import FEEDBACK, ITEMS


def baselines_to_rank(catalogue: Catalogue) -> dict[str, str | Callable[[Tensor], Tensor]]:
    """Return eight policies by name, in forms that `evaluate` takes."""
    ranker = catalogue.ranker
    primary = catalogue.behaviours.primary_index
    quality = ranker.item_scores[:, primary]
    size = CohortSettings().slate_size

    def rank_by(item_scores: Tensor, taste_weight: float = 0) -> Callable[[Tensor], Tensor]:
        vectors = torch.column_stack([taste_weight * ranker.content, item_scores])
        return partial(slates, TopKRanker(vectors))

    def slates(top: TopKRanker, observation: Tensor) -> Tensor:
        labels = (observation[:, FEEDBACK] >> primary & 1).float()
        taste = ranker.taste(observation[:, ITEMS], labels)
        return top.forward(torch.column_stack([taste, torch.ones(len(taste))]), observation, size)

    noise = quality.std() * torch.randn(len(quality), generator=generator(0, "rules"))
    return {
        "worst_rate": rank_by(-catalogue.item_rates[:, primary]),
        "random": "random",
        "popular": "popular",
        "noisy_rate": rank_by(quality + 2 * noise),
        "taste_only": rank_by(1e-4 * noise, 1),  # Noise breaks ties between like items.
        "best_rate": "best_rate",
        "ranker": rank_by(quality, float(ranker.match_weights[primary])),
        "keen_ranker": rank_by(quality, 4 * float(ranker.match_weights[primary])),
    }
