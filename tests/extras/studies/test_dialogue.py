"""Dialogues worked out by hand.

There are 40 items, which the method ranks from 0 down to 39. All but item 0 have tag 0, the odd
ones have tag 1, those from 30 have tag 2, and item 5 alone has tag 3.
"""

import pytest
import torch

from kuaisim import InputError
from kuaisim.extras.studies.kuairec.dialogue import (
    Method,
    Openings,
    openings,
    play,
    turns_to_success,
)
from kuaisim.extras.studies.kuairec.judging import _metrics
from tests.helpers import generator

ITEMS = torch.arange(40)
TAGS = torch.stack([ITEMS > 0, ITEMS % 2 == 1, ITEMS >= 30, ITEMS == 5], 1)
SHOW = -1


class Scripted(Method):
    def __init__(self, *script):
        self.script, self.left = [*script, *[SHOW] * 15], []

    def scores(self, dialogues):
        self.left.append(dialogues.candidates.sum().item())
        return -dialogues.items

    def ask(self, dialogues, scores):
        return torch.full_like(dialogues.users, self.script[dialogues.turn])


def begun(*targets, tag=0):
    masks = torch.stack([torch.isin(ITEMS, torch.tensor(own)) for own in targets])
    return Openings(torch.arange(len(masks)), torch.as_tensor(tag).expand(len(masks)), masks)


@pytest.mark.parametrize(
    ("targets", "script", "candidates", "rewards"),
    [
        # Single-target. Items 1 to 10 are shown first, since item 0 lacks the opening tag.
        ([10], [], [39], [1]),
        ([11], [], [39, 29], [-0.1, 1]),
        ([39], [], [39, 29, 19, 9], [-0.1, -0.1, -0.1, 1]),
        ([39], [2], [39, 10], [0.1, 1]),
        ([39], [1, SHOW, 2], [39, 20, 10, 5], [0.1, -0.1, 0.1, 1]),
        ([12], [1], [39, 39, 29], [-0.1, -0.1, 1]),  # A denial narrows nothing.
        ([3], [1, 1, 0], [39, 20, 20, 20], [0.1, -0.1, -0.1, 1]),  # Asking again is no use.
        ([3], [2] * 15, [39] * 15, [-0.1] * 14 + [-0.3]),
        ([3], [2] * 14, [39] * 15, [-0.1] * 14 + [1]),
        # Multi-target.
        ([12, 39], [], [39, 29], [-0.1, 1]),
        ([0, 25], [], [39, 29, 19], [-0.1, -0.1, 1]),  # Item 0 never was a candidate.
        ([2, 39], [1], [39, 20, 10], [0.1, -0.1, 1]),  # Confirming tag 1 gives up item 2.
        ([5, 32], [2, 3], [39, 10, 10], [0.1, -0.1, 1]),  # Item 5 is gone, so tag 3 is denied.
    ],
)
def test_a_dialogue(targets, script, candidates, rewards):
    method = Scripted(*script)
    turns = list(play(method, begun(targets), TAGS, generator()))
    assert method.left == candidates
    assert [turn.reward.item() for turn in turns] == pytest.approx(rewards)
    assert [turn.hit.item() for turn in turns] == [reward == 1 for reward in rewards]


def test_a_batch_is_its_dialogues_one_by_one():
    batch = begun([39], [39], [39], [5], [2], tag=[0, 1, 2, 3, 0])
    assert turns_to_success(Scripted(), batch, TAGS, generator()).tolist() == [4, 2, 1, 1, 1]
    turns = turns_to_success(Scripted(*[3] * 12), batch, TAGS, generator())
    assert turns.tolist() == [16, 14, 13, 13, 13]
    assert list(_metrics(torch.tensor([16, 15, 10, 5])).values()) == [11.25, 0.25, 0.5, 0.75]


def test_each_positive_opens_as_many_dialogues_and_names_each_of_its_tags_as_often():
    positives = torch.stack([torch.isin(ITEMS, torch.tensor(own)) for own in ([2, 31], [5])])
    noise = torch.rand(9000, 2, generator=generator())
    single, multi = (openings(positives, TAGS, setting, noise) for setting in ("single", "multi"))
    assert torch.equal(multi.targets, positives[multi.users])
    dialogues, items = single.targets.nonzero().T
    assert torch.equal(dialogues, torch.arange(9000))
    assert positives[single.users, items].all()
    pairs, counts = torch.stack([items, single.tags], 1).unique(dim=0, return_counts=True)
    assert pairs.tolist() == [[2, 0], [5, 0], [5, 1], [5, 3], [31, 0], [31, 1], [31, 2]]
    assert counts.tolist() == pytest.approx([3000] + [1000] * 6, rel=0.1)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("scores", torch.zeros(40)),
        ("scores", torch.full((39,), torch.nan)),
        ("ask", torch.tensor([4])),
        ("ask", [0]),
    ],
)
def test_a_wrong_answer_is_refused(name, value):
    method = Scripted()
    setattr(method, name, lambda *_: value)
    with pytest.raises(InputError, match=f"Scripted.{name} must give"):
        turns_to_success(method, begun([3]), TAGS, generator())
