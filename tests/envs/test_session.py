import pickle
from dataclasses import fields

import numpy as np
import pytest
import torch

import kuaisim
from kuaisim.envs.rng import Purpose
from kuaisim.envs.rules import Temper
from kuaisim.envs.session import SessionEnv, SessionSettings
from kuaisim.simulator.observation import ITEMS, REQUEST, USER
from tests.envs.plain import PlainUser
from tests.helpers import generator, random_actions, random_slates


def same(first, second):
    return all(torch.equal(getattr(first, f.name), getattr(second, f.name)) for f in fields(first))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"slate_size": 1, "initial_temper": 8},
        {"slate_size": 10, "rho": 1, "repeats": "allowed"},
        {"reward_weights": {"is_click": 2, "long_view": 1.5, "is_hate": -3}},
    ],
)
def test_the_fast_step_agrees_with_a_plain_one(simulator, settings):
    # tests/policies/test_repeats.py has the account of replacing hidden repeats.
    batch = {"users": 9, "seed": 3, "action": "slate", "autoreset": True, "replaces_repeats": False}
    env = SessionEnv(simulator, SessionEnv.settings_on(simulator, settings), **batch)
    observation, randomness = env.reset(), generator()

    def new_user(row):
        uniform = env.cohort.noise(Purpose.USER, len(simulator.model.loadings))[row].double()
        user = int(env.cohort.observation[row, USER])
        return PlainUser(simulator, user, env.settings, uniform.numpy())

    users = [new_user(row) for row in range(9)]
    left = 0
    for _ in range(30):
        slates = random_slates(env, randomness) % 120  # Few items, so that repeats are common.
        noise = env.cohort.feedback_noise().tolist()
        step = env.step(slates)
        for row, user in enumerate(users):
            feedback, reward, leaves = user.step(slates[row].tolist(), noise[row])
            assert step.feedback[row].tolist() == feedback
            assert step.reward[row] == pytest.approx(reward, abs=1e-6)
            assert step.terminated[row] == step.session_end[row] == leaves
            assert step.final_observation[row].tolist() == user.observation(observation[row, USER])
            if leaves:
                users[row] = new_user(row)
                left += 1
            assert step.observation[row].tolist() == users[row].observation(
                step.observation[row, USER]
            )
        observation = step.observation
    assert left >= 3


def test_a_temper_of_exactly_one_stays_whatever_the_rounding():
    rule = Temper(None, SessionSettings())
    for sixths in ([5] * 12 + [4, 4, 4, 6], [1] * 6 + [2] * 3 + [3, 3]):
        state = rule.start(torch.zeros(1))
        for clicks in sixths:
            state, leaves = rule.step(state, torch.tensor([clicks / 6]), None, None)
        assert state.item() == pytest.approx(1)
        assert not leaves
        assert rule.step(state, torch.tensor([1.0]), None, None)[1]


@pytest.mark.filterwarnings("ignore:The catalogue has only")
def test_only_the_safety_limit_truncates(simulator):
    env = kuaisim.make("session", simulator, users=3, initial_temper=1000)
    env.reset()
    steps = [env.step(random_slates(env, generator(request))) for request in range(100)]
    assert not any(step.terminated.any() or step.truncated.any() for step in steps[:-1])
    last = steps[-1]
    assert last.truncated.all()
    assert not last.terminated.any()
    assert last.final_observation[:, REQUEST].tolist() == [100] * 3
    assert last.observation[:, REQUEST].tolist() == [0] * 3
    assert env.discount(last, 0.9).tolist() == pytest.approx([0.9] * 3)


def test_a_fixed_cohort_ends_once_and_then_stands_still(any_simulator):
    env = kuaisim.make("session", any_simulator, users=40, autoreset=False)
    observation, present, ends = env.reset(), torch.ones(40, dtype=torch.bool), 0
    randomness = generator()
    while present.any():
        step = env.step(random_slates(env, randomness))
        assert not step.reward[~present].any()
        assert not step.feedback[~present].any()
        assert torch.equal(step.observation[~present], observation[~present])
        assert torch.equal(step.active, present & ~step.terminated)
        assert not env.discount(step, 0.9)[step.terminated].any()
        observation, present, ends = step.observation, step.active, ends + step.terminated.int()
    assert ends.tolist() == [1] * 40
    with pytest.raises(kuaisim.InputError, match="reset"):
        env.step(random_slates(env, randomness))


def test_a_users_noise_does_not_depend_on_the_rest_of_the_cohort(any_simulator):
    few, many = (kuaisim.make("session", any_simulator, users=n, autoreset=False) for n in (5, 70))
    assert torch.equal(few.reset(), many.reset()[:5])
    for request in range(10):
        slates = random_slates(many, generator(request))
        assert torch.equal(few.step(slates[:5]).feedback, many.step(slates).feedback[:5])


def test_seeds_and_resets(simulator):
    env = kuaisim.make("session", simulator, users=500, seed=1)
    first, second = env.reset(), env.reset()
    assert len({*first[:, USER].tolist(), *second[:, USER].tolist()}) == 1000
    assert torch.equal(env.reset(seed=1), first)
    assert not torch.equal(env.reset(seed=2), first)


@pytest.mark.parametrize("task", ["listwise", "session", "retention"])
def test_a_snapshot_or_a_pickle_continues_the_same(simulator, task):
    env = kuaisim.make(task, simulator, users=16)
    env.reset()
    slates = [random_actions(env, generator(request)) for request in range(35)]
    for slate in slates[:8]:
        env.step(slate)
    snapshot, twin = env.snapshot(), pickle.loads(pickle.dumps(env))
    steps = [env.step(slate) for slate in slates[8:]]
    env.restore(snapshot)
    for other in (env, twin):
        assert all(
            same(other.step(slate), step) for slate, step in zip(slates[8:], steps, strict=True)
        )


def test_changing_what_a_step_returned_does_not_reach_the_env(simulator):
    spoiled, clean = (
        kuaisim.make("session", simulator, users=4, autoreset=False) for _ in range(2)
    )
    spoiled.reset().zero_()
    clean.reset()
    for request in range(3):
        slates = random_slates(clean, generator(request))
        step = spoiled.step(slates)
        assert same(step, clean.step(slates))
        for field in fields(step):
            getattr(step, field.name).zero_()


def test_a_hyper_action_shows_the_best_unseen_items(simulator):
    env = kuaisim.make("session", simulator, users=7, action="hyper")
    observation, action = env.reset(), torch.rand(7, 32, generator=generator()) * 2 - 1
    session = torch.zeros(7, 0, dtype=torch.int64)
    for _ in range(10):
        step = env.step(action)
        for row, scores in enumerate(action @ simulator.catalogue.item_vectors.T):
            seen = observation[row, ITEMS].tolist() + session[row].tolist()
            unseen = [item for item in scores.argsort(descending=True).tolist() if item not in seen]
            assert step.slate[row].tolist() == unseen[:6]
        observation, session = step.observation, torch.cat([session, step.slate], 1)


@pytest.mark.parametrize(
    ("kind", "action", "message"),
    [
        ("slate", np.full((2, 6), 10**6), r"holds 1000000, outside \[0, \d+\].*item_ids"),
        ("slate", [[0] * 6, [0] * 5 + [-1]], "user 1 holds -1"),
        ("slate", torch.full((2, 6), torch.nan), "NaN.*integer"),
        ("slate", torch.zeros(2, 32), r"shape \(2, 32\).*\(2, 6\)"),
        ("slate", [["a"] * 6] * 2, "array of numbers"),
        ("hyper", torch.full((2, 32), torch.nan), "holds NaN.*diverged"),
        ("hyper", np.full((2, 32), 1.5), r"holds 1.5, outside \[-1, 1\]. Clip"),
    ],
)
def test_a_bad_action_is_refused_and_changes_nothing(simulator, kind, action, message):
    env, twin = (kuaisim.make("session", simulator, users=2, action=kind) for _ in range(2))
    env.reset(), twin.reset()
    with pytest.raises(kuaisim.InputError, match=message):
        env.step(action)
    good = np.ones((2, *env.actions.space.shape), np.int64)
    assert same(env.step(good), twin.step(good))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"slate_sise": 3}, "Did you mean 'slate_size'"),
        ({"rho": 2}, "rho: .*less than or equal to 1"),
        ({"users": 0}, "users: "),
        ({"users": 10**9}, "users: .*100000"),
        ({"action": "fusion"}, "Choose from: slate, hyper"),
        ({"reward_weights": {"click": 1}}, "Did you mean 'is_click'"),
        ({"reward_weights": {"is_click": 0}}, "reward_weights: the largest weight"),
    ],
)
def test_bad_settings_are_refused(simulator, arguments, message):
    with pytest.raises(kuaisim.InputError, match=message):
        kuaisim.make("session", simulator, **arguments)
