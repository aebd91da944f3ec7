"""A learner that starts from a trained policy. Experiments are in platform/execution/."""

import pytest
import torch

import kuaisim
from kuaisim.algorithms.common.networks import TargetNetworks
from kuaisim.algorithms.registry import ALGORITHMS
from kuaisim.algorithms.start import build_learner
from kuaisim.policies.saved import SavedPolicy
from tests.helpers import BASELINES, altered, untrained


def saved(name, simulator, task="session", **settings):
    other = untrained(ALGORITHMS[name], simulator, task, seed=7, **settings)
    return SavedPolicy.assemble(name, other, other.state_dict(), {"task": task, "env": {}})


def started(name, policy, simulator, task="session", **settings):
    fresh = untrained(ALGORITHMS[name], simulator, task, **settings)
    start = policy.as_start(simulator.catalogue)
    return build_learner(type(fresh), fresh.settings, fresh.problem, 0, start)


@pytest.mark.parametrize(("name", "task"), dict(BASELINES).items())
def test_every_learner_takes_its_own_kinds_weights_and_so_do_its_targets(simulator, name, task):
    policy = saved(name, simulator, task)
    learner = started(name, policy, simulator, task)
    torch.testing.assert_close(learner.acting_weights(), policy._weights, rtol=0, atol=0)
    for targets in (module for module in learner.modules() if isinstance(module, TargetNetworks)):
        assert all(map(torch.equal, *targets._pairs))


@pytest.mark.parametrize(
    ("first", "then", "settings"),
    [
        ("tiger", "grpo", {"levels": 3}),
        ("sasrec", "grpo", {}),
        ("sasrec", "a2c", {"encoder": "sasrec"}),
        ("ddpg", "td3", {}),
    ],
)
def test_a_learner_begins_by_acting_as_the_policy_of_another(simulator, first, then, settings):
    policy, observation = saved(first, simulator), kuaisim.make("session", simulator).reset()
    action = started(then, policy, simulator, **settings).act(observation).action
    torch.testing.assert_close(action, policy.act(observation))


def test_a_policy_that_does_not_fit_is_refused(simulator, personalised):
    cf = saved("cf", simulator)
    with pytest.raises(kuaisim.InputError, match="gives slate actions, and this learner gives hy"):
        started("ddpg", cf, simulator)
    with pytest.raises(kuaisim.InputError, match=r"other networks than this learner: encoder\."):
        started("cf", cf, simulator, encoder="gru")
    with pytest.raises(kuaisim.InputError, match="other users or items"):
        started("cf", cf, personalised)
    with pytest.raises(kuaisim.InputError, match="other item vectors"):
        started("cf", cf, altered(simulator, item_vectors=-simulator.catalogue.item_vectors))
