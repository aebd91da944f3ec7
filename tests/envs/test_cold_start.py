"""`history: none` hides a user's logged items from the policy, and changes nothing else."""

import pytest
import torch

import kuaisim
from kuaisim.simulator.observation import FEEDBACK, ITEMS, PADDING, REQUEST, SESSION, USER
from tests.helpers import generator, random_slates


@pytest.mark.parametrize("task", ["listwise", "session", "retention"])
def test_the_same_users_respond_alike_and_start_with_no_visible_history(simulator, task):
    cold, warm = (
        kuaisim.make(task, simulator, users=32, action="slate", repeats="allowed", history=history)
        for history in ("none", "logged")
    )
    observation, randomness, starts = cold.reset(), generator(), 0
    assert observation[:, USER].equal(warm.reset()[:, USER])
    for _ in range(60):
        is_first = (observation[:, [REQUEST, SESSION]] == 0).all(1)
        assert (observation[is_first, ITEMS] == PADDING).all()
        assert not observation[is_first, FEEDBACK].any()
        assert (observation[~is_first, ITEMS.stop - 1] != PADDING).all()
        slates = random_slates(cold, randomness)
        step = cold.step(slates)
        assert step.feedback.equal(warm.step(slates).feedback)
        observation, starts = step.observation, starts + int(is_first.sum())
    assert starts > 32


def test_a_policy_is_not_punished_for_a_repeat_that_it_cannot_see(simulator):
    cold, warm = (
        kuaisim.make("listwise", simulator, users=256, history=history)
        for history in ("none", "logged")
    )
    cold.reset()
    last_seen = warm.reset()[:, ITEMS][:, -6:].long()
    assert not warm.step(last_seen).feedback.any()
    assert cold.step(last_seen).feedback.any()
    assert torch.equal(cold.step(last_seen).reward, torch.zeros(256))
