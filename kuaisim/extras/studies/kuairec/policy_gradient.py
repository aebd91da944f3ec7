"""A method that learns when to ask, by REINFORCE."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, mse_loss

from kuaisim.core.errors import InputError
from kuaisim.data.readers.kuairec import Training
from kuaisim.extras.studies.kuairec.dialogue import (
    MAX_TURNS,
    RECOMMEND,
    SETTINGS,
    SLATE,
    Dialogues,
    Openings,
    Turn,
    openings,
    play,
)
from kuaisim.extras.studies.kuairec.methods import Factorisation, FactorisationOnly, best_question

_FEATURES = 6
_HIDDEN = 32
_GAMMA = 0.95
_LEARNING_RATE = 0.03


class PolicyGradient(FactorisationOnly):
    """A small network chooses between recommending and the question of most entropy.

    The entropy uses the factorisation's probabilities of the candidates.
    """

    rounds = 60
    dialogues = 1024
    """The number of dialogues in each round of training."""

    def __init__(self, training: Training) -> None:
        # The policy trains on positives that the factorisation has not seen, as in the evaluation.
        unseen = (torch.rand(len(training.users)) < 0.25) & (training.items < training.judged_items)
        if not unseen.any():
            raise InputError("too few training positives are of the small matrix's videos.")
        users, items = training.users, training.items
        super().__init__(replace(training, users=users[~unseen], items=items[~unseen]))
        layers = nn.Linear(_FEATURES, _HIDDEN), nn.Tanh(), nn.Linear(_HIDDEN, 2)
        self.network = nn.Sequential(*layers)
        """It outputs the logit of asking, and the value."""
        positives = torch.zeros(training.n_users, training.judged_items, dtype=torch.bool)
        positives[users[unseen], items[unseen]] = True
        self._train_policy(positives, training.tags[: training.judged_items])
        self.training = training
        self.model = Factorisation(training)  # The final one learns from all the positives.

    def ask(self, dialogues: Dialogues, scores: Tensor) -> Tensor:
        probabilities = scores.where(dialogues.candidates, -torch.inf).softmax(1)
        split, tag = best_question(dialogues, probabilities)
        features = [  # The constants bring each feature to a size of about 1.
            4 * split,
            (SLATE * probabilities.square().sum(1)).log() / 2,  # About log P(a hit now).
            dialogues.candidates.float().sum(1).log() / 2 - 2,
            dialogues.confirmed.sum(1) - 1,
            dialogues.denied.sum(1) / 2,
            torch.full_like(split, 2 * dialogues.turn / MAX_TURNS - 1),
        ]
        state = torch.stack(features, 1)
        logits = self.network(state)[:, 0]
        if self._choices is None:
            return tag.where((logits > 0) & (split > 0), RECOMMEND)
        asks = torch.rand_like(logits) < logits.sigmoid()
        self._choices.append((state, asks))
        return tag.where(asks, RECOMMEND)

    def _train_policy(self, positives: Tensor, tags: Tensor) -> None:
        optimizer = torch.optim.Adam(self.network.parameters(), _LEARNING_RATE)
        count = self.rounds * self.dialogues // len(SETTINGS)
        noise = torch.rand(count, 2).chunk(self.rounds)
        for numbers in noise:
            parts = (openings(positives, tags, setting, numbers) for setting in SETTINGS)
            starts = Openings.join(parts)
            self._choices: list[tuple[Tensor, Tensor]] | None = []
            with torch.no_grad():
                turns = list(play(self, starts, tags, torch.default_generator))
            states, asks = map(torch.cat, zip(*self._choices, strict=True))
            returns = _returns(turns, len(starts.users))
            logits, values = self.network(states).T
            neg_log_prob = binary_cross_entropy_with_logits(logits, asks.float(), reduction="none")
            optimizer.zero_grad()
            loss = (neg_log_prob * (returns - values.detach())).mean() + mse_loss(values, returns)
            loss.backward()
            optimizer.step()
        self._choices = None
        self.network.requires_grad_(False)


def _returns(turns: list[Turn], dialogues: int) -> Tensor:
    """Compute each choice's discounted return, in the order in which the choices were made."""
    ahead = torch.zeros(dialogues)
    returns = []
    for turn in reversed(turns):
        ahead[turn.dialogues] = turn.reward + _GAMMA * ahead[turn.dialogues]
        returns.append(ahead[turn.dialogues])
    return torch.cat(returns[::-1])
