"""An env takes the same steps through the kernels as through PyTorch."""

import copy
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kuaisim
from kuaisim.core.native.library import using
from kuaisim.envs.native_step import NativeStep
from kuaisim.envs.scenarios.base import Scenario
from kuaisim.simulator.observation import USER
from tests.core.native.both_paths import both, needs_library, random_simulator, small_fit
from tests.helpers import generator, random_actions

pytestmark = [
    needs_library,
    pytest.mark.filterwarnings("ignore::kuaisim.core.errors.ResultWarning"),
]


class Moods(Scenario):
    def logit_shifts(self, state, users, items):
        behaviours = torch.arange(len(self.simulator.behaviours))
        return (users[:, None, None] + items[..., None] + behaviours) % 5 - 2.0


def steps(env, count, seed=0):
    randomness = generator(seed)
    taken = []
    while len(taken) < count and env.active.any():
        taken.append(vars(env.step(random_actions(env, randomness))))
    return taken


def played(task, simulator, count, settings):
    env = kuaisim.make(task, simulator, **settings)
    return env.reset(), steps(env, count), env.snapshot()


@given(
    st.sampled_from([(1, 9), (3, 70), (9, 130), (16, 61)]),
    st.sampled_from([0, 1, 5, 37]),
    st.sampled_from(["session", "listwise"]),
    st.fixed_dictionaries(
        {"users": st.integers(1, 9), "slate_size": st.integers(1, 50), "seed": st.integers(0, 99)},
        optional={
            "autoreset": st.just(False),
            "scenario": st.just(Moods),
            "repeats": st.just("allowed"),
            "history": st.just("none"),
            "rho": st.sampled_from([0, 1]),
            "world": st.integers(0, 9),
            "selection_correction": st.sampled_from([0, 0.5]),
        },
    ),
)
def test_steps_of_any_size(fit, tastes, task, settings):
    simulator = random_simulator(*fit, tastes, settings["seed"])
    settings = settings | {"slate_size": min(settings["slate_size"], simulator.n_items)}
    torch.testing.assert_close(*both(played, task, simulator, 16, settings))


@pytest.mark.parametrize(
    ("task", "settings", "is_whole"),
    [
        ("session", {}, True),
        ("session", {"action": "hyper", "slate_size": 11}, True),
        ("session", {"initial_temper": 150, "reward_weights": {"does_0": 9, "does_1": -4}}, True),
        ("session", {"initial_temper": 500, "slate_size": 1}, True),
        ("listwise", {"requests": 100, "held_out_users": 0.5}, True),
        ("session", {"leave": "probabilistic"}, False),
        ("session", {"repeats": "fitted", "scenario": Moods}, False),
        ("session", {"candidates": pd.DataFrame({"item_id": range(20)})}, False),
    ],
)
def test_long_sessions(task, settings, is_whole, monkeypatch):
    simulator, calls, step = random_simulator(9, 130, 5, seed=0), [], NativeStep.__call__
    simulator.repeat_model = small_fit(9, 130).repeat_model
    monkeypatch.setattr(NativeStep, "__call__", lambda *given: calls.append(1) or step(*given))
    native, defined = both(played, task, simulator, 104, {"users": 5, **settings})
    torch.testing.assert_close(native, defined)
    assert len(calls) == 104 * is_whole
    assert any((step["terminated"] | step["truncated"]).any() for step in native[1])


@pytest.fixture
def env():
    env = kuaisim.make("session", random_simulator(3, 70, 5, seed=0), users=7)
    env.reset()
    steps(env, 3)
    return env


def test_later_steps_change_no_snapshot_and_no_earlier_result(env):
    earlier = steps(env, 2)
    snapshot = env.snapshot()
    kept = copy.deepcopy((earlier, snapshot))
    later = steps(env, 20)
    for _ in range(2):
        env.restore(snapshot)
        torch.testing.assert_close(steps(env, 20), later, atol=0, rtol=0)
    torch.testing.assert_close((earlier, snapshot), kept, atol=0, rtol=0)


def test_changing_a_result_changes_nothing_else(env):
    twin = copy.deepcopy(env)
    for values in steps(env, 1)[0].values():
        values.zero_()
    steps(twin, 1)
    torch.testing.assert_close(steps(env, 20), steps(twin, 20), atol=0, rtol=0)


def test_an_env_goes_on_after_its_memory_has_moved_and_on_the_other_path(env):
    twins = [pickle.loads(pickle.dumps(env)) for _ in range(2)]
    for table in (*env.cohort.native.tables, env.cohort.observation):
        table.share_memory_()
    expected = steps(twins[0], 20)
    torch.testing.assert_close(steps(env, 20), expected, atol=0, rtol=0)
    with using(None):
        torch.testing.assert_close(steps(twins[1], 20), expected)
    torch.testing.assert_close(steps(twins[1], 20), steps(env, 20))


def test_an_env_that_is_sent_to_a_process_shares_no_state_with_it(env):
    twin = copy.deepcopy(env)
    steps(env, 1), steps(twin, 1)
    sent = pickle.loads(ForkingPickler.dumps(env))
    torch.testing.assert_close([steps(sent, 5), steps(env, 5)], [steps(twin, 5)] * 2)


def test_autoreset_can_be_switched_off(env):
    env.autoreset = False
    assert len(steps(env, 30)) < 30


@pytest.mark.parametrize(
    ("task", "users"), [("session", 7), ("retention", 7), ("session", [3, 1, 3])]
)
def test_a_fitted_simulator_with_contexts_positions_and_amounts(fitted, task, users):
    for settings in ({}, {"positions": "fitted"}, {"context": {"device": "phone"}, "world": 1}):
        for autoreset in (True, False):
            given = settings | {"users": users, "autoreset": autoreset}
            native, defined = both(played, task, fitted, 14, given)
            torch.testing.assert_close(native, defined, atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def fitted():
    rng, rows = np.random.default_rng(0), np.arange(6000)
    log = pd.DataFrame({"user_id": rows % 40, "item_id": rng.integers(300, size=6000)})
    log["timestamp"] = pd.date_range("2024-01-01", periods=len(rows), freq="4min")
    log["position"], log["device"] = (
        rng.integers(4, size=6000),
        rng.choice(["tv", "tv", "phone"], 6000),
    )
    logits = 3 * (log["device"] == "phone") * (rows % 2 - 0.5) - log["position"] / 2
    log["click"] = (rng.logistic(size=6000) < logits).astype(int)
    log["purchase"] = log["click"] * (rng.random(6000) < 0.3)
    log["revenue"] = log["purchase"] * rng.exponential(size=6000)
    described = {"behaviours": ["click", "purchase"], "amounts": ["revenue"], "context": ["device"]}
    fitted = kuaisim.fit(log, columns={"position": "position"}, min_interactions=1, **described)
    assert len(fitted.model.posterior.context_codes)
    assert fitted.model.link.exclusions
    return fitted


@pytest.mark.parametrize("item", [-1, 70, 2**32, -(2**63)])
def test_a_bad_item_is_named_and_changes_nothing(env, item):
    twin, slates = copy.deepcopy(env), torch.zeros(7, 6, dtype=torch.int64)
    slates[6, 5] = item
    with pytest.raises(kuaisim.InputError, match=f"user 6 holds {item}"):
        env.step(slates)
    with pytest.raises(IndexError):
        env.cohort.show(slates, None)
    with pytest.raises(kuaisim.InputError, match="shape"):
        env.step(slates[:6])
    torch.testing.assert_close(steps(env, 5), steps(twin, 5), atol=0, rtol=0)


def test_the_snapshot_of_another_env_is_an_error(env):
    snapshot = env.snapshot()
    snapshot["cohort"]["observation"][3, USER] = 10**6
    other = kuaisim.make("session", random_simulator(3, 70, 1, seed=0), users=7)
    other.reset()
    for wrong, error in ((snapshot, IndexError), (other.snapshot(), ValueError)):
        env.restore(wrong)
        with pytest.raises(error):
            steps(env, 1)
