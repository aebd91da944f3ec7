"""The conversational environment, batched over dialogues."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from kuaisim.core.errors import InputError
from kuaisim.data.readers.kuairec import Training

MAX_TURNS = 15
SLATE = 10
RECOMMEND = -1
"""`Method.ask` returns this in place of a tag to recommend a slate."""
SETTINGS = ("single", "multi")
"""Either one item satisfies the user, or any item that they like does."""

# The reward of a turn.
_SUCCESS = 1.0
_USEFUL = 0.1
_WASTED = -0.1
_TIMEOUT = -0.3


@dataclass(frozen=True)
class Dialogues:
    """What a method knows of B dialogues. They opened with the same tag, which C items have.

    Example:
        ```python
        def commonest_open_tag(dialogues):
            counts = dialogues.candidates.float() @ dialogues.tags.float()  # (B, T)
            return (counts * ~(dialogues.confirmed | dialogues.denied)).argmax(1)
        ```
    """

    turn: int
    """The number of turns so far."""
    users: Tensor
    """(B,) indices, as in `Training`."""
    items: Tensor
    """(C,) indices, as in `Training`."""
    tags: Tensor
    """(C, T) whether each item has each of the T tags."""
    candidates: Tensor
    """(B, C) the items that have every confirmed tag, and that the user has not rejected."""
    confirmed: Tensor
    """(B, T) the tags that the user has confirmed."""
    denied: Tensor
    """(B, T) the tags that the user has denied."""
    generator: torch.Generator
    """Use it for a method's random choices, so that the study is repeatable."""

    def select(self, rows: Tensor) -> Self:
        """Return the dialogues that these rows pick."""
        batched = ("users", "candidates", "confirmed", "denied")
        return replace(self, **{name: getattr(self, name)[rows] for name in batched})


class Method(ABC):
    """A conversational recommender. It learns in `__init__`, under a seeded global generator.

    Name a subclass in `kuaisim study kuairec --method package.module:Class`.

    Args:
        training: The `Training` data, which it keeps as `self.training`.

    Example:
        ```python
        from kuaisim.extend import Method


        class MostLiked(Method):
            def scores(self, dialogues):
                likes = self.training.items.bincount(minlength=len(self.training.tags))
                return likes[dialogues.items]
        ```
    """

    def __init__(self, training: Training) -> None:
        self.training = training

    @abstractmethod
    def scores(self, dialogues: Dialogues) -> Tensor:
        """Return (B, C) scores, or (C,) shared ones. The 10 best candidates are recommended."""

    def ask(self, dialogues: Dialogues, scores: Tensor) -> Tensor:
        """Return (B,) indices of the tags to ask about. An index of -1 recommends instead."""
        return torch.full_like(dialogues.users, RECOMMEND)


class Openings(NamedTuple):
    """How each of D dialogues begins."""

    users: Tensor
    tags: Tensor
    """(D,) the tag that the user names."""
    targets: Tensor
    """(D, N) the items that would satisfy the user."""

    @classmethod
    def join(cls, parts: Iterable["Openings"]) -> "Openings":
        return cls(*map(torch.cat, zip(*parts, strict=True)))


def openings(positives: Tensor, tags: Tensor, setting: str, noise: Tensor) -> Openings:
    """Use (D, 2) uniform noise to draw a positive of the (U, N) matrix, and one of its tags."""
    pairs = positives.nonzero()
    users, items = pairs[(noise[:, 0].double() * len(pairs)).long()].T
    counts = tags[items].cumsum(1)
    named = (counts <= noise[:, 1:] * counts[:, -1:]).sum(1)
    if setting == "multi":
        return Openings(users, named, positives[users])
    return Openings(users, named, items[:, None] == torch.arange(positives.shape[1]))


class Turn(NamedTuple):
    """What happened in the dialogues that were still going."""

    number: int
    """The first turn is 1."""
    dialogues: Tensor
    """Their indices among the openings."""
    hit: Tensor
    reward: Tensor


def play(
    method: Method, starts: Openings, tags: Tensor, generator: torch.Generator
) -> Iterator[Turn]:
    """Run every dialogue to its hit or its 15th turn. `tags` is (N, T).

    The user confirms a tag if a target that is still a candidate has it. A denial narrows nothing.
    """
    for tag in starts.tags.unique():
        indices = (starts.tags == tag).nonzero()[:, 0]
        items = tags[:, tag].nonzero()[:, 0]
        targets = starts.targets[indices][:, items]
        confirmed = (torch.arange(tags.shape[1]) == tag).repeat(len(indices), 1)
        dialogues = Dialogues(
            turn=0,
            users=starts.users[indices],
            items=items,
            tags=tags[items],
            candidates=torch.ones_like(targets),
            confirmed=confirmed,
            denied=torch.zeros_like(confirmed),
            generator=generator,
        )
        while len(indices) and dialogues.turn < MAX_TURNS:
            dialogues, hit, reward = _take_turn(method, dialogues, targets)
            yield Turn(dialogues.turn, indices, hit, reward)
            ongoing = (~hit).nonzero()[:, 0]
            indices = indices[ongoing]
            targets = targets[ongoing]
            dialogues = dialogues.select(ongoing)


def turns_to_success(
    method: Method, starts: Openings, tags: Tensor, generator: torch.Generator
) -> Tensor:
    """Return the (D,) turns at which the dialogues hit a target, or 16 where they never do."""
    turns = torch.full_like(starts.users, MAX_TURNS + 1)
    with torch.no_grad():
        for turn in play(method, starts, tags, generator):
            turns[turn.dialogues[turn.hit]] = turn.number
    return turns


def _take_turn(method: Method, now: Dialogues, targets: Tensor) -> tuple[Dialogues, Tensor, Tensor]:
    """Return the dialogues after one turn, whether each hit a target, and their rewards."""
    scores = _scores(method, now)
    questions = _questions(method, now, scores)
    candidates = now.candidates.clone()
    confirmed, denied = now.confirmed.clone(), now.denied.clone()
    hit = torch.zeros(len(targets), dtype=torch.bool)
    reward = torch.full((len(targets),), _WASTED)

    asking = (questions != RECOMMEND).nonzero()[:, 0]
    asked = questions[asking]
    having = now.tags.T[asked] & candidates[asking]
    yes = (having & targets[asking]).any(1)
    reward[asking[yes & ~confirmed[asking, asked]]] = _USEFUL
    candidates[asking[yes]] = having[yes]
    confirmed[asking, asked] = yes
    denied[asking, asked] = ~yes

    showing = (questions == RECOMMEND).nonzero()
    ranked = scores[showing[:, 0]].where(candidates[showing[:, 0]], -torch.inf)
    slates = ranked.topk(min(SLATE, len(now.items)), sorted=False).indices
    hit[showing[:, 0]] = (targets[showing, slates] & candidates[showing, slates]).any(1)
    candidates[showing, slates] = False

    if now.turn + 1 == MAX_TURNS:
        reward.fill_(_TIMEOUT)
    reward[hit] = _SUCCESS
    after = replace(
        now, turn=now.turn + 1, candidates=candidates, confirmed=confirmed, denied=denied
    )
    return after, hit, reward


def _scores(method: Method, now: Dialogues) -> Tensor:
    scores = method.scores(now)
    shape = now.candidates.shape
    if not (
        isinstance(scores, Tensor)
        and scores.shape in (shape, shape[1:])
        and all(end.isfinite() for end in scores.aminmax())
    ):
        raise InputError(
            f"{type(method).__name__}.scores must give a tensor of finite numbers, of shape "
            f"{tuple(shape)} or {tuple(shape[1:])}: one for each of `dialogues.items`."
        )
    return scores.float().expand(shape)


def _questions(method: Method, now: Dialogues, scores: Tensor) -> Tensor:
    questions = method.ask(now, scores)
    last = now.tags.shape[1] - 1
    if not (
        isinstance(questions, Tensor)
        and questions.shape == now.users.shape
        and questions.dtype == torch.int64
        and torch.equal(questions, questions.clamp(RECOMMEND, last))
    ):
        raise InputError(
            f"{type(method).__name__}.ask must give an int64 tensor of shape ({len(now.users)},): "
            f"a tag from 0 to {last} for each dialogue, or -1 to recommend."
        )
    return questions
