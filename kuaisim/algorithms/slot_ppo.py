"""PPO with a policy that fills a slate slot by slot, knowing the topics that it has chosen."""

from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, embedding

from kuaisim.algorithms.base import Algorithm, Decision, Exploration, Problem
from kuaisim.algorithms.common.batch import Batch
from kuaisim.algorithms.common.item_scorer import ItemScorer
from kuaisim.algorithms.common.networks import optimizer_step
from kuaisim.algorithms.common.optimizers import FusedAdam
from kuaisim.algorithms.common.session_critic import SessionCritic
from kuaisim.algorithms.common.topics import TopicInterests
from kuaisim.algorithms.encoders import STATE, make_encoder
from kuaisim.algorithms.ppo import ClippedSettings, clipped_loss, minibatches
from kuaisim.core.plugins.loading import Choice
from kuaisim.core.settings import Neutral
from kuaisim.envs.features import TopicFeatures
from kuaisim.ranking.item_lists import within
from kuaisim.ranking.scores import item_scores
from kuaisim.ranking.seen import seen_items
from kuaisim.ranking.topk import TopKRanker, preference
from kuaisim.simulator.catalogue import VECTOR_WIDTH, Catalogue
from kuaisim.simulator.observation import ITEMS

_HIDDEN = 16
_ITEM_STEP = 2
"""An item is in few minibatches, so its effects on the behaviours move this many times as fast."""
_LR_FACTORS = {"value": 3, "behaviour_weights": 8}
"""These learn this many times as fast. The policy follows the critic, and the few weights on the
behaviours must reach about 1 in a trial of some thousand steps."""
_EXCLUDED = 1e3
"""This is subtracted from the logit of an item that should be shown only if no other is left."""


class SlotPPOSettings(ClippedSettings):
    encoder: Choice = "topics"
    attribute: str = "tag"
    """The item attribute whose first value is an item's topic."""
    shortlist: int = Field(48, ge=1, le=1000)
    """How many items the first stage passes on. It is at least a slate's size."""
    per_topic: Annotated[int, Neutral(0)] = Field(4, ge=0, le=50)
    """The most items of one topic in the shortlist. The first stage also learns what a session's
    feedback says about each topic. With 0, it ignores topics."""
    noise: float = Field(0.2, ge=0)
    """The standard deviation of exploration, on each item's logit in the first stage."""
    sharpness: float = Field(4, gt=0)
    """The factor from the first stage's logits to the policy's."""
    lr: float = Field(2e-3, gt=0)
    """The networks' learning rate."""
    epochs: int = Field(1, ge=1, le=100)
    steps_per_sync: int = Field(4, ge=1, le=1000)


class SlotPPO(Algorithm):
    """A first stage shortlists items by their predicted reward and a learned long-term bonus.

    The bonus includes learned weights on how often an item gets the other behaviours, such as
    likes. They are seen at once, so they tell items apart far sooner than returns do.

    Each slot is then drawn from the shortlist. A small network, which all topics share, adds to an
    item's logit according to what its topic had in the session, and has in the slate so far.
    """

    action_kind = "slate"
    reads_session = True
    learns_from = "steps"
    tasks = ("session",)
    settings_type = SlotPPOSettings
    task_defaults: ClassVar = {"session": {"gamma": 0}}
    learning_only = ("value",)
    revision = 4

    settings: SlotPPOSettings

    def __init__(self, settings: SlotPPOSettings, problem: Problem) -> None:
        super().__init__(settings, problem)
        catalogue = problem.catalogue
        self.encoder = make_encoder(settings, problem)
        self.rewards = ItemScorer(catalogue, problem.indexed)
        self.item_bonus = nn.Parameter(torch.zeros(len(self.rewards.own)))
        self.behaviours = _OtherBehaviours(catalogue, len(self.rewards.own))
        self.behaviour_weights = nn.Parameter(torch.zeros(self.behaviours.count))
        self.bonus_query = nn.Linear(STATE, VECTOR_WIDTH, bias=False)
        self.topics = TopicFeatures(catalogue, problem.slate_size, settings.attribute)
        self.interests = None
        if settings.per_topic:
            self.interests = TopicInterests(self.topics, catalogue.behaviours.primary_index)
        # Returns vary far more than rewards do, and would dominate a shared encoder.
        encoder, primary = make_encoder(settings, problem), catalogue.behaviours.primary_index
        self.value = SessionCritic(encoder, self.topics, primary, self.behaviours.count)
        self.of_item = nn.Linear(self.topics.width + 1, _HIDDEN)
        self.of_slate = nn.Linear(2, _HIDDEN, bias=False)
        self.head = nn.Linear(_HIDDEN, 1, bias=False)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.bonus_query.weight)

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        groups: dict[float, list[Tensor]] = {}
        for name, parameter in self.named_parameters():
            groups.setdefault(_LR_FACTORS.get(name.split(".")[0], 1), []).append(parameter)
        optimizer = FusedAdam(groups.pop(1), self.settings.lr)
        for factor, parameters in groups.items():
            optimizer.add_param_group({"params": parameters, "lr": factor * self.settings.lr})
        return {"all": optimizer}

    def act(self, observation: Tensor, exploration: Exploration | None = None) -> Decision:
        state = self.encoder(observation)
        shortlist = self._shortlist(state, observation, exploration)
        items = _Shortlist(self, state, observation, shortlist)
        picks = []
        log_prob = torch.zeros(len(state))
        for _ in range(self.problem.slate_size):
            shares = self._logits(items).softmax(1)
            pick = _pick(shares, exploration)
            picks.append(pick)
            log_prob += shares.gather(1, pick)[:, 0].log()
            items.add(pick)
        extras = {"shortlist": shortlist, "picks": torch.cat(picks, 1), "log_prob": log_prob}
        return Decision(shortlist.gather(1, extras["picks"]), extras)

    def update(self, batch: Batch) -> dict[str, Tensor]:
        """Take a step on each minibatch of each epoch, and report the last one's losses."""
        settings = self.settings
        extras = batch.extras
        with torch.no_grad():
            values, _ = self._critic(batch.observation)
            advantages = batch.reward - values
            if settings.gamma:
                # Whether a user left is mostly luck, so the chance of it stands in for the event.
                next_values, leaving = self._critic(batch.next_observation)
                errors = advantages + settings.gamma * (-leaving).sigmoid() * next_values
                advantages = batch.sums_ahead(errors, settings.gae_lambda * batch.discount)
        returns = values + advantages
        rewards = self.scaled_rewards(batch.feedback)
        advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)

        for rows in minibatches(settings, len(batch), self.generator):
            observation = batch.observation[rows]
            picks = extras["picks"][rows]
            state = self.encoder(observation)
            items = _Shortlist(self, state, observation, extras["shortlist"][rows])
            logits = []
            for pick in picks.split(1, 1):
                logits.append(self._logits(items))
                items.add(pick)
            log_probs = torch.stack(logits, 1).log_softmax(2)
            log_ratio = log_probs.gather(2, picks[..., None]).sum((1, 2)) - extras["log_prob"][rows]
            with torch.set_grad_enabled(settings.entropy > 0):
                # Lower values would give denormal floats, which are very slow.
                entropy = -(log_probs.clamp_min(-60).exp() * log_probs).sum(2).mean()
            policy_loss = clipped_loss(log_ratio, advantages[rows], settings.clip).mean()

            predicted = self.predicted(state, observation, batch.slate[rows])
            reward_loss = binary_cross_entropy_with_logits(predicted, rewards[rows])
            value_loss = (self._critic(observation)[0] - returns[rows]).square().mean()
            if settings.gamma:
                _, leaving = self._critic(batch.next_observation[rows])
                left = batch.terminated[rows].float()
                value_loss = value_loss + binary_cross_entropy_with_logits(leaving, left)
            behaviour_loss = self.behaviours.loss(
                state, self.rewards.rows(batch.slate[rows]), batch.feedback[rows]
            )
            loss = policy_loss + reward_loss + behaviour_loss + value_loss
            optimizer_step(self.optimizers["all"], loss - settings.entropy * entropy)
        return {
            "policy_loss": policy_loss,
            "reward_loss": reward_loss,
            "vf_loss": value_loss,
            "entropy": entropy,
        }

    def predicted(self, state: Tensor, observation: Tensor, items: Tensor) -> Tensor:
        """Return the logits of the rewards of (B, C) items."""
        logits: Tensor = self.rewards(state, items)
        if self.interests is not None:
            logits = logits + self.interests(observation).gather(1, self.topics.topics.take(items))
        return logits

    def bonus(self, state: Tensor, items: Tensor) -> Tensor:
        """Return what the policy adds to the predicted reward's logit, for (B, C) items."""
        personal = item_scores(self._bonus_queries(state), self.rewards.vectors, items)
        rows = self.rewards.rows(items)
        return self._item_bonuses().index_select(0, rows.flatten()).view_as(personal) + personal

    def _critic(self, observation: Tensor) -> Tensor:
        with torch.no_grad():
            rows = self.rewards.rows(observation[:, ITEMS].clamp_min(0))
            traits = embedding(rows, self.behaviours.of_items())
            if self.interests is None:
                interests = torch.zeros(len(observation), self.topics.count)
            else:
                interests = self.interests(observation)
        outputs: Tensor = self.value(observation, interests, traits)
        return outputs

    def _item_bonuses(self) -> Tensor:
        return self.item_bonus + self.behaviours.of_items().detach() @ self.behaviour_weights

    def _bonus_queries(self, state: Tensor) -> Tensor:
        # The policy gradient is noisy, so a step moves a query only as far as an item's bonus.
        queries: Tensor = self.bonus_query(state) / STATE
        return queries

    def _shortlist(
        self, state: Tensor, observation: Tensor, exploration: Exploration | None
    ) -> Tensor:
        settings = self.settings
        problem = self.problem
        scorer = self.rewards
        generator = exploration.generator if exploration else None
        size = min(max(settings.shortlist, problem.slate_size), problem.catalogue.n_items)
        queries = scorer.queries(state)
        of_bonus = self._bonus_queries(state)
        if scorer.searches(problem.candidates):  # The index cannot know each item's own bonus.
            queries[:, :VECTOR_WIDTH] += of_bonus
            return scorer.best(queries, observation, size, None, settings.noise, generator)[0]
        items = (
            scorer.items() if generator is None else scorer.noisy_items(settings.noise, generator)
        )
        items[:, -1] += self._item_bonuses()[scorer.rows(None)]
        items, queries = torch.cat([items, scorer.vectors], 1), torch.cat([queries, of_bonus], 1)
        interests = self.interests
        if interests and problem.candidates is None and interests.fills(size, settings.per_topic):
            return interests.shortlist(queries, items, observation, size, settings.per_topic)
        ranker = TopKRanker(items)
        return ranker.forward(queries, observation, size, candidates=problem.candidates)

    def _logits(self, items: "_Shortlist") -> Tensor:
        """Return the (B, C) logits of the next slot."""
        hidden = items.hidden.addmm(self.of_slate.weight, items.same_topic.flatten(1)).relu_()
        adjustments = (self.head.weight @ hidden).view_as(items.logits)
        return torch.add(items.logits, adjustments, alpha=self.settings.sharpness)


def _pick(shares: Tensor, exploration: Exploration | None) -> Tensor:
    """Return the (B, 1) likeliest of (B, C) places, or when exploring, drawn ones."""
    if exploration is None:
        return shares.argmax(1, keepdim=True)
    totals = shares.cumsum(1)
    targets = (1 - torch.rand(len(shares), 1, generator=exploration.generator)) * totals[:, -1:]
    return torch.searchsorted(totals, targets).clamp_max_(shares.shape[1] - 1)


class _OtherBehaviours(nn.Module):
    """Predicts the behaviours other than the primary one, given whether that one happened."""

    others: Tensor

    def __init__(self, catalogue: Catalogue, item_rows: int) -> None:
        super().__init__()
        self._primary = catalogue.behaviours.primary_index
        columns = torch.arange(len(catalogue.behaviours))
        self.register_buffer("others", columns[columns != self._primary], persistent=False)
        self.count = len(self.others)
        rates = catalogue.base_rates[self.others].logit(1e-6)
        self.intercepts = nn.Parameter(rates.repeat(2, 1))
        self.of_state = nn.Parameter(torch.zeros(STATE, 2, self.count))
        self.own = nn.Parameter(torch.zeros(item_rows, self.count))

    def of_items(self) -> Tensor:
        """Return what each item adds to the logits, as (N, F - 1)."""
        return _ITEM_STEP * self.own

    def loss(self, state: Tensor, item_rows: Tensor, feedback: Tensor) -> Tensor:
        of_users = self.intercepts + torch.tensordot(state.detach(), self.of_state, 1)
        primary = feedback[..., self._primary, None]
        logits = of_users[:, :1].lerp(of_users[:, 1:], primary) + self.of_items()[item_rows]
        losses = binary_cross_entropy_with_logits(
            logits, feedback[..., self.others], reduction="none"
        )
        return losses.sum(2).mean()


class _Shortlist:
    """What the policy knows of B users' C shortlisted items, as it fills the slots.

    The small network's tensors have a column for each of the B x C items, which vectorises best.
    """

    def __init__(self, owner: SlotPPO, state: Tensor, observation: Tensor, items: Tensor) -> None:
        with torch.no_grad():
            predicted = owner.predicted(state, observation, items)
        self.rewards = predicted.sigmoid()
        self.topics = owner.topics.topics.take(items)
        history = owner.topics(observation).permute(2, 0, 1)
        history = history.gather(2, self.topics.expand(len(history), -1, -1))
        inputs = torch.cat([history, self.rewards[None]]).flatten(1)
        self.hidden = torch.addmm(owner.of_item.bias[:, None], owner.of_item.weight, inputs)
        self.same_topic = torch.zeros(2, *items.shape)
        """Half the count, and the predicted reward, of the picks that have each item's topic."""
        candidates = owner.problem.candidates
        # This is 0 for an unseen candidate, 1 for a seen one, and 2 for any other item.
        if candidates is None:
            penalties = within(items, seen_items(observation))
        else:
            penalties = preference(items, observation, candidates)
        self.logits = (
            owner.settings.sharpness * (predicted + owner.bonus(state, items))
            - _EXCLUDED * penalties
        )

    def add(self, pick: Tensor) -> None:
        """Fill the next slot with the items at these (B, 1) places."""
        is_same = (self.topics == self.topics.gather(1, pick)).float()
        reward = self.rewards.gather(1, pick)
        added = torch.stack([torch.full_like(reward, 0.5), reward])
        self.same_topic = self.same_topic.addcmul(is_same, added)
        # A repeat is worse than any other item.
        self.logits = self.logits.scatter_add(1, pick, torch.full_like(reward, -3 * _EXCLUDED))
