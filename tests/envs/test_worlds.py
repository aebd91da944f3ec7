"""An episode draws its user, and a world draws what all users share."""

from dataclasses import replace

import pytest
import torch

import kuaisim
from kuaisim.core.errors import InputError
from kuaisim.simulator.fit import fit_dataset
from tests.helpers import generator, random_slates


def traits(simulator, **arguments):
    env = kuaisim.make("listwise", simulator, **arguments)
    env.reset()
    return env.cohort.state["traits"]


def rates(simulator, world=None):
    users = torch.arange(len(simulator.user_ids))
    responses = simulator.responses(1, None, world)
    return responses.probabilities(simulator.start_states, users, None, 2)


def test_an_episodes_user_depends_only_on_the_seed_and_the_episode(simulator):
    first = traits(simulator, users=8)
    assert traits(simulator, users=4).equal(first[:4])
    assert traits(simulator, users=8, world=3, history="none").equal(first)
    env = kuaisim.make("listwise", simulator, users=4, requests=2)
    env.reset()
    env.step(random_slates(env, generator()))
    assert env.cohort.state["traits"].equal(first[:4])
    env.step(random_slates(env, generator()))
    assert env.cohort.state["traits"].equal(first[4:])


def test_a_logged_users_draws_have_their_posterior_and_its_mean_rates(simulator):
    drawn = traits(simulator, users=[simulator.user_ids[5]] * 4000)
    means, stds = (simulator.start_states[name][5] for name in ("traits", "stds"))
    assert ((drawn.mean(0) - means) / stds).abs().max() < 0.06
    assert (drawn.std(0) / stds - 1).abs().max() < 0.06
    over_draws = simulator.model.probabilities({"traits": drawn}, None, 2).mean(0)
    torch.testing.assert_close(over_draws[:, 0], rates(simulator)[5, :, 0], atol=0.01, rtol=0)


def test_worlds_repeat_and_differ_and_average_to_the_default(simulator):
    before = rates(simulator)
    worlds = torch.stack([rates(simulator, world).mean(0) for world in range(40)])
    assert rates(simulator, 7).mean(0).equal(worlds[7])
    assert rates(simulator).equal(before)
    assert 0.01 < worlds[..., 0].std(0).mean() < 0.08
    assert (worlds.mean(0) - before.mean(0)).abs().mean() < 0.007


def test_each_world_draws_the_assumed_match_and_keeps_the_stated_rate(personalised_dataset):
    stated = replace(personalised_dataset, unbiased=None, random_rates={"is_click": 0.3})
    simulator = fit_dataset(stated)
    weights = torch.tensor([simulator.correction.in_world(own).terms[1, 0] for own in range(200)])
    assert (weights.mean(), weights.std()) == pytest.approx((0.25, 0.25), abs=0.04)
    for world in range(6):
        assert rates(simulator, world)[..., 0].mean() == pytest.approx(0.3, abs=0.02)


def test_a_fitted_correction_varies_by_its_standard_errors(personalised):
    terms = torch.stack([personalised.correction.in_world(own).terms[:, 0] for own in range(300)])
    errors = personalised.report.correction.standard_errors["is_click"]
    assert terms.std(0).tolist() == pytest.approx(list(errors.values()), rel=0.15)


def test_a_lifts_interval_takes_in_the_worlds(simulator):
    def half_width(**arguments):
        result = kuaisim.compare("popular", "best_rate", simulator, "listwise", **arguments)
        lift = result.lift["request/avg_l_reward"]
        return lift["high"] - lift["mean"]

    assert half_width() > 1.2 * half_width(refits=0)


def test_a_model_without_a_posterior_has_no_worlds(truth):
    with pytest.raises(InputError, match="has no posterior to draw a world from"):
        kuaisim.make("listwise", truth, world=0)
