"""`Simulator.reward` is the mean of what an env draws at the first request.

The tests of each model, of the paper preset and of amounts check that for their own simulators.
"""

import numpy as np
import pandas as pd
import pytest
import torch

import kuaisim
from kuaisim.core.errors import ResultWarning
from kuaisim.simulator.observation import ITEMS
from tests.helpers import assert_reward_agrees, generator

pytestmark = pytest.mark.filterwarnings("ignore::kuaisim.core.errors.ResultWarning")
SLATES = 12


def some(simulator, count=SLATES):
    items = torch.randint(simulator.n_items, (count, 6), generator=generator())
    return simulator.user_ids[:count], simulator.item_ids[items]


@pytest.mark.parametrize("settings", [{}, {"reward_weights": {"is_hate": -5, "is_like": 1}}])
def test_it_agrees_with_the_env_under_a_fitted_correction(personalised, settings):
    assert_reward_agrees(personalised, **settings)


def test_given_histories_replace_the_logged_and_count_in_full(simulator):
    users, slates = some(simulator)
    logged = kuaisim.make("listwise", simulator, users=users).reset()[:, ITEMS]
    histories = [simulator.item_ids[row[row >= 0]].tolist() for row in logged]
    assert (simulator.reward(users, slates, histories) == simulator.reward(users, slates)).all()
    first, *others = simulator.item_ids[:51]
    given = [[], [first], [first, *others[1:]], [first, *others], [first, "left out"]]
    rewards = simulator.reward([users[0]] * 5, [[first]] * 5, given)
    assert rewards[0] > 0
    assert rewards == pytest.approx([rewards[0], 0, 0, 0, 0])
    unknown_next = simulator.reward(users[:2], [simulator.item_ids[-1:]] * 2, [[], ["left out"]])
    assert unknown_next.all()
    with pytest.warns(ResultWarning, match="none of the histories"):
        simulator.reward(users[:1], slates[:1], [["<a_1><b_2>"]])


def test_pessimism_subtracts_the_spread_over_worlds_which_is_wider_for_rare_items(simulator):
    users, slates = simulator.user_ids[:1].repeat(simulator.n_items), simulator.item_ids[:, None]

    def reward(**arguments):
        return simulator.reward(users, slates, history="none", **arguments)

    spread = reward() - reward(pessimism=1)
    assert reward(pessimism=2.5) == pytest.approx(reward() - 2.5 * spread, abs=1e-5)
    over_worlds = np.std([reward(world=world) for world in range(30)], 0, ddof=1)
    assert spread.mean() == pytest.approx(over_worlds.mean(), rel=0.15)
    by_rows = (spread / reward())[simulator.catalogue.item_counts.argsort()]
    assert by_rows[:50].mean() > 1.3 * by_rows[-50:].mean()


def test_a_slates_reward_depends_on_neither_its_batch_nor_the_form_of_its_ids(simulator):
    users, slates = some(simulator, 700)
    rewards = simulator.reward(users, slates, pessimism=1)
    for given in [
        (users[::-1].tolist(), slates[::-1].tolist()),
        (users[::-1].astype(str), slates[::-1].astype(float)),
        (torch.tensor(users).flip(0), torch.tensor(slates).flip(0)),
        (pd.Series(users)[::-1], pd.Series(list(slates))[::-1]),
    ]:
        assert simulator.reward(*given, pessimism=1)[::-1] == pytest.approx(rewards, abs=1e-5)
    assert simulator.reward([], []).shape == (0,)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"user_ids": ["nobody"] * SLATES}, "user_ids: .* the id nobody"),
        ({"user_ids": 3}, "one id for each of the 12 slates"),
        ({"slates": []}, "one id for each of the 0 slates"),
        ({"slates": [["nothing"]] * SLATES}, "slates: .* the id nothing"),
        ({"slates": [[None]] * SLATES}, "slates: .* the id None"),
        ({"slates": ["12"] * SLATES}, "a list of item ids for each user"),
        ({"slates": [[1], [1, 2]] * 6}, "from 1 to 2 items"),
        ({"slates": [[]] * SLATES}, "from 1 to 50"),
        ({"slates": torch.ones(SLATES, 2, 6).long()}, r"slates: the shape .* \(B \* G, K\)"),
        ({"slates": [[torch.ones(6)] * 2] * SLATES}, "slates: the shape"),
        ({"histories": [[[1, 2]]] * SLATES}, "histories: the shape"),
        ({"history": [[1]] * SLATES}, "as `histories`"),
        ({"histories": [[1]]}, "histories: .* each of the 12"),
        ({"weights": {"clicks": 1}}, "unknown behaviour"),
        ({"pessimism": float("nan")}, "number of standard deviations"),
        ({"scenario": "boredom"}, "unknown setting"),
    ],
)
def test_bad_input_gets_a_clear_error(simulator, changes, message):
    users, slates = some(simulator)
    with pytest.raises(kuaisim.InputError, match=message):
        simulator.reward(**{"user_ids": users, "slates": slates} | changes)


def test_pessimism_needs_a_model_with_worlds(truth):
    with pytest.raises(kuaisim.InputError, match="does not know how uncertain"):
        truth.reward(*some(truth), pessimism=1)
