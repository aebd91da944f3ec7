"""One's own ranker, as a function or a table, and the comparison of two."""

import numpy as np
import pandas as pd
import pytest
import torch

import kuaisim
from kuaisim.algorithms.ddpg import DDPG
from kuaisim.core.errors import ResultWarning
from kuaisim.evaluation.held_out import HeldOutRows
from kuaisim.policies.resolve import resolve
from kuaisim.policies.saved import SavedPolicy
from kuaisim.simulator.observation import ITEMS, USER
from tests.helpers import altered, untrained

REWARD = "session/total_reward"
MODULE = """
given, order = [], []

def by_order(requests):
    given.append(requests)
    seen = requests.history["item_id"].groupby(level=0).agg(set)
    return [
        ["withdrawn", *[item for item in order if item not in seen[place]][:70]]
        for place in range(len(requests.user_ids))
    ]

def indices(requests):
    return [[0, 1, 2, 3, 4, 5] for _ in requests.user_ids]

def flat(requests):
    return order

def broken(requests):
    return 1 / 0

class Class:
    pass
"""


@pytest.fixture(scope="module")
def sim(truth):
    old = truth.catalogue
    return altered(
        truth, user_ids=old.user_ids.map("{:05}".format), item_ids=old.item_ids.map("0{}".format)
    )


@pytest.fixture
def module(sim, tmp_path, monkeypatch):
    (tmp_path / "my_rankers.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    import my_rankers

    my_rankers.given.clear()
    popular = sim.catalogue.item_counts.argsort(descending=True, stable=True)
    my_rankers.order[:] = sim.item_ids[popular[:160]]
    return my_rankers


def scores(sim, by_item):
    pairs = pd.MultiIndex.from_product([sim.user_ids, sim.item_ids], names=["user_id", "item_id"])
    return pairs.to_frame(index=False).assign(score=np.tile(by_item, len(sim.user_ids)))


@pytest.mark.parametrize("task", ["listwise", "session"])
def test_a_function_in_the_logs_own_ids_scores_as_the_reference_that_it_copies(sim, module, task):
    ours = kuaisim.evaluate("my_rankers:by_order", sim, task, users=50)
    assert ours.metrics == kuaisim.evaluate("popular", sim, task, users=50).metrics
    assert ours.notes[0].startswith(f"{1 / 71:.1%} of the ids")
    assert sum(len(it.user_ids) for it in module.given) == ours.per_user["requests"].sum()

    first = module.given[0]
    logged = sim.histories.select(
        sim.histories.users == list(sim.user_ids).index(first.user_ids[3])
    )
    history = first.history.loc[[3]]
    assert history["item_id"].tolist() == sim.item_ids[logged.items[-50:]].tolist()
    assert history[list(sim.behaviours)].to_numpy().tolist() == logged.feedback[-50:].tolist()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("indices", "gave no item of the simulator. Return the log's own ids"),
        ("flat", "must return a list of item ids for each of the 60 users"),
        ("broken", r"raised ZeroDivisionError .* at .*my_rankers.py, line \d+"),
        ("Class", "is a class"),
        ("by_ordr", "Did you mean 'by_order'"),
    ],
)
def test_a_wrong_function_is_told_what_is_wrong(sim, module, name, message):
    with pytest.raises(kuaisim.InputError, match=message):
        kuaisim.evaluate(f"my_rankers:{name}", sim, "session", users=60)


def test_a_table_scores_as_the_reference_that_it_copies(sim, tmp_path):
    table = scores(sim, sim.catalogue.item_rates[:, 0].double().numpy()).sample(
        frac=1, random_state=0
    )
    table.to_parquet(tmp_path / "s.parquet")
    ours = kuaisim.evaluate((tmp_path / "s.parquet").as_uri(), sim, "session", users=50)
    assert ours.metrics == kuaisim.evaluate("best_rate", sim, "session", users=50).metrics
    assert ours.notes == []


def test_popular_items_fill_a_short_list_and_that_is_said(sim, tmp_path):
    env = kuaisim.make("session", sim, users=2)
    observation = env.reset()
    observation[:, ITEMS] = -1
    popular = sim.catalogue.item_counts.argsort(descending=True, stable=True).tolist()
    observation[0, ITEMS.stop - 2 : ITEMS.stop] = torch.tensor([popular[0], popular[20]])
    user = sim.user_ids[observation[0, USER]]
    rows = [f"{user};{sim.item_ids[popular[n]]};{n},5" for n in (2, 20, 30)]
    (tmp_path / "s.csv").write_text("\n".join(["User;Item;Score", *rows, "nobody;01;1"]))
    ranker = resolve(tmp_path / "s.csv", sim, "session")
    expected = [[popular[n] for n in (30, 2, 1, 3, 4, 5)], popular[:6]]
    assert ranker.acting_in(env)(observation).tolist() == expected
    assert [note[:15] for note in ranker.notes()] == ["1 of the 4 rows", "83.3% of the it"]


def test_a_short_table_warns_of_its_fillers(sim):
    table = pd.DataFrame({"user_id": sim.user_ids[:1], "item_id": sim.item_ids[:1], "score": 1})
    with pytest.warns(ResultWarning, match="100.0% of the items shown are popular"):
        kuaisim.evaluate(table, sim, "listwise", users=8)


@pytest.mark.parametrize("mask", ["-inf", "-Inf", "-Infinity", None])
@pytest.mark.parametrize("candidates", [None, {"last_days": 30}])
def test_a_masked_item_is_never_shown_even_as_a_filler(sim, tmp_path, mask, candidates):
    popular = sim.item_ids[sim.catalogue.item_counts.argsort(descending=True).numpy()]
    scores = pd.DataFrame({"item_id": popular[:82], "score": [-np.inf] * 80 + [0, np.inf]})
    table = pd.DataFrame({"user_id": sim.user_ids}).merge(scores, how="cross")
    if mask:
        text, table = table.to_csv(index=False).replace("-inf", mask), tmp_path / "s.csv"
        table.write_text(text)
    given = {"users": 32, "trajectories": True, "candidates": candidates}
    with pytest.warns(ResultWarning):
        shown = kuaisim.evaluate(table, sim, "listwise", **given).trajectories
    assert not shown["item_id"].isin(popular[:80]).any()
    assert not shown.duplicated(["episode", "item_id"]).any()
    assert shown.query("request == 0 and position == 0")["item_id"].mode()[0] == popular[81]


@pytest.mark.parametrize(
    "convert",
    [
        lambda lists: lists,
        lambda lists: list(lists),
        lambda lists: [list(row) for row in lists],
        lambda lists: lists.float().requires_grad_(),
    ],
)
def test_a_ranker_may_return_tensors(truth, convert):
    env = kuaisim.make("session", truth, users=3)
    lists = torch.tensor(truth.item_ids[:18]).view(3, 6)
    ranker = resolve(lambda requests: convert(lists), truth, "session")
    observation = env.reset()
    observation[:, ITEMS] = -1
    assert ranker.acting_in(env)(observation).equal(torch.arange(18).view(3, 6))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("user_id,item_id,score\n1,1,0.5", "no row of .* has both a user and an item"),
        ("user_id,item_id,score\n00001,01,nan", "row 1 below the header: score is 'nan'"),
        ("user_id,item_id,score\n00001,01,1\n00001,01,2", "two scores for user 00001 and item 01"),
        ("user_id,video,score\n00001,01,1", "has no column item_id"),
    ],
)
def test_a_wrong_table_is_refused(sim, tmp_path, text, message):
    (tmp_path / "s.csv").write_text(text)
    with pytest.raises(kuaisim.InputError, match=message):
        kuaisim.evaluate(tmp_path / "s.csv", sim, "session")


@pytest.mark.parametrize(
    ("task", "name", "last"),
    [
        ("listwise", "random", "repeats"),
        ("session", "random", "initial_temper"),
        ("retention", "uniform", "lambda_"),
    ],
)
def test_a_policy_has_no_lift_over_itself(sim, task, name, last):
    result = kuaisim.compare(name, name, sim, task, users=16)
    assert list(result.lift) == list(result.a)
    for lift in (result.lift, *(variant.lift for variant in result.variants)):
        assert {value for estimate in lift.values() for value in estimate.values()} == {0}
    assert (result.gains, result.harms, result.variants[-1].setting) == ([], [], last)


def test_the_lift_is_b_less_a_and_harm_shows(sim):
    hated = scores(sim, sim.catalogue.item_rates[:, -1].numpy())
    result = kuaisim.compare("best_rate", hated, sim, "session", users=2048, rho=0.1)
    for name, lift in result.lift.items():
        assert lift["mean"] == pytest.approx(result.b[name]["mean"] - result.a[name]["mean"])
    assert result.lift["behaviour/is_hate_rate"]["low"] > 0
    assert {"behaviour/is_hate_rate", REWARD} <= set(result.harms)
    varied = result.variants[1]
    a, b = (
        kuaisim.evaluate(it, sim, "session", users=2048, rho=0.2) for it in ("best_rate", hated)
    )
    assert (varied.setting, varied.value) == ("rho", 0.2)
    assert varied.lift[REWARD]["mean"] == pytest.approx(
        b.metrics[REWARD]["mean"] - a.metrics[REWARD]["mean"]
    )


def test_a_lift_that_rests_on_an_assumption_is_said_to(sim):
    result = kuaisim.compare("popular", "examples.ranker:second_chance", sim, "listwise", users=256)
    assert "request/avg_l_reward" not in result.gains
    (allowed,) = (variant for variant in result.variants if variant.value == "allowed")
    assert allowed.lift["request/avg_l_reward"]["low"] > 0
    changes = [it.setting for it in result.variants if "request/avg_l_reward" in it.sign_changes]
    assert changes == ["repeats"]


def test_both_meet_the_conditions_of_the_trained_one(sim):
    ddpg = untrained(DDPG, sim, "session", env={"slate_size": 4})
    origin = {"task": "session", "env": {"rho": 0.5}, "evaluation": {"users": 20, "seed": 3}}
    policy = SavedPolicy.assemble("ddpg", ddpg, ddpg.state_dict(), origin)
    expected = kuaisim.evaluate("random", sim, "session", users=20, seed=3, rho=0.5, slate_size=4)
    assert kuaisim.compare("random", policy, sim, "session").a == expected.metrics


def test_a_function_is_told_the_time_at_which_the_simulator_stands(simulator, sim):
    told = set()

    def ranker(requests):
        told.add(requests.now)
        return [requests.item_ids for _ in requests.user_ids]

    kuaisim.evaluate(ranker, sim, "listwise", users=2)
    assert told.pop() is None
    training, test = simulator.training_rows()["timestamp"], simulator.test_rows()["timestamp"]
    kuaisim.evaluate(ranker, simulator, "listwise", users=2)
    assert told == {test.max()}
    HeldOutRows(simulator, "listwise", {}).checks([resolve(ranker, simulator, "listwise")] * 2)
    assert told == {test.max(), training.max()}
    assert training.max() <= test.min()
