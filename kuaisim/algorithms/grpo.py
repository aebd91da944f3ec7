"""GRPO (Shao et al., 2024): a policy gradient whose baseline is other rollouts of the same user."""

from collections.abc import Mapping
from typing import Any, ClassVar, cast

import torch
from pydantic import Field
from torch import Tensor, nn

from kuaisim.algorithms.base import Algorithm, Decision, Exploration, Problem
from kuaisim.algorithms.common.batch import Batch
from kuaisim.algorithms.common.item_scorer import ItemScorer
from kuaisim.algorithms.common.networks import TargetNetworks, adam, optimizer_step
from kuaisim.algorithms.common.softmax import ItemSoftmax, log_probs_in_order
from kuaisim.algorithms.encoders import make_encoder
from kuaisim.algorithms.ppo import clipped_loss
from kuaisim.algorithms.settings import AlgorithmSettings, GroupSettings
from kuaisim.algorithms.tiger import Decoder
from kuaisim.core.devices import can_synchronise
from kuaisim.core.errors import InputError
from kuaisim.core.plugins.loading import Choice

_LARGEST_LOG_RATIO = 5
"""The KL estimate is exponential in this, so one improbable draw could swamp a batch."""


class GRPOSettings(GroupSettings):
    """The settings of `GRPO`. Derive from it to give your own loss a setting.

    Example:
        ```python
        from kuaisim.extend import GRPOSettings


        class Settings(GRPOSettings):
            margin: float = 0.1


        print(Settings(group_size=16))
        ```
    """

    encoder: Choice = "sasrec"
    levels: int = Field(0, ge=0, le=8)
    """The length of the semantic ids that it writes, as `tiger` does. With 0, it has a softmax
    over the items, as `sasrec` does."""
    codebook_size: int | None = Field(None, ge=2, le=4096)
    """The number of codes at each level of a semantic id, as for `tiger`."""
    lr: float = Field(1e-3, gt=0)
    """The learning rate of all the networks."""
    kl: float = Field(0.01, ge=0)
    """The weight of the KL divergence from the policy that it started with."""
    epochs: int = Field(1, ge=1, le=100)
    """The number of gradient steps on each batch."""
    clip: float = Field(0.2, gt=0)
    """After a batch's first step, the probability ratio is clipped to within this distance of 1."""


class GRPO(Algorithm):
    """Group relative policy optimisation. To try a variant, override `loss` or `advantages`.

    A slate is K draws without replacement, each of which is scored as a token is in a language
    model. The trained policy shows its K likeliest items.

    Args:
        settings: A `GRPOSettings`.
        problem: The `Problem`.

    Example:
        ```python
        from kuaisim.extend import GRPO


        class Reinforce(GRPO):
            def loss(self, log_probs, old_log_probs, reference_log_probs, advantages):
                return -(advantages * log_probs).mean()
        ```
    """

    action_kind = "slate"
    reads_session = True
    learns_from = "groups"
    tasks = ("listwise", "session")
    settings_type: ClassVar[type[GRPOSettings]] = GRPOSettings
    task_defaults: ClassVar = {task: {"gamma": 0} for task in tasks}
    network_settings = ("encoder", "levels", "codebook_size")
    learning_only = ("reference",)

    settings: GRPOSettings

    def __init__(self, settings: GRPOSettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        self.encoder = make_encoder(settings, problem)
        # These have the names that `tiger` and `sasrec` give them, so that it can start from those.
        if settings.levels:
            self.decoder = Decoder(problem.catalogue, settings.levels, settings.codebook_size)
        else:
            self.scorer = ItemScorer(problem.catalogue, problem.indexed)
        self.reference = TargetNetworks(0, encoder=self.encoder, head=self._head)

    @classmethod
    def settings_for(
        cls, task: str, given: Mapping[str, Any], where: str = ""
    ) -> AlgorithmSettings:
        settings = super().settings_for(task, given, where)
        if task == "session" and settings.gamma and settings.steps_per_sync == 1:
            raise InputError(
                f"{where + '.' if where else ''}gamma: a rollout has one request, so a discount "
                "would change nothing. Raise steps_per_sync to the requests that it should plan."
            )
        return settings

    @property
    def _head(self) -> Decoder | ItemScorer:
        return self.decoder if self.settings.levels else self.scorer

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return {"all": adam([self.encoder, self._head], self.settings.lr)}

    def act(self, observation: Tensor, exploration: Exploration | None = None) -> Decision:
        head, problem, state = self._head, self.problem, _encoded(self.encoder, observation)
        if isinstance(head, Decoder):
            generator = exploration.generator if exploration else None
            return Decision(head.slates(state, observation, problem, generator))
        if exploration is None:
            return Decision(head.slates(state, observation, problem))
        queries = head.queries(state)
        softmax = ItemSoftmax.of(head, queries, observation, problem)
        noise = torch.rand(len(state), 2, problem.slate_size, generator=exploration.generator)
        return Decision(softmax.draw(queries, noise, problem.slate_size).items, softmax.extras)

    def item_scores(self, observation: Tensor) -> Tensor | None:
        return None if self.settings.levels else self.scorer.of_all_items(self.encoder(observation))

    def update(self, batch: Batch) -> dict[str, Tensor]:
        rewards = batch.feedback @ self.problem.reward_weights
        # An item's return is the rollout's, with the item's own reward in place of its slate's.
        ahead = batch.sums_ahead(batch.reward, batch.discount) - rewards.mean(1)
        advantages = self.advantages(rewards + ahead[:, None], batch.groups)
        return self.learn(batch.observation, Decision(batch.action, batch.extras), advantages)

    def advantages(self, returns: Tensor, groups: Tensor) -> Tensor:
        """Standardise the (R, K) returns of the items, among the same slot of a group's rows.

        Args:
            returns: (R, K) each item's own reward, plus the discounted rest of its rollout's.
            groups: (R,) numbers below R, as `Batch.groups` gives them.
        """

        def group_means(values: Tensor) -> Tensor:
            totals = torch.zeros_like(values).index_add_(0, groups, values)
            counts = torch.zeros_like(values).index_add_(0, groups, torch.ones_like(values))
            return totals[groups] / counts[groups]

        centred = returns - group_means(returns)
        return centred / (group_means(centred.square()).sqrt() + 1e-4)

    def loss(
        self,
        log_probs: Tensor,
        old_log_probs: Tensor,
        reference_log_probs: Tensor,
        advantages: Tensor,
    ) -> Tensor:
        """Return the number to minimise: the clipped objective, and a KL penalty.

        Args:
            log_probs: (R, K) each item's log-probability: that of its semantic id, or else that of
                its draw after the slate's earlier ones. Only this argument has a gradient.
            old_log_probs: (R, K) the same, before this batch's first step.
            reference_log_probs: (R, K) the same, under the policy that it started with.
            advantages: (R, K) what the method `advantages` returned.
        """
        gap = (reference_log_probs - log_probs).clamp_max(_LARGEST_LOG_RATIO)
        policy_loss = clipped_loss(log_probs - old_log_probs, advantages, self.settings.clip)
        return (policy_loss + self.settings.kl * (gap.exp() - gap - 1)).mean()

    def learn(self, observation: Tensor, drawn: Decision, advantages: Tensor) -> dict[str, Tensor]:
        """Take the gradient steps of one batch. Call it yourself to train on a reward of your own.

        Args:
            observation: (R, WIDTH) the observations.
            drawn: What `act` returned for them, with exploration.
            advantages: (R, K) the advantages of the drawn items.

        Returns:
            The last step's loss, and the policy's entropy and KL divergence for an item.
        """
        with torch.no_grad():
            frozen = self.reference
            reference = self._log_probs(frozen["encoder"], frozen["head"], observation, drawn)
        for epoch in range(self.settings.epochs):
            log_probs = self._log_probs(self.encoder, self._head, observation, drawn)
            if epoch == 0:
                old = log_probs.detach()
            loss = self.loss(log_probs, old, reference, advantages)
            loss = optimizer_step(self.optimizers["all"], loss)
        return {"loss": loss, "entropy": -old.mean(), "kl": (old - reference).mean()}

    def _log_probs(
        self, encoder: nn.Module, head: nn.Module, observation: Tensor, drawn: Decision
    ) -> Tensor:
        state, slates = _encoded(encoder, observation), drawn.action
        if isinstance(head, Decoder):
            # This leaves out the share of the seen items. A group's rollouts begin with the same
            # ones and its advantages sum to 0, so that share's gradient would cancel.
            return head.log_probs(state, slates)
        assert isinstance(head, ItemScorer)
        queries = head.queries(state)
        softmax = ItemSoftmax(head, observation, self.problem, drawn.extras)
        rest = softmax.log_normaliser(queries, slates)
        return log_probs_in_order(head.scores(queries, slates), rest, slates, observation)


def _encoded(encoder: nn.Module, observation: Tensor) -> Tensor:
    """A group's rollouts begin with the same observation, so each run of equals is encoded once."""
    if not can_synchronise():
        return cast(Tensor, encoder(observation))
    is_new = (observation != observation.roll(1, 0)).any(1)
    is_new[:1] = True
    return cast(Tensor, encoder(observation[is_new])).index_select(0, is_new.cumsum(0) - 1)
