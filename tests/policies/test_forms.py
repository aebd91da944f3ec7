"""Every command takes every form of policy, and two forms of one ranking give the same answers."""

import sys
from dataclasses import asdict
from types import ModuleType

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kuaisim
from kuaisim.extras.watch.episodes import watch
from kuaisim.policies import resolve as resolving
from kuaisim.policies.base import Policy, Situation
from kuaisim.policies.ranker import Ranker
from kuaisim.policies.resolve import Form, resolve
from kuaisim.ranking.candidates import Candidates
from kuaisim.simulator.observation import ITEMS, PADDING, USER
from tests.helpers import candidate_table, generator, random_mask

pytestmark = pytest.mark.filterwarnings("ignore::kuaisim.core.errors.ResultWarning")
REWARD = "session/total_reward"
RANKERS = ["items", "items file", "users", "function", "lambda", "callable", "name"]


def table_of(order):
    return pd.DataFrame({"item_id": order, "score": -np.arange(len(order))})


@pytest.fixture
def forms(personalised, tmp_path, monkeypatch):
    """Each of these ranks as `best_rate` does, and none looks at the history."""
    rates = personalised.catalogue.item_rates[:, 0]
    order = personalised.item_ids[rates.argsort(descending=True, stable=True)].tolist()
    table_of(order).to_csv(tmp_path / "items.csv", index=False)

    def function(requests):
        return [order[: requests.slate_size] for _ in requests.user_ids]

    class Callable:
        def __call__(self, batch):
            return function(batch)

    module = ModuleType("named_ranker")
    module.rank = lambda batch: function(batch)
    monkeypatch.setitem(sys.modules, "named_ranker", module)
    users = pd.DataFrame({"user_id": personalised.user_ids})
    return {
        "items": table_of(order),
        "items file": tmp_path / "items.csv",
        "users": users.merge(table_of(order), how="cross"),
        "function": function,
        "lambda": lambda batch: function(batch),
        "callable": Callable(),
        "name": "named_ranker:rank",
    }


@pytest.mark.parametrize("form", RANKERS)
@pytest.mark.parametrize("env", [{}, {"repeats": "allowed"}, {"slate_size": 1}, "candidates"])
def test_each_form_of_a_ranking_gets_the_slates_of_the_baseline(personalised, forms, form, env):
    if env == "candidates":
        env = {"candidates": candidate_table(personalised, random_mask(personalised, 0))}
    ours, expected = (
        kuaisim.evaluate(policy, personalised, "session", users=24, trajectories=True, **env)
        for policy in (forms[form], "best_rate")
    )
    assert ours.trajectories.equals(expected.trajectories)
    assert ours.notes == expected.notes


def test_an_undeclared_function_is_found_to_be_a_ranker_on_the_retention_task(personalised, forms):
    ours, expected = (
        kuaisim.evaluate(forms[form], personalised, "retention", users=8, sessions=2).metrics
        for form in ("lambda", "items")
    )
    assert ours == expected


def test_under_the_paper_preset_no_ranking_skips_the_history(personalised, forms):
    env = kuaisim.make("session", personalised, users=4)
    batch = env.reset()
    env.settings = env.settings.model_copy(update={"preset": "paper"})
    expected = resolve("best_rate", personalised, "session").acting_in(env)(batch)
    batch[:, ITEMS.stop - 6 : ITEMS.stop] = expected
    for form in ("items", "function"):
        assert resolve(forms[form], personalised, "session").acting_in(env)(batch).equal(expected)


@pytest.mark.parametrize("form", ["items", "lambda"])
def test_compare_finds_no_difference_between_two_forms(personalised, forms, form):
    found = kuaisim.compare(
        forms["users"], forms[form], personalised, "listwise", users=8, refits=0
    )
    lifts = [found.lift, *(variant.lift for variant in found.variants)]
    assert {estimate["mean"] for lift in lifts for estimate in lift.values()} == {0}
    checks = asdict(found.held_out)
    checks["top_k"] = checks["top_k"]["ndcg"]
    assert [check["a"] == check["b"] for check in checks.values()] == [True] * 4
    assert found.verdict == "tie"


def test_collect_estimate_and_watch_take_every_form(
    personalised, personalised_log, forms, tmp_path
):
    personalised_log.write(tmp_path / "log")
    # The log also has the users that the fit left out.
    everyone = pd.DataFrame({"user_id": range(personalised_log.users)})
    forms["users"] = everyone.merge(forms["items"], how="cross")
    answers = {}
    for form in ("items", "users", "lambda"):
        policy, folder = forms[form], tmp_path / form
        kuaisim.collect(policy, personalised, "listwise", folder, episodes=40, epsilon=0.5)
        answers[form] = (
            pd.read_parquet(folder).to_dict(),
            kuaisim.estimate(policy, tmp_path / "items").estimates,
            kuaisim.estimate(policy, tmp_path / "log").estimates,
            kuaisim.estimate(policy, tmp_path / "log", simulator=personalised).estimates,
            watch(policy, "popular", personalised, "listwise", users=2)["episodes"],
        )
    assert answers["items"] == answers["users"] == answers["lambda"]


def test_an_agent_is_estimated_on_a_real_log_through_its_simulator(simulator, log_folder):
    saved = kuaisim.export("best_rate", simulator)
    ours, expected = (
        kuaisim.estimate(policy, log_folder, uniform=True, simulator=simulator).estimates
        for policy in (lambda batch: saved.act(batch), saved)
    )
    assert ours == expected
    with pytest.raises(kuaisim.InputError, match="Give --simulator"):
        kuaisim.estimate(saved.act, log_folder, uniform=True)


def test_a_table_of_items_is_exported_and_served(personalised, forms):
    top = forms["items"].head(20)
    policy = kuaisim.export(top, personalised)
    assert policy.recommend("new", k=20) == top["item_id"].tolist()
    ours, expected = (
        kuaisim.evaluate(each, personalised, "session", users=16).metrics for each in (policy, top)
    )
    assert ours == expected
    for form in ("users", "function"):
        with pytest.raises(kuaisim.InputError, match="cannot be exported"):
            kuaisim.export(forms[form], personalised)


def test_run_takes_every_form(personalised, forms, tmp_path, empty_database):
    saved = kuaisim.export("best_rate", personalised)
    saved.save(tmp_path / "saved")
    policies = forms | {"saved": saved, "folder": tmp_path / "saved", "agent": saved.act}
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/mlflow.db").write_bytes(empty_database.read_bytes())
    rows = kuaisim.run(
        name="forms",
        simulator=personalised,
        task="session",
        storage=tmp_path / "runs",
        evaluation={"users": 8},
        env={"initial_temper": 9},  # So the agent's observation holds its whole session.
        algorithms={label: {"algorithm": policy} for label, policy in policies.items()},
    ).leaderboard.set_index("label")
    assert rows.loc[list(policies), REWARD].tolist() == [rows.loc["best_rate", REWARD]] * 10


def test_a_saved_policy_that_is_replaced_is_a_new_trial(lab, simulator):
    def row(name):
        kuaisim.export(name, simulator).save("policies/mine")
        found = lab.run(f"algorithms={{mine: {{algorithm: policies/mine}}, {name}: null}}")["runs"]
        runs = {run["label"]: run for run in found}
        assert runs["mine"]["metrics"] == runs[name]["metrics"]
        return runs["mine"]["trial"]

    assert row("popular") != row("best_rate")


def test_a_new_form_needs_only_a_policy_and_an_entry(lab, simulator, monkeypatch):
    class FirstItems(Policy):
        def slates(self, situation):
            return torch.arange(situation.slate_size).expand(len(situation.asked), -1)

    form = Form(
        matches=lambda given: isinstance(given, str) and given == "first-items",
        load=lambda name, use: FirstItems(name, use.ids),
    )
    monkeypatch.setattr(resolving, "FORMS", [form, *resolving.FORMS])
    found = kuaisim.compare("random", "first-items", simulator, "listwise", users=8, refits=0)
    assert found.b["request/coverage"]["mean"] == 6
    runs = lab.run("algorithms={first-items: null}")["runs"]
    (run,) = (run for run in runs if run["label"] == "first-items")
    assert run["metrics"]["request/coverage"]["mean"] == 6


def test_a_ranker_that_only_lists_items_is_judged_as_their_table_is(personalised, forms):
    items = personalised.catalogue.item_indices(forms["items"]["item_id"])

    class Listed(Ranker):
        def lists(self, situation):
            return items.expand(len(situation.asked), -1)

    listed = Listed("listed", personalised.catalogue)
    candidates = candidate_table(personalised, random_mask(personalised, 0))
    found = kuaisim.compare(
        forms["items"], listed, personalised, "listwise", users=8, refits=0, candidates=candidates
    )
    assert found.a == found.b
    assert found.held_out.logged.a == found.held_out.logged.b


def test_a_function_is_asked_past_the_catalogue_if_unknown_ids_use_up_places(personalised, forms):
    order = [each for item in forms["items"]["item_id"] for each in (-1 - item, "a", "b", item)]
    order = [
        f"{each}{place}" if isinstance(each, str) else each for place, each in enumerate(order)
    ]

    def rank(requests):
        return [order[: requests.slate_size]] * len(requests.user_ids)

    found = kuaisim.compare(table_of(order), rank, personalised, "session", users=8, refits=0)
    assert found.a == found.b
    assert found.held_out.logged.listed == {"a": 1, "b": 1}


def test_printing_the_requests_changes_no_score(personalised, forms):
    def printing(requests):
        assert "history=" in str(requests)
        return forms["function"](requests)

    ours, expected = (
        kuaisim.evaluate(policy, personalised, "listwise", users=8, repeats="allowed")
        for policy in (printing, forms["items"])
    )
    assert (ours.metrics, ours.notes) == (expected.metrics, [])


def test_a_callable_ranker_may_have_a_predict_of_its_own(personalised, forms):
    class Recommender:
        def __call__(self, requests):
            return forms["function"](requests)

        def predict(self, user_id, count):
            raise NotImplementedError

    ours, expected = (
        kuaisim.evaluate(policy, personalised, "listwise", users=8).metrics
        for policy in (Recommender(), forms["items"])
    )
    assert ours == expected


def test_a_callable_model_whose_predict_takes_any_option_is_asked_through_it(personalised):
    class Model:
        def __call__(self, features):
            raise NotImplementedError

        def predict(self, features, **options):
            return np.ones((len(features), 32)), None

    ours = kuaisim.evaluate(Model(), personalised, "listwise", users=8)
    expected = kuaisim.evaluate(
        lambda observation: torch.ones(8, 32), personalised, "listwise", users=8, action="hyper"
    )
    assert ours.metrics == expected.metrics


def test_an_estimate_says_that_it_valued_popular_items(personalised, forms, tmp_path):
    kuaisim.collect("random", personalised, "listwise", tmp_path / "log", episodes=8)
    found = kuaisim.estimate(forms["items"].head(2), tmp_path / "log")
    assert any("are popular ones" in warning for warning in found.warnings)


def test_another_object_under_one_label_is_another_trial(lab, simulator):
    def trial(ids):
        runs = kuaisim.run("e.yaml", algorithms={"mine": {"algorithm": table_of(ids)}}).runs
        return runs.set_index("label").loc["mine", "trial"]

    assert trial(simulator.item_ids) == trial(simulator.item_ids) != trial(simulator.item_ids[::-1])


def test_a_dry_run_tries_a_saved_policy_in_the_experiments_env(lab, simulator):
    kuaisim.export("popular", simulator, slate_size=4).save("policies/four")
    arguments = "run", "e.yaml", "algorithms={four: {algorithm: policies/four}}", "--dry-run"
    assert "gives slates of 4 items. Set env.slate_size" in " ".join(lab.cli(*arguments)[2].split())
    assert lab.cli(*arguments, "env.slate_size=4")[0] == 0


@given(st.data())
def test_a_function_and_a_table_agree_on_any_lists_histories_and_candidates(truth, data):
    n_items, size = truth.n_items, data.draw(st.integers(1, 8))
    randomness = generator(data.draw(st.integers(0, 10**6)))
    lists = {}
    for user_id in truth.user_ids[:3]:
        items = torch.randperm(60, generator=randomness)[: data.draw(st.integers(1, 60))]
        lists[user_id] = [
            truth.item_ids[item] if item % 7 else -1 - item for item in items.tolist()
        ]
        lists[user_id].append(truth.item_ids[99])
    table = pd.concat([table_of(order).assign(user_id=user) for user, order in lists.items()])
    batch = kuaisim.make("session", truth, users=list(lists)).reset()
    batch[:, ITEMS] = torch.randint(PADDING, 70, (3, 50), generator=randomness)
    candidates = None
    if data.draw(st.booleans()):
        allowed = torch.rand(3, n_items, generator=randomness) < data.draw(st.floats(0.01, 0.9))
        candidates = Candidates.of_pairs(*allowed.nonzero().T, truth.catalogue.n_users, n_items)

    def function(requests):
        return [lists[user_id][: requests.slate_size] for user_id in requests.user_ids]

    situation = Situation(batch, torch.arange(3), size, candidates)
    ours, expected = (resolve(form, truth, "session") for form in (function, table))
    slates = ours.slates(situation)
    assert slates.equal(expected.slates(situation))
    assert all(len({*slate}) == size and min(slate) >= 0 for slate in slates.tolist())


@pytest.mark.parametrize(("repeats", "repeated"), [("ignored", False), ("allowed", True)])
def test_a_function_that_reads_the_history_may_repeat_where_that_pays(truth, repeats, repeated):
    def again(requests):
        last = requests.history.groupby(level=0)["item_id"].last()
        return [[item, *requests.item_ids] for item in last]

    env = kuaisim.make("session", truth, users=8, repeats=repeats)
    batch = env.reset()
    slates = resolve(again, truth, "session").acting_in(env)(batch)
    assert (slates[:, 0] == batch[:, ITEMS.stop - 1]).tolist() == [repeated] * 8


def test_a_function_is_asked_only_about_users_who_are_still_there(truth, tmp_path):
    asked = []

    def rank(requests):
        asked.append(len(requests.user_ids))
        return [requests.item_ids for _ in requests.user_ids]

    played = kuaisim.evaluate(rank, truth, "session", users=32).per_user
    assert sum(asked) == played["requests"].sum() < 32 * len(asked)
    asked.clear()
    collected = kuaisim.collect(rank, truth, "session", tmp_path / "log", episodes=32)
    kuaisim.estimate(rank, tmp_path / "log")
    assert sum(asked) == 2 * collected.requests


def test_a_function_of_observations_is_called_once_for_each_request(truth):
    batches = []

    def playlist(batch):
        batches.append(batch)
        return (torch.arange(6) + 6 * (len(batches) - 1)).expand(len(batch), -1)

    shown = kuaisim.evaluate(playlist, truth, "listwise", users=4, trajectories=True).trajectories
    assert shown.query("episode == 0")["item_id"].tolist() == truth.item_ids[:30].tolist()
    assert [tuple(batch.shape) for batch in batches] == [(4, 104)] * 5


@pytest.mark.parametrize(
    ("policy", "settings", "message"),
    [
        ("popular", {"users": torch.tensor([4, 8])}, "users"),
        (3, {}, "int is not a policy"),
        ("populr", {}, "Did you mean 'popular'"),
        ("popular", {"action": "hyper"}, "which no policy here gives"),
        (lambda requests: [], {"action": "slates"}, "unknown action"),
        (pd.DataFrame({"item_id": [1, 1], "score": [1, 2]}), {}, "name the users' column user_id"),
    ],
)
def test_what_is_no_policy_is_refused(truth, policy, settings, message):
    with pytest.raises(kuaisim.InputError, match=message):
        kuaisim.evaluate(policy, truth, "session", **settings)


@pytest.mark.parametrize("task", ["listwise", "session", "retention"])
def test_an_env_for_given_users_keeps_each_in_their_row(truth, task):
    ids = [truth.user_ids[place] for place in (7, 2, 7, 900)]
    env = kuaisim.make(task, truth, users=map(str, ids), action="slate")
    batch, finished = env.reset(seed=5), 0
    for request in range(100):
        assert batch[:, USER].tolist() == [7, 2, 7, 900]
        step = env.step(torch.randint(truth.n_items, (4, 6), generator=generator(request)))
        batch, finished = step.observation, finished + int(step.terminated.sum())
    assert finished
    assert len(env.cohort.episodes.unique()) == 4  # The two copies of a user have their own noise.


def test_an_env_refuses_users_that_it_cannot_play(truth):
    with pytest.raises(kuaisim.InputError, match="'nobody' is not a user of the simulator"):
        kuaisim.make("session", truth, users=[truth.user_ids[0], "nobody"])
    table = pd.DataFrame({"user_id": truth.user_ids[0], "item_id": truth.item_ids[:9]})
    with pytest.raises(kuaisim.InputError, match="has too few candidates"):
        kuaisim.make("session", truth, users=truth.user_ids[:2], candidates=table)
