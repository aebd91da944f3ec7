"""Choosing settings and stopping trials, on scores that are a known function."""

import math
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kuaisim import InputError
from kuaisim.platform.config.experiment import Sweep
from kuaisim.platform.config.search_spaces import Space
from kuaisim.platform.sweeps.sampler import AshaStopper, Sampler


def explore(spaces, score=lambda values: 0, **settings):
    parsed = {(name,): Space.parse(*space) for name, space in spaces.items()}
    tried = []
    # A new Search for each proposal, as after a restart.
    while values := Sampler(parsed, Sweep(**settings), "x").propose(tried):
        tried.append((values, score({key[0]: value for key, value in values.items()})))
    return [{key[0]: value for key, value in values.items()} for values, _ in tried]


@given(st.floats(1e-9, 1e3), st.floats(1.001, 1e4), st.sampled_from(["uniform", "log_uniform"]))
def test_draws_are_distinct_and_within_their_range(low, ratio, kind):
    draws = [it["a"] for it in explore({"a": (kind, [low, low * ratio])}, trials=3)]
    assert len(set(draws)) == 3
    assert all(low <= draw <= low * ratio for draw in draws)


def test_each_kind_of_space_is_drawn_as_it_says():
    spaces = {
        "lr": ("log_uniform", [1e-6, 1]),
        "share": ("uniform", [0, 1]),
        "size": ("integer", [1, 3]),
        "reward": ("choice", [None, {"is_like": 1}]),
        "arm": ("grid", ["a", "b"]),
    }
    trials = explore(spaces, trials=100)
    assert statistics.mean(math.log10(it["lr"]) for it in trials) == pytest.approx(-3, abs=0.5)
    assert statistics.mean(it["share"] for it in trials) == pytest.approx(0.5, abs=0.1)
    assert {it["size"] for it in trials} == {1, 2, 3}
    assert 30 < sum(it["reward"] == {"is_like": 1} for it in trials) < 70
    assert [it["arm"] for it in trials] == ["a", "b"] * 50
    assert trials[:5] == explore(spaces, trials=5) != explore(spaces, trials=5, seed=1)


@pytest.mark.parametrize("search", ["grid", "random", "optuna"])
def test_a_small_space_is_covered_once(search):
    trials = explore({"a": ("integer", [1, 3]), "b": ("choice", ["x", "y"])}, search=search)
    assert sorted((it["a"], it["b"]) for it in trials) == [(a, b) for a in (1, 2, 3) for b in "xy"]


def test_a_grid_search_refuses_a_continuous_space():
    with pytest.raises(InputError, match="a grid search cannot cover uniform"):
        explore({"a": ("uniform", [0, 1])}, search="grid")


def test_optuna_closes_in_on_the_best_value():
    def distance(search):
        spaces = {"a": ("uniform", [0, 1])}
        trials = explore(spaces, lambda it: -abs(it["a"] - 0.8), search=search, trials=30)
        return statistics.median(abs(it["a"] - 0.8) for it in trials[15:])

    assert distance("optuna") < distance("random") / 2


def test_halving_stops_the_worse_half_at_each_rung():
    halving = AshaStopper(user_steps=800, every=50)
    assert all(halving.keeps("first", steps, 5) for steps in range(0, 800, 50))
    assert halving.keeps("worse", 50, 1)
    assert not halving.keeps("worse", 100, 1)
    assert halving.keeps("fades", 100, 6)
    assert not halving.keeps("fades", 200, 4)
