"""A policy is made where it trains, and scored in drawn worlds or in another simulator."""

import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import torch

import kuaisim
from kuaisim.core.errors import InputError
from kuaisim.policies.baselines import Popular
from kuaisim.simulator.models.known_truth import LabelMatrixModel
from kuaisim.simulator.simulator import Simulator
from kuaisim.simulator.stored_form import bundle_of
from tests.helpers import altered, generator
from tests.platform.helpers import runs_of

REWARD = "request/avg_l_reward"
COLD = {"history": "none", "requests": 2, "rho": 0}


@pytest.fixture(scope="module")
def strangers(simulator):
    """Other people with recorded labels, whose log ranks the same items the other way round."""
    ours = simulator.catalogue
    catalogue = replace(
        ours,
        user_ids=ours.user_ids + 10**6,
        item_counts=ours.item_counts.max() - ours.item_counts,
        item_rates=1 - ours.item_rates,
        item_vectors=-ours.item_vectors,
    )
    shape = ours.n_users, ours.n_items, len(ours.behaviours)
    model = LabelMatrixModel.of(torch.rand(shape, generator=generator()) < 0.3, catalogue)
    return Simulator(bundle_of("strangers", catalogue, simulator.histories, model, None))


def test_worlds_split_the_episodes_and_every_policy_meets_the_same(simulator):
    def played(name, **arguments):
        return kuaisim.evaluate(name, simulator, "session", users=50, worlds=4, **arguments)

    result = played("popular", trajectories=True)
    first, second = result.per_user, played("random").per_user
    assert first[["user_id", "world"]].equals(second[["user_id", "world"]])
    assert sorted(first["world"].value_counts()) == [12, 12, 13, 13]
    assert first["user_id"].nunique() > 45
    assert result.metrics["session/total_reward"]["mean"] == pytest.approx(first["reward"].mean())
    shown = result.trajectories.groupby("episode").size()
    assert shown.tolist() == first["items"].tolist()
    assert not {*first["world"]} & {*played("popular", seed=1).per_user["world"]}
    trained_in = int(first["world"][0])
    assert trained_in not in {*played("popular", world=trained_in).per_user["world"]}


def test_each_world_has_its_own_responses_and_its_own_oracle(simulator):
    result = kuaisim.evaluate(
        "myopic_oracle", simulator, "listwise", users=512, worlds=2, trajectories=True, **COLD
    )
    for world, episodes in result.per_user.groupby("world"):
        rows = result.trajectories[result.trajectories["episode"].isin(episodes.index)]
        shares = rows["item_id"].value_counts(normalize=True)

        def distance(world, shares=shares):
            there = kuaisim.evaluate(
                "myopic_oracle", simulator, "listwise", world=world, trajectories=True, **COLD
            )
            theirs = there.trajectories["item_id"].value_counts(normalize=True)
            return shares.sub(theirs, fill_value=0).abs().sum()

        assert distance(int(world)) < 0.7 * distance(None)


def test_a_baseline_has_one_home_that_is_never_stepped(simulator):
    homes = []

    class Noting(Popular):
        def ranking(self, env):
            homes.append(env)
            return super().ranking(env)

    kuaisim.evaluate(Noting.of("noting", simulator), simulator, "listwise", users=8, worlds=4)
    (home,) = set(homes)
    assert home.settings.world is None
    with pytest.raises(InputError, match="no episode is under way"):
        _ = home.active


@pytest.mark.parametrize("name", ["popular", "best_rate", "best_fixed", "ease", "trending"])
def test_baselines_are_made_from_the_training_simulator(simulator, strangers, name):
    def first_slates(**arguments):
        arguments |= COLD | {"users": 8, "trajectories": True}
        rows = kuaisim.evaluate(name, simulator, "listwise", **arguments).trajectories
        return rows.query("request == 0")["item_id"].tolist()

    assert first_slates(scored_in=strangers) == first_slates()


def test_the_oracle_reads_recorded_people_who_are_each_played_once(simulator, strangers):
    result = kuaisim.evaluate(
        "myopic_oracle", simulator, "listwise", users=4096, scored_in=strangers, **COLD
    )
    assert sorted(result.per_user["user_id"]) == sorted(strangers.user_ids)
    assert result.conditions["users"] == len(strangers.user_ids)
    assert result.metrics[REWARD]["mean"] > 2 * 0.3 * 6


def test_users_are_matched_by_id(simulator, strangers):
    swapped = altered(simulator, user_ids=simulator.catalogue.user_ids[::-1])
    table = pd.DataFrame({"user_id": simulator.user_ids, "score": 1.0})
    table["item_id"] = simulator.item_ids[simulator.user_ids % simulator.n_items]
    settings = COLD | {"users": 16, "slate_size": 1, "requests": 1, "trajectories": True}
    rows = kuaisim.evaluate(table, simulator, "listwise", scored_in=swapped, **settings)
    assert len(rows.trajectories.merge(table, on=["user_id", "item_id"])) == 16
    with pytest.raises(InputError, match="needs to know each user"):
        kuaisim.evaluate(table, simulator, "listwise", scored_in=strangers, **settings)

    asked = set()

    def ranker(requests):
        asked.update(requests.user_ids)
        return [requests.item_ids[: requests.slate_size] for _ in requests.user_ids]

    result = kuaisim.evaluate(ranker, simulator, "listwise", scored_in=strangers, **settings)
    assert asked == {*result.per_user["user_id"]}


def test_what_cannot_be_scored_is_refused(simulator, truth, personalised):
    with pytest.raises(InputError, match=r"worlds: .* has no posterior"):
        kuaisim.evaluate("popular", truth, "session", worlds=2)
    with pytest.raises(InputError, match="only 2 users"):
        kuaisim.evaluate("popular", simulator, "session", worlds=3, users=2)
    with pytest.raises(InputError, match="needs the same items"):
        kuaisim.evaluate("popular", simulator, "session", scored_in=personalised)
    with pytest.raises(InputError, match=r"Run an experiment .* evaluation\.simulator=held_out"):
        kuaisim.evaluate("popular", simulator, "session", scored_in="held_out")


@pytest.mark.integration
@pytest.mark.parametrize("backend", ["local", "ray"])
def test_an_experiment_is_scored_elsewhere(request, lab, simulator, strangers, backend):
    if backend == "ray":
        request.getfixturevalue("shared_ray")
    strangers.save("strangers")
    shared = ["task=listwise", f"env={COLD}", f"resources.backend={backend}", "user_steps=64"]
    shared += ["algorithms={cf: {users: 16}}"]
    places = ["evaluation.seed=0", "evaluation.worlds=2", "evaluation.simulator=strangers"]
    results = [lab.run(*shared, place) for place in places]
    assert [result["scored_in"] for result in results] == [None, "2 drawn worlds", "strangers"]
    popular = {
        row["metrics"][REWARD]["mean"]
        for result in results
        for row in result["leaderboard"]
        if row["label"] == "popular"
    }
    assert len(popular) == 3

    shutil.move("strangers", "moved")
    (again,) = lab.run(*shared, "evaluation.simulator=moved")["runs"]
    assert again["reused"]
    logged = {run.data.params["evaluation.simulator"] for run in runs_of(lab.uri, "e")}
    assert logged == {"None", strangers.checksum}
    report = " ".join(lab.cli("report", "e")[1].split())
    assert "scored in 2 drawn worlds" in report
    assert "scored in strangers" in report

    assert lab.cli("clean", "--yes")[0] == 0
    storage = str(Path("runs").resolve())
    shutil.move("runs", "later")
    for result in results:
        (run,) = result["runs"]
        policy = run["policy"].replace(storage, "later")
        assert kuaisim.evaluate(policy, simulator, "listwise").metrics == run["metrics"]
