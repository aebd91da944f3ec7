"""The pieces of the update rules that have an exact answer."""

from dataclasses import replace
from itertools import permutations

import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Normal
from torch.nn.functional import normalize

import kuaisim
from kuaisim.algorithms.base import Exploration
from kuaisim.algorithms.common.batch import Batch
from kuaisim.algorithms.encoders import make_encoder
from kuaisim.algorithms.registry import ALGORITHMS
from kuaisim.algorithms.rlur import ReturnTimes
from kuaisim.algorithms.settings import NetworkSettings
from kuaisim.algorithms.training.collector import Collector
from kuaisim.envs.session import SessionEnv, SessionSettings
from kuaisim.simulator.observation import FEEDBACK, ITEMS
from tests.helpers import exact_log_prob, generator, train_without_ray, untrained


def batch_for(algorithm, simulator, task, steps=5):
    env = kuaisim.make(task, simulator, users=11, action=algorithm.problem.action)
    return Batch.of(Collector(env, algorithm, 0).collect(steps))


def changed(before, after):
    return {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])}


@given(st.lists(st.tuples(st.booleans(), st.floats(-1, 1), st.floats(0, 1)), min_size=1))
def test_sums_ahead_are_the_plain_recursion(rows):
    first, values, factors = (torch.tensor(column) for column in zip(*rows, strict=True))
    first[0] = True
    expected = values.tolist()
    for row in reversed(range(len(rows) - 1)):
        expected[row] += 0 if first[row + 1] else factors[row].item() * expected[row + 1]
    batch = Batch(**dict.fromkeys(Batch.__dataclass_fields__) | {"first": first})
    assert batch.sums_ahead(values, factors).tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", ["ddpg", "hac"])
def test_the_actors_loss_moves_neither_critic_nor_encoder(truth, name):
    def weights_after_an_update(actor_lr):
        algorithm = untrained(ALGORITHMS[name], truth, "session", actor_lr=actor_lr).for_learning(0)
        algorithm.update(batch_for(algorithm, truth, "session"))
        return algorithm.state_dict()

    moved = changed(weights_after_an_update(1e-9), weights_after_an_update(0.1))
    assert "actor" in moved
    assert not moved & {"critic", "encoder"}


def test_td3s_actor_and_targets_move_every_second_update(truth):
    td3 = untrained(ALGORITHMS["td3"], truth, "session").for_learning(0)
    batch = batch_for(td3, truth, "session")
    for also in (set(), {"actor", "targets"}):
        before = {name: tensor.clone() for name, tensor in td3.state_dict().items()}
        td3.update(batch)
        assert changed(before, td3.state_dict()) == {"encoder", "critics", "updates", *also}


def test_hacs_critic_judges_the_slate_and_not_the_action(truth):
    def loss(**changes):
        hac = untrained(ALGORITHMS["hac"], truth, "session").for_learning(0)
        return hac.update(replace(batch_for(hac, truth, "session"), **changes))["critic_loss"]

    assert loss() == loss(action=torch.zeros(55, 32)) != loss(slate=torch.arange(6).expand(55, -1))


@pytest.mark.parametrize("preset", ["calibrated", "paper"])
def test_hac_ranks_items_as_the_env_does(truth, preset):
    settings = SessionSettings(preset=preset)
    env = SessionEnv(truth, settings, users=11, seed=0, action="hyper", autoreset=True)
    hac = untrained(ALGORITHMS["hac"], truth, "session", env={"preset": preset}, noise=0)
    batch, ranked = Batch.of(Collector(env, hac, 0).collect(5)), []
    hac.ranker.register_forward_hook(lambda _, inputs, slates: ranked.append((inputs[0], slates)))
    hac.for_learning(0).update(batch)
    ((actions, slates),) = ranked
    expected = env.actions.slates(actions, env.for_ranking(batch.observation), None)
    repeats = (expected[:, :, None] == batch.observation[:, None, ITEMS]).any()
    assert repeats == (preset == "paper")
    assert torch.equal(slates, expected)


def test_a2c_draws_slates_with_the_probabilities_that_it_learns_from(truth):
    a2c = untrained(ALGORITHMS["a2c"], truth, "session", env={"slate_size": 2})
    observation = kuaisim.make("session", truth, users=1).reset()
    observation[:, ITEMS.stop - 1] = 4
    free = [item for item in range(60) if item not in observation[0, ITEMS]][:3]
    a2c.scorer.own.data[[4, *free], -1] = torch.tensor([40, 30, 31, 30.5])
    slates = torch.tensor(list(permutations(free, 2)))
    with torch.no_grad():
        six = observation.expand(6, -1)
        probabilities = exact_log_prob(a2c, six, slates).double().exp()
        drawn = a2c.act(observation.expand(6000, -1), Exploration(generator(), None)).action
    assert probabilities.sum() == pytest.approx(1, abs=1e-4)
    counts = (drawn[:, None] == slates).all(2).sum(0)
    assert scipy.stats.chisquare(counts, 6000 * probabilities / probabilities.sum()).pvalue > 0.001


def test_a2cs_log_probability_is_exact_and_its_gradient_unbiased(truth):
    a2c = untrained(ALGORITHMS["a2c"], truth, "session")
    a2c.scorer.own.data.normal_(std=0.5, generator=generator())
    observation = kuaisim.make("session", truth, users=3).reset().repeat(1000, 1)
    with torch.no_grad():
        decision, state = (
            a2c.act(observation, Exploration(generator(), None)),
            a2c.encoder(observation),
        )
    scores = a2c.scorer.queries(state) @ a2c.scorer.items().T
    excluded = (observation[:, ITEMS, None] == torch.arange(truth.n_items)).any(1)
    plain = 0
    for items in decision.action.T[..., None]:
        plain += scores.masked_fill(excluded, -torch.inf).log_softmax(1).gather(1, items)[:, 0]
        excluded = excluded.scatter(1, items, True)
    fast = a2c.log_prob(state, observation, decision.action, **decision.extras)
    torch.testing.assert_close(fast, plain, atol=1e-4, rtol=1e-4)
    ours, exact = (torch.autograd.grad(it.mean(), a2c.scorer.own)[0] for it in (fast, plain))
    torch.testing.assert_close(ours[:, -1], exact[:, -1], atol=0.02, rtol=0)


def test_cem_holds_each_draw_for_a_whole_episode(truth):
    cem = untrained(ALGORITHMS["cem"], truth, "retention")
    batch = batch_for(cem, truth, "retention", steps=65)
    follows = ~batch.first[1:]
    assert torch.equal(batch.action[1:][follows], batch.action[:-1][follows])
    assert len(batch.action.unique(dim=0)) > 5


@pytest.mark.parametrize(("settings", "best"), [({}, 1), ({"gamma": 0.1}, 0)])
def test_cem_ranks_draws_by_their_discounted_return(truth, settings, best):
    """Draw 0 earns 1 in its first session, and draw 1 earns 1.1 in its second."""
    cem = untrained(ALGORITHMS["cem"], truth, "retention", step_size=1, **settings).for_learning(0)
    draws, gamma = torch.eye(7)[:2], cem.settings.gamma
    columns = {
        "reward": torch.tensor([1, 0, 0, 1.1]),
        "discount": torch.tensor([gamma, 0, gamma, 0]),
        "first": torch.tensor([True, False, True, False]),
        "extras": {"draw": draws.repeat_interleave(2, 0)},
    }
    reported = cem.update(Batch(**dict.fromkeys(Batch.__dataclass_fields__) | columns))
    assert torch.equal(cem.mean, draws[best])
    assert reported["episode_reward"] == pytest.approx(1.05)


def test_rlurs_return_reward_falls_with_the_day_and_churn_never_pays(truth):
    times = ReturnTimes(truth.catalogue, beta=0.6, alpha=3)
    optimizer = torch.optim.Adam(times.parameters(), 0.05)
    users, days = torch.zeros(10, dtype=torch.int64), torch.tensor([1] * 5 + [2] * 3 + [5, 11])
    for _ in range(300):
        optimizer.zero_grad()
        times(users, days)[1].backward()
        optimizer.step()
    rewards, _ = times(users[:5], torch.tensor([1, 2, 10, 11, 0]))
    # 80% of the days come before T_beta = 3, so a day is normalised by (1 - 0.8) x 3.
    assert rewards.tolist() == pytest.approx([1 - 1 / 0.6 / 3, 0, 0, 0, 0], abs=0.02)


def test_rlur_has_an_actor_for_each_activity_and_downweights_stale_samples(truth):
    rlur = untrained(ALGORITHMS["rlur"], truth, "retention")
    batch = batch_for(rlur, truth, "retention")
    before = rlur.act(batch.observation).action
    rlur.actors.high.layers[-1].bias.data += 1
    after = rlur.act(batch.observation).action
    sessions = truth.catalogue.user_sessions
    active = sessions[batch.observation[:, 0]] > sessions.median()
    assert 0 < active.sum() < len(active)
    assert torch.equal((before != after).any(1), active)
    assert rlur.sample_weights(before, batch).min() > 0.99
    assert rlur.sample_weights(-before, batch).median() < 0.01


def test_rlurs_importance_weight_is_the_density_ratio_of_the_gaussian_draw(truth):
    rlur = untrained(ALGORITHMS["rlur"], truth, "retention")
    batch, scale = batch_for(rlur, truth, "retention"), rlur.settings.noise
    with torch.no_grad():
        decision = rlur.act(batch.observation, Exploration(generator(), None))
    then = decision.extras["mean"]
    draw = then + scale * torch.randn(then.shape, generator=generator())
    torch.testing.assert_close(decision.action, normalize(draw))
    now = normalize(then + 0.3 * torch.randn(then.shape, generator=generator(1)))
    log_ratio = (Normal(now, scale).log_prob(draw) - Normal(then, scale).log_prob(draw)).sum(1)
    weights = rlur.sample_weights(
        now, replace(batch, action=decision.action, extras=decision.extras)
    )
    torch.testing.assert_close(weights, log_ratio.exp().clamp_max(1))


def test_sacs_next_action_is_the_current_policys_and_its_value_is_the_targets(truth):
    sac = untrained(ALGORITHMS["sac"], truth, "retention").for_learning(0)
    batch = batch_for(sac, truth, "retention")
    for parameter in sac.targets["encoder"].parameters():
        parameter += 0.1 * torch.randn(parameter.shape, generator=generator())
    noise = torch.randn(batch.action.shape, generator=generator())
    action, log_prob = sac.draw(sac.encoder(batch.next_observation), noise)
    state = sac.targets["encoder"](batch.next_observation)
    values = [critic(state, normalize(action)) for critic in sac.targets["critics"]]
    for alpha in torch.tensor([0.0, 1.0]):
        sac.generator = generator()
        expected = torch.minimum(*values) - alpha * log_prob
        torch.testing.assert_close(sac.next_value(batch, alpha), expected)


def test_the_transformer_sees_order_and_ignores_padding(truth):
    problem = untrained(ALGORITHMS["cf"], truth, "listwise").problem
    observation = kuaisim.make("session", truth, users=1).reset().repeat(4, 1)
    observation[:, ITEMS], observation[:, FEEDBACK] = -1, 0
    observation[:3, ITEMS.stop - 3 : ITEMS.stop] = torch.tensor([[5, 6, 7], [6, 5, 7], [5, 6, 7]])
    encoder = make_encoder(NetworkSettings(encoder="transformer"), problem)
    states = encoder(observation)
    assert states.isfinite().all()
    assert not torch.allclose(states[0], states[1], atol=1e-5)
    encoder.positions.data[1:40] = 9
    with torch.no_grad():  # Acting takes torch's fused path, which must agree.
        torch.testing.assert_close(encoder.eval()(observation), states, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("name", "rate"), [("a2c", "lr"), ("ddpg", "critic_lr")])
def test_a_divergence_is_named_whichever_part_meets_it_first(truth, name, rate):
    kind = ALGORITHMS[name]
    env = kuaisim.make("session", truth, users=256, action=kind.action_kind)
    with pytest.raises(FloatingPointError, match="Lower the learning rates"):
        train_without_ray(kind, env, 20_000, **{rate: 1e30})
