"""Exposure, estimation, the methods and the rankings."""

import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kuaisim import InputError
from kuaisim.core.seeding import seeded
from kuaisim.data.readers.kuairec import Labels, Training, read_labels
from kuaisim.extras.studies.kuairec.findings import rankings
from kuaisim.extras.studies.kuairec.judging import METHODS, evaluate_methods, train_method
from kuaisim.extras.studies.kuairec.methods import Random
from kuaisim.extras.studies.kuairec.policy_gradient import PolicyGradient
from kuaisim.extras.studies.kuairec.sparse_data import (
    EXPOSURES,
    IMPUTATIONS,
    draw_entries,
    estimate_probabilities,
    fill,
    item_weights,
)
from kuaisim.simulator.fidelity.metrics import auc
from tests.extras.studies.labels import write
from tests.helpers import generator


@pytest.fixture(scope="module")
def labels(tmp_path_factory):
    return read_labels(write(tmp_path_factory.mktemp("KuaiRec")))


@pytest.fixture(scope="module")
def methods(labels):
    class Brief(PolicyGradient):
        rounds, dialogues = 30, 512

    found = {name: train_method(name, labels.training, 0) for name in list(METHODS.built_in)[:-1]}
    with seeded(0):
        return found | {"policy_gradient": Brief(labels.training)}


def judged(labels, methods, exposure="uniform", density=1.0, dialogues=2000):
    where = {"exposure": exposure, "density": density, "repeat": 0, "seed": 0}
    return evaluate_methods(labels, methods, names=list(methods), dialogues=dialogues, **where)


@pytest.mark.parametrize(
    ("exposure", "weights"),
    [
        ("uniform", [1, 1, 1, 1]),
        ("popularity", [2.5**-0.5, 1, 4**-0.5, 2.5**-0.5]),
        ("positivity", [3, 1, 0, 2]),
    ],
)
def test_each_exposures_entries_follow_its_weights(exposure, weights):
    items = torch.tensor([1, 1, 0, 3, 4, 4, 4])
    training = Training(0 * items, items, torch.ones(5, 1).bool(), n_users=3, judged_items=4)
    labels = Labels(torch.arange(3)[:, None] < torch.tensor([3, 1, 0, 2]), training)
    expected = torch.tensor(weights).double() / sum(weights)
    torch.testing.assert_close(item_weights(labels, exposure), expected)
    # Without replacement, an entry of weight w is still undrawn with probability exp(-w t).
    for density in (0.1, 0.6):
        rates = -(1 - draw_entries(expected, 100_000, density, 0).double().mean(0)).log()
        torch.testing.assert_close(rates / rates.sum(), expected, atol=0.01, rtol=0)


@given(st.lists(st.integers(0, 9), min_size=1), st.integers(1, 9), st.integers(0, 99))
def test_as_many_entries_as_asked_for_are_drawn_and_they_nest(weights, tenths, seed):
    weights = torch.tensor(weights).double()
    fewer, more = (draw_entries(weights, 10, (tenths + extra) / 10, seed) for extra in (0, 1))
    assert (fewer.sum(), more.sum()) == (tenths * len(weights), (tenths + 1) * len(weights))
    assert not (fewer & ~more).any()


def test_at_full_density_the_three_exposures_agree_exactly(labels, methods):
    for density, different in ((1.0, 1), (0.5, 3)):
        found = {
            str(judged(labels, methods, exposure, density, dialogues=100)) for exposure in EXPOSURES
        }
        assert len(found) == different


@pytest.mark.parametrize("imputation", IMPUTATIONS)
def test_estimation_finds_personal_taste_and_keeps_what_was_seen(imputation):
    randomness = generator()
    users, items = (torch.randn(count, 2, generator=randomness) for count in (300, 400))
    positives = torch.rand(300, 400, generator=randomness) < (users @ items.T - 2).sigmoid()
    drawn = draw_entries(torch.linspace(1, 4, 400), 300, 0.5, seed=0)
    probabilities = estimate_probabilities(positives & drawn, drawn, imputation, randomness)
    assert auc(positives[~drawn].float(), probabilities[~drawn]) > 0.72
    filled = fill(positives & drawn, drawn, probabilities, randomness)
    assert torch.equal(filled[drawn], positives[drawn])
    assert filled.sum().item() == pytest.approx(positives.sum().item(), rel=0.1)


def test_each_step_of_learning_saves_turns(labels, methods):
    rows = judged(labels, methods)
    turns = {row["method"]: row["turns"] for row in rows if row["setting"] == "single"}
    assert max(turns["popularity"], turns["positivity"], turns["fm"]) < turns["random"] - 1
    assert turns["max_entropy"] < turns["fm"] < turns["popularity"] - 0.3
    assert turns["policy_gradient"] < turns["max_entropy"] - 0.1


def test_a_reversed_pair_is_found_and_a_near_tie_is_not():
    turns = {1.0: {"a": 3, "b": 5, "c": 5.01}, 0.1: {"a": 6, "b": 4.01, "c": 4}}
    results = pd.DataFrame(
        {"setting": "single", "exposure": "uniform", "density": density, "imputation": None}
        | {"repeat": repeat, "method": method, "turns": value + (method == "c") * noise}
        for density, values in turns.items()
        for method, value in values.items()
        for repeat, noise in enumerate([0.1, -0.1, 0])
    )
    whole, sparse = rankings(results)
    assert (whole.tau, whole.regret, whole.reversals) == (1, 0, [])
    assert (sparse.order, sparse.tau) == (["c", "b", "a"], -1)
    assert (sparse.regret, sparse.reversals) == (pytest.approx(2.01), [("c", "a"), ("b", "a")])
    assert (whole.wrong_winner, sparse.wrong_winner) == (False, True)


class Unready(Random):
    def __init__(self, training):
        self.rows = training.rows


def test_a_method_that_cannot_train_gets_a_message_with_the_place(labels):
    with pytest.raises(
        InputError, match=r"Unready cannot be trained.*AttributeError.*kuairec.py, line"
    ):
        train_method("tests.extras.studies.test_kuairec:Unready", labels.training, 0)
