"""ListCVAE (Jiang et al., 2019): generate a whole slate, given the reward that it should earn."""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence
from torch.nn.functional import embedding

from kuaisim.algorithms.base import Decision, Exploration, Problem
from kuaisim.algorithms.common.batch import Batch
from kuaisim.algorithms.common.layers import mlp
from kuaisim.algorithms.common.myopic import MyopicLearner
from kuaisim.algorithms.common.networks import adam, add_gumbel, optimizer_step
from kuaisim.algorithms.encoders import STATE, make_encoder
from kuaisim.algorithms.settings import ReplaySettings
from kuaisim.envs import rng
from kuaisim.ranking.candidates import Candidates
from kuaisim.ranking.index import catalogue_ranker
from kuaisim.ranking.seen import most_seen, seen_items
from kuaisim.ranking.topk import first_unseen
from kuaisim.simulator.catalogue import VECTOR_WIDTH
from kuaisim.simulator.observation import USER

LATENT = 32
"""The width of the latent vector."""
CONDITION = 16
"""The width of the embedded reward on which a slate is conditioned."""


class ListCVAESettings(ReplaySettings):
    replay_size: int = Field(20_000, ge=1, le=10_000_000)
    """The replay buffer's capacity in rows. It is small, since the model improves one step each
    time that the buffer is refilled."""
    lr: float = Field(1.01e-3, gt=0)
    """The networks' learning rate."""
    beta: float = Field(0.426, ge=0)
    """The weight of KL(posterior || prior). Lower gives more variety, and less reward."""
    negatives: int = Field(100, ge=1, le=100_000)
    """The number of negative items in the sampled softmax."""
    candidates: int = Field(200, ge=1)
    """When exploring, each slot is drawn from this many items."""
    quantile: float = Field(0.98, gt=0, lt=1)
    """`act` conditions on this quantile of the L-rewards seen."""


class ListCVAE(MyopicLearner):
    settings_type = ListCVAESettings
    learning_only = ("posterior",)

    settings: ListCVAESettings
    vectors: Tensor

    def __init__(self, settings: ListCVAESettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        context = STATE + CONDITION
        slate = problem.slate_size * VECTOR_WIDTH
        self.encoder = make_encoder(settings, problem)
        self.condition = nn.Linear(1, CONDITION)
        self.posterior = mlp(context + slate, 128, 2 * LATENT)
        self.prior = mlp(context, 64, 2 * LATENT)
        self.decoder = mlp(context + LATENT, 128, slate)
        self.wanted = nn.Parameter(torch.zeros(()))
        """The L-reward that `act` conditions on."""
        self.register_buffer("vectors", problem.catalogue.item_vectors, persistent=False)
        self.ranker = catalogue_ranker(
            problem.catalogue, problem.indexed and problem.candidates is None
        )

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        networks = [self.encoder, self.condition, self.posterior, self.prior, self.decoder]
        scale = self.problem.reward_weights.abs().max().item()
        return {
            "networks": adam(networks, self.settings.lr),
            "wanted": torch.optim.Adam([self.wanted], 0.01 * scale),
        }

    def act(self, observation: Tensor, exploration: Exploration | None = None) -> Decision:
        users = len(observation)
        if exploration is None:  # The latent gives the slates variety, so evaluation samples it.
            draw = torch.special.ndtri(rng.from_observation(observation, LATENT))
        else:
            draw = torch.randn(users, LATENT, generator=exploration.generator)
        context = self._context(observation, self.wanted.expand(users))
        prior = _gaussian(self.prior(context))
        slots = self._decode(context, prior.loc + prior.scale * draw)
        allowed = self.problem.candidates
        if exploration is not None and allowed is None:
            return Decision(self._sample(slots, observation, exploration.generator))
        slate = observation.new_empty(users, 0, dtype=torch.int64)
        for queries in slots.unbind(1):
            if exploration is None or allowed is None:
                item = self.ranker(queries, observation, 1, excluded=slate, candidates=allowed)
            else:
                ranked = self._sample_allowed(queries, observation, allowed, exploration.generator)
                item = first_unseen(ranked, observation, 1, allowed, excluded=slate)
            slate = torch.cat([slate, item], 1)
        return Decision(slate)

    def _sample_allowed(
        self, queries: Tensor, observation: Tensor, allowed: Candidates, generator: torch.Generator
    ) -> Tensor:
        """Draw a ranking from one slot's softmax over a random set of each user's allowed items."""
        needed = most_seen(observation) + self.problem.slate_size
        count = max(self.settings.candidates, needed)
        noise = torch.rand(len(queries), 1 + count, generator=generator)
        items = allowed.sample(observation[:, USER], noise)
        logits = (embedding(items.clamp_min(0), self.vectors) @ queries[:, :, None])[..., 0]
        add_gumbel(logits, generator)
        return items.gather(1, logits.masked_fill_(items < 0, -torch.inf).topk(needed).indices)

    def _sample(self, slots: Tensor, observation: Tensor, generator: torch.Generator) -> Tensor:
        """Draw each slot from its softmax over a separate random set of items.

        The model imitates its own slates. If those were its likeliest items, it would soon know
        no others.
        """
        n_items = len(self.vectors)
        size = slots.shape[1]
        count = min(self.settings.candidates, n_items // size)
        if self.problem.indexed:  # One item from each stratum, since a permutation costs O(N).
            stratum = n_items // (size * count)
            items = stratum * torch.arange(size * count)
            items += torch.randint(stratum, items.shape, generator=generator)
            items += torch.randint(n_items, (), generator=generator)
            items = items.view(count, size).T % n_items
        else:
            items = torch.randperm(n_items, generator=generator)[: size * count].view(size, count)
        logits = slots.transpose(0, 1) @ self.vectors[items].mT
        add_gumbel(logits, generator)
        logits.masked_fill_(_seen(items, observation).transpose(0, 1), -torch.inf)
        return items.gather(1, logits.argmax(2)).T

    def update(self, batch: Batch) -> dict[str, Tensor]:
        settings = self.settings
        rewards = batch.immediate_reward
        context = self._context(batch.observation, rewards)
        shown = embedding(batch.slate, self.vectors)
        posterior = _gaussian(self.posterior(torch.cat([context, shown.flatten(1)], 1)))
        kl = kl_divergence(posterior, _gaussian(self.prior(context))).sum(1).mean()

        slots = self._decode(context, posterior.loc + posterior.scale * self.noise(posterior.loc))
        sampled = torch.randint(len(self.vectors), (settings.negatives,), generator=self.generator)
        positive = (slots * shown).sum(2)
        negative = (slots @ self.vectors[sampled].T).logsumexp(2)
        reconstruction = (positive.logaddexp(negative) - positive).sum(1).mean()
        optimizer_step(self.optimizers["networks"], reconstruction + settings.beta * kl)

        # The pinball loss is lowest at the quantile. A gradient step keeps the learners equal.
        excess = rewards - self.wanted
        pinball = (excess.relu() + (settings.quantile - 1) * excess).mean()
        optimizer_step(self.optimizers["wanted"], pinball)
        return {
            "reconstruction_loss": reconstruction,
            "kl": kl,
            "wanted_reward": self.wanted.detach().clone(),
        }

    def _context(self, observation: Tensor, rewards: Tensor) -> Tensor:
        return torch.cat([self.encoder(observation), self.condition(rewards[:, None])], 1)

    def _decode(self, context: Tensor, latent: Tensor) -> Tensor:
        """Return a query for each slot, with shape (B, K, 32)."""
        slots: Tensor = self.decoder(torch.cat([context, latent], 1))
        return slots.view(len(context), -1, VECTOR_WIDTH)


def _seen(items: Tensor, observation: Tensor) -> Tensor:
    """Return whether each user has seen each of these (K, C) distinct items, as (B, K, C)."""
    ordered, order = items.flatten().sort()
    history = seen_items(observation).long()
    places = torch.searchsorted(ordered, history).clamp_max(len(order) - 1)
    places = order[places].where(ordered[places] == history, len(order))
    seen = torch.zeros(len(history), len(order) + 1, dtype=torch.bool).scatter_(1, places, True)
    return seen[:, :-1].reshape(-1, *items.shape)


def _gaussian(outputs: Tensor) -> Normal:
    mean, log_std = outputs.chunk(2, 1)
    return Normal(mean, log_std.clamp(-6, 3).exp(), validate_args=False)
