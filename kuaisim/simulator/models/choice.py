"""The response model of a log of positives: which items a user chooses, at a stated rate."""

import torch
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag

from kuaisim.core.settings import Settings
from kuaisim.data.history import Histories
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.exposure import TwoTowers, weighted_sample
from kuaisim.simulator.response import Preset, ResponseModel, State, select

RANK = 64


class ChoiceModel(ResponseModel):
    """An item's logit is a level plus log p(i | u), the share of the user's choices that it has.

    p is a softmax of the item's log popularity and two weighted scores. One is that of the exposure
    model's towers. The other is log(1 + x), where x is how much more than its popularity a
    truncated SVD of the log expects of the item. A user's taste comes from the distinct items of
    their logged rows, so it does not change in an episode.
    """

    name = "choice"

    weights: Tensor
    """(2,) those of the towers' score and of the SVD's."""
    log_shares: Tensor
    level: Tensor
    svd_inputs: Tensor
    """(N, RANK) vectors, whose mean over a user's items is that user's."""
    svd_outputs: Tensor

    def __init__(self, catalogue: Catalogue, settings: Settings, preset: Preset) -> None:
        super().__init__(catalogue, settings, preset)
        self.towers = TwoTowers(catalogue.user_attributes, catalogue.item_attributes, primary=0)
        table = (catalogue.n_items, RANK)
        shapes = {"weights": (2,), "log_shares": table[:1], "level": ()}
        for name, shape in (shapes | {"svd_inputs": table, "svd_outputs": table}).items():
            self.register_buffer(name, torch.zeros(shape))

    def train(self, mode: bool = True) -> "ChoiceModel":
        self._vectors = self.towers.vectors().detach()
        return super().train(mode)

    def start(self, histories: Histories) -> State:
        rows = histories.select(histories.first_showings())
        state = {
            "queries": self.towers.queries(rows),
            "means": embedding_bag(rows.items, self.svd_inputs, rows.starts, mode="mean"),
        }
        items, log_weights = weighted_sample(self.log_shares.exp())
        groups = (select(state, it) for it in torch.arange(rows.n_users).split(256))
        totals = [
            (self.scores(it, items) @ self.weights + log_weights).logsumexp(1) for it in groups
        ]
        return state | {"offsets": -torch.cat(totals)}

    def scores(self, state: State, items: Tensor | None) -> Tensor:
        """Return the two (B, K, 2) scores of (B, K) items, of (K,) items for all, or of all N."""

        def products(users: Tensor, table: Tensor) -> Tensor:
            if items is None or items.dim() == 1:
                return users @ (table if items is None else table[items]).T
            return embedding(items, table).bmm(users[..., None])[..., 0]

        excess = products(state["means"], self.svd_outputs).relu_().log1p_()
        return torch.stack([products(state["queries"], self._vectors), excess], 2)

    def log_choices(self, state: State, slates: Tensor | None) -> Tensor:
        """Return log p(i | u) for (B, K) items, or with shape (B, N) for None."""
        log_shares = self.log_shares if slates is None else self.log_shares[slates]
        return self.scores(state, slates) @ self.weights + log_shares + state["offsets"][:, None]

    def probabilities(self, state: State, slates: Tensor | None, behaviours: int) -> Tensor:
        return (self.log_choices(state, slates) + self.level).sigmoid()[..., None]

    def draw(self, state: State, slates: Tensor, noise: Tensor) -> Tensor:
        return (noise < self.probabilities(state, slates, 1)).float()
