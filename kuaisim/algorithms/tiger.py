"""TIGER (Rajput et al., 2023): write the semantic id of the next item that a user likes."""

from dataclasses import dataclass
from itertools import accumulate

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import embedding

from kuaisim.algorithms.base import Decision, Exploration, Problem
from kuaisim.algorithms.common.batch import Batch
from kuaisim.algorithms.common.myopic import MyopicLearner
from kuaisim.algorithms.common.networks import adam, optimizer_step
from kuaisim.algorithms.common.softmax import EXCLUDED
from kuaisim.algorithms.encoders import STATE, make_encoder
from kuaisim.algorithms.sasrec import SASRecSettings, rewarded_items
from kuaisim.ranking.item_lists import repeated
from kuaisim.ranking.seen import seen_items
from kuaisim.ranking.semantic_ids import PrefixTree, item_codes
from kuaisim.ranking.topk import first_unseen, top_unseen
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.observation import PADDING, USER

_HIDDEN = 128
_BEAMS = 64
_BIAS_STEP = 4
"""A prefix is in few batches, so its biases move this many times as fast as the other weights."""


class TigerSettings(SASRecSettings):
    levels: int = Field(3, ge=1, le=8)
    """The number of codes in an item's semantic id."""
    codebook_size: int | None = Field(None, ge=2, le=4096)
    """The number of codes at each level. By default, it gives four times as many ids as items."""


class Tiger(MyopicLearner):
    """Its targets are the semantic ids of the logged items that earned a reward."""

    settings_type = TigerSettings
    network_settings = ("encoder", "levels", "codebook_size")

    settings: TigerSettings

    def __init__(self, settings: TigerSettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        self.encoder = make_encoder(settings, problem)
        self.decoder = Decoder(problem.catalogue, settings.levels, settings.codebook_size)

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return {"all": adam([self], self.settings.lr)}

    def act(self, observation: Tensor, exploration: Exploration | None = None) -> Decision:
        return Decision(self.decoder.slates(self.encoder(observation), observation, self.problem))

    def update(self, batch: Batch) -> dict[str, Tensor]:
        observation, items, weights = rewarded_items(batch, self.problem)
        loss = -(weights * self.decoder.log_probs(self.encoder(observation), items)).sum()
        return {"loss": optimizer_step(self.optimizers["all"], loss)}


class Decoder(nn.Module):
    """Writes ids of L codes, each one of C, from a state and the codes so far.

    It can write only the ids that items have.
    """

    codes: Tensor

    def __init__(self, catalogue: Catalogue, levels: int, codebook_size: int | None) -> None:
        super().__init__()
        self.tree = PrefixTree(catalogue.derived(_Codes(levels, codebook_size)))
        # K-means may round differently on another machine, so the ids are stored with the weights.
        self.register_buffer("codes", self.tree.codes.clone())
        self.register_load_state_dict_post_hook(_follow_stored_codes)  # type: ignore[no-untyped-call]
        size = self.tree.codebook_size
        self.start = nn.Linear(STATE, _HIDDEN)
        self.embeddings = nn.Parameter(0.5 * torch.randn(levels - 1, size, _HIDDEN))
        self.heads = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(_HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, size))
            for _ in range(levels)
        )
        most_nodes = (min(size**level, catalogue.n_items) for level in range(levels))
        *self._first_rows, rows = accumulate(most_nodes, initial=0)
        self.biases = nn.Parameter(torch.zeros(rows, size))

    def log_probs(self, state: Tensor, items: Tensor) -> Tensor:
        """Return the log-probabilities of (B, K) items' ids."""
        hidden = self.start(state)[:, None]
        total = torch.zeros_like(items, dtype=state.dtype)
        for level in range(self.tree.levels):
            codes, nodes = self.tree.codes[items, level], self.tree.paths[items, level]
            total = (
                total + self._next_codes(level, hidden, nodes).gather(2, codes[..., None])[..., 0]
            )
            hidden = self._after(level, hidden, codes)
        return total

    @torch.no_grad()
    def slates(
        self,
        state: Tensor,
        observation: Tensor,
        problem: Problem,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Return the (B, K) likeliest unseen items by beam search, or with a generator, draws.

        A code that leads only to seen items is dropped, and its probability is not passed to its
        siblings. Otherwise a poor item would be shown for sharing a prefix with a good, seen one.
        """
        hidden, seen = self.start(state)[:, None], seen_items(observation).long()
        nodes = torch.zeros_like(seen[:, :1])
        log_probs = keys = torch.zeros_like(state[:, :1])
        for level in range(self.tree.levels):
            log_probs = log_probs[..., None] + self._next_codes(level, hidden, nodes)
            keys = log_probs if generator is None else _drawn_keys(keys, log_probs, generator)
            allowed = self._allowed(level, nodes, observation, seen, problem)
            keys = keys.masked_fill(~allowed | (log_probs == -torch.inf), -torch.inf).flatten(1)
            is_last = level == self.tree.levels - 1
            width = problem.slate_size if is_last else max(_BEAMS, problem.slate_size)
            keys, places = keys.topk(min(width, keys.shape[1]), sorted=is_last)
            beams, codes = places // allowed.shape[2], places % allowed.shape[2]
            log_probs = (
                log_probs.flatten(1).gather(1, places).masked_fill(keys == -torch.inf, -torch.inf)
            )
            nodes = self.tree.descend(level, nodes.gather(1, beams), codes)
            if not is_last:
                rows = beams + hidden.shape[1] * torch.arange(len(beams))[:, None]
                hidden = self._after(level, embedding(rows, hidden.flatten(0, 1)), codes)
        return _completed(nodes.where(keys > -torch.inf, PADDING), observation, problem)

    def _next_codes(self, level: int, hidden: Tensor, nodes: Tensor) -> Tensor:
        """Return the (B, M, C) log-probabilities of the code that follows each of (B, M) nodes."""
        biases = embedding(nodes + self._first_rows[level], self.biases)
        logits: Tensor = self.heads[level](hidden) + _BIAS_STEP * biases
        return logits.masked_fill(~self.tree.allowed(level, nodes), EXCLUDED).log_softmax(2)

    def _after(self, level: int, hidden: Tensor, codes: Tensor) -> Tensor:
        if level == self.tree.levels - 1:
            return hidden
        return hidden + embedding(codes, self.embeddings[level])

    def _allowed(
        self, level: int, nodes: Tensor, observation: Tensor, excluded: Tensor, problem: Problem
    ) -> Tensor:
        if problem.candidates is None:
            return self.tree.allowed(level, nodes, excluded)
        items = problem.candidates.mask(observation[:, USER])
        rows, places = (excluded != PADDING).nonzero().T
        items[rows, excluded[rows, places]] = False
        return self.tree.allowed_among(level, nodes, items)


@dataclass(frozen=True)
class _Codes:
    """Equal settings compare equal, so that `Catalogue.derived` clusters the items only once."""

    levels: int
    codebook_size: int | None

    def __call__(self, catalogue: Catalogue) -> Tensor:
        return item_codes(catalogue, self.levels, self.codebook_size)


def _follow_stored_codes(decoder: Decoder, incompatible_keys: object) -> None:
    if not torch.equal(decoder.codes, decoder.tree.codes):
        decoder.tree = PrefixTree(decoder.codes.clone())


def _drawn_keys(parents: Tensor, log_probs: Tensor, generator: torch.Generator) -> Tensor:
    """Return (B, M, C) keys whose largest are draws without replacement (Kool et al., 2019).

    Each id comes after an exponential wait at the rate of its probability, and a prefix comes with
    its first id. A key is minus the wait.
    """
    noise = torch.rand(log_probs.shape, generator=generator).clamp_min_(1e-10).log_()
    keys = noise * log_probs.clamp_min(-60).neg_().exp_()
    return keys - keys.amax(2, keepdim=True) + parents[..., None]


def _completed(ranked: Tensor, observation: Tensor, problem: Problem) -> Tensor:
    """Take (B, K) slates from lists that end in `PADDING` if a user has too few unseen items."""
    size, candidates = problem.slate_size, problem.candidates
    spare = top_unseen(problem.catalogue.item_counts, observation, size, candidates)
    ranked = torch.cat([ranked, spare], 1)
    return first_unseen(ranked.where(~repeated(ranked), PADDING), observation, size, candidates)
