"""Experiments on a real Ray, recorded in a real MLflow database."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from mlflow import MlflowClient

import kuaisim
from kuaisim.core.statistics import half_width
from kuaisim.platform.config.experiment import Experiment
from kuaisim.platform.execution.run import run_experiment
from kuaisim.platform.storage.layout import Storage
from kuaisim.platform.storage.provenance import code_version
from tests.platform.helpers import ProgressReporter

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("shared_ray")]

REWARD = "session/total_reward"
NAME = 'it\'s [b] "mine" 100%'


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    return tmp_path_factory.mktemp("runs") / "a b%20?"


@pytest.fixture(scope="module")
def run(simulator_folder, storage):
    def run(rerun=False, watch=None, **changes):
        values = {
            "name": NAME,
            "simulator": str(simulator_folder),
            "task": "session",
            "env": {"slate_size": 4},
            "algorithms": {"mine": {"algorithm": "ddpg"}, "best_rate": {}},
            "seeds": [0, 1],
            "user_steps": 30_000,
            "evaluation": {"every": 20_000, "users": 256},
            "storage": str(storage),
            "user": "a tester",
        }
        return run_experiment(Experiment.parse(values | changes), ProgressReporter(watch), rerun)

    return run


@pytest.fixture(scope="module")
def report(run):
    return run()


@pytest.fixture
def client(report, storage):
    assert (storage / "mlflow.db").exists()
    return MlflowClient(Storage(str(storage)).database_uri)


def live_runs(client, name=NAME):
    return client.search_runs([client.get_experiment_by_name(name).experiment_id])


@pytest.mark.every_commit
def test_each_trial_is_one_complete_mlflow_run(report, client, simulator, tmp_path):
    assert report.backend == "ray"
    assert [(run.label, run.seed) for run in report.runs] == [
        ("mine", 0),
        ("mine", 1),
        ("best_rate", 0),
        ("best_rate", 1),
    ]
    assert {run.info.run_id for run in live_runs(client)} == {run.run_id for run in report.runs}
    run = report.runs[1]
    logged = client.get_run(run.run_id)
    assert (logged.info.status, logged.info.run_name) == ("FINISHED", "mine seed 1")
    expected = {
        "simulator_checksum": simulator.checksum,
        "env.slate_size": "4",
        "settings.gamma": "0.0",
    }
    assert expected.items() <= logged.data.params.items()
    assert logged.data.tags["mlflow.user"] == "a tester"
    assert logged.data.tags["kuaisim.code"] == code_version()
    finals = [logged.data.metrics[f"final/{REWARD}{end}"] for end in ("", "_low", "_high")]
    assert finals == list(run.metrics[REWARD].values())
    assert logged.data.metrics["train/critic_loss"] > 0

    curve = client.get_metric_history(run.run_id, REWARD)
    assert [point.step for point in curve] == [0, 20_000, 30_000]
    assert curve[0].value + 1 < curve[-1].value == run.metrics[REWARD]["mean"]

    artifacts = Path(client.download_artifacts(run.run_id, "", tmp_path))
    for policy in (run.policy, artifacts / "policy"):
        again = kuaisim.evaluate(policy, simulator, "session")
        assert again.metrics == run.metrics
    pd.testing.assert_frame_equal(
        again.per_user, pd.read_parquet(artifacts / "evaluations/30000.parquet")
    )


@pytest.mark.every_commit
def test_the_leaderboard_has_the_references_and_intervals_over_seeds_and_users(report):
    rows = {row.label: row for row in report.leaderboard}
    assert set(rows) == {"mine", "random", "popular", "best_rate", "myopic_oracle"}
    assert report.leaderboard[0].label == "myopic_oracle"
    assert (rows["random"].gap_closed, rows["myopic_oracle"].gap_closed) == (0, 1)
    seeds = [run.metrics[REWARD] for run in report.runs[:2]]
    of_seeds = scipy.stats.ttest_1samp([seed["mean"] for seed in seeds], 0).confidence_interval()
    of_users = np.mean([half_width(seed) for seed in seeds])
    expected = np.hypot((of_seeds.high - of_seeds.low) / 2, of_users)
    assert half_width(rows["mine"].metrics[REWARD]) == pytest.approx(expected)
    assert half_width(rows["best_rate"].metrics[REWARD]) > 0


@pytest.fixture
def reported(cli, storage):
    def reported(*arguments):
        code, out, err = cli("report", *arguments, "--storage", storage)
        assert code == 0, err
        return json.loads(out)["rows"] if "--json" in arguments else out

    return reported


@pytest.mark.every_commit
def test_a_report_from_mlflow_agrees_with_the_run_and_has_each_tier(report, reported):
    rows = {row["label"]: row for row in reported(NAME, "--json")}
    assert list(rows) == [row.label for row in report.leaderboard]
    for row in report.leaderboard:
        ours = rows[row.label]
        assert (ours["metrics"], ours["seeds"]) == (row.metrics, row.seeds)
        assert ours["gap_closed"] == row.gap_closed
        assert list(ours["tiers"]) == ["session", "request"]
    tested = {row["label"]: row for row in reported(NAME, "--baseline", "best_rate", "--json")}
    for row in report.leaderboard:
        if row.label != "best_rate":
            assert tested[row.label]["vs_baseline"] == row.lift["best_rate"][REWARD]


def test_names_stay_text_in_every_format(run, report, reported, browser):
    label = "=1+1 | <b>a_b</b> & 50% \\x"
    run(name="names", seeds=[0], algorithms={label: {"algorithm": "random"}})
    assert "| =1+1 \\| \\<b\\>a_b\\</b\\> \\& 50% \\\\x |" in reported(
        "names", "--format", "markdown"
    )
    latex = reported("names", "--format", "latex")
    assert r"a\_b\textless{}/b\textgreater{} \& 50\% \textbackslash{}x & 1 &" in latex
    reported("names", NAME, "--out", "r.csv", "--out", "r.html")
    assert {f"'{label}", "mine"} < set(pd.read_csv("r.csv")["label"])
    page = browser.new_page()
    page.goto(Path("r.html").resolve().as_uri())
    assert label in page.locator("td").all_text_contents()
    assert page.locator(".gtitle").count() == 6
    assert page.inner_text("h1") == f"names, {NAME}"


def test_a_report_shows_a_labels_latest_settings_alone(run, reported):
    for algorithm in ("random", "popular", "random"):
        run(name="edited", seeds=[0], algorithms={"mine": {"algorithm": algorithm}})
        rows = reported("edited", "--json")
        assert [row["algorithm"] for row in rows if row["label"] == "mine"] == [algorithm]
    every = [row for row in reported("edited", "--all", "--json") if "mine" in row["label"]]
    assert {(row["algorithm"], row["current"]) for row in every} == {
        ("random", True),
        ("popular", False),
    }


def test_only_missing_trials_run(run, report, client):
    ran = set()
    renamed = {"ddpg": {}, "best_rate": {}}
    more = run(
        seeds=[0, 1, 2], algorithms=renamed, watch=lambda label, spec, *_: ran.add(spec.seed)
    )
    assert ran == {2}
    assert [r.run_id for r in more.runs if r.reused] == [r.run_id for r in report.runs]
    assert client.get_run(report.runs[0].run_id).info.run_name == "ddpg seed 0"


def test_a_run_lost_from_mlflow_is_logged_again_from_storage(run, report, client):
    client.delete_run(report.runs[2].run_id)
    again = run().runs[2]
    assert again.reused
    assert again.run_id != report.runs[2].run_id
    assert len(client.get_metric_history(again.run_id, REWARD)) == 3


def test_a_rerun_on_remote_workers_gives_the_same_numbers(run, report, client, storage):
    before = len(live_runs(client))
    resources = {"env_runners": 1, "learners": 1}
    (again,) = run(rerun=True, seeds=[1], algorithms={"ddpg": {}}, resources=resources).runs
    assert not again.reused
    assert again.metrics == report.runs[1].metrics != report.runs[0].metrics
    assert len(live_runs(client)) == before
    assert not (storage / NAME / "artifacts" / report.runs[1].run_id).exists()


def test_retention_is_ranked_by_the_earliest_return_against_both_baselines(run, client):
    report = run(name="returns", task="retention", seeds=[0], algorithms={"rlur": {}})
    days = [row.metrics["retention/return_day"]["mean"] for row in report.leaderboard]
    assert (report.leaderboard[-1].label, days) == ("random", sorted(days))
    assert set(report.runs[0].lift) == {"uniform", "click_only"}
    logged = client.get_run(report.runs[0].run_id).data.metrics
    assert {"retention/churn", "session/depth", "request/ild", "train/actor_loss"} <= set(logged)


def test_a_diverged_trial_fails_and_the_others_finish(run, client):
    wild = {"algorithm": "ddpg", "critic_lr": 1e30}
    report = run(name="mixed", seeds=[0], algorithms={"wild": wild, "random": {}})
    assert [(failure.label, "diverged" in failure.error) for failure in report.failures] == [
        ("wild", True)
    ]
    assert [run.label for run in report.runs] == ["random"]
    assert sorted(run.info.status for run in live_runs(client, "mixed")) == ["FAILED", "FINISHED"]


def test_an_env_grid_has_a_leaderboard_for_each_cell_and_keeps_to_the_cap(run, reported):
    seen = []
    report = run(
        name="grid",
        seeds=[0],
        env={"rho": {"grid": [0, 1]}},
        algorithms={"ddpg": {}},
        resources={"max_concurrent": 1},
        watch=lambda name, *_: seen.append(name),
    )
    assert seen == sorted(seen)  # One after the other, though the cluster has room for both.
    oracles = [row for row in report.leaderboard if row.label == "myopic_oracle"]
    assert [row.env_point for row in oracles] == [{"env.rho": 0}, {"env.rho": 1}]
    free, penalised = (row.metrics[REWARD] for row in report.leaderboard if row.label == "popular")
    assert free["mean"] > penalised["mean"]
    assert [run.label for run in report.runs] == ["ddpg env.rho=0", "ddpg env.rho=1"]

    boards = [row["board"] for row in reported("grid", "--json") if row["label"] == "ddpg"]
    assert boards == ["synthetic env.rho=0.0", "synthetic env.rho=1.0"]
    assert f"|  | {boards[0]} | {boards[1]} |" in reported("grid", "--format", "markdown")


def test_a_run_from_other_storage_is_left_alone(run, report, client, storage, tmp_path):
    before = {it.info.run_id for it in live_runs(client)}
    shutil.copytree(storage / NAME / "trials", tmp_path / NAME / "trials")
    for file in tmp_path.rglob("origin.json"):
        file.write_text(file.read_text().replace('attempt": "', 'attempt": "theirs'))
    theirs = run(storage=str(tmp_path), tracking=client.tracking_uri, seeds=[0]).runs
    assert {it.info.run_id for it in live_runs(client)} - {it.run_id for it in theirs} == before


def test_a_deleted_policy_is_not_offered(run, report):
    shutil.rmtree(report.runs[0].policy)
    with pytest.raises(kuaisim.InputError, match=r"missing or damaged\. Delete"):
        run()
    shutil.rmtree(Path(report.runs[0].policy).parent)
    assert run().runs[0].metrics == report.runs[0].metrics


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"resources": {"env_runners": 64}},
            "needs 64 CPUs, and the cluster has 4. Lower resources",
        ),
        ({"resources": {"learners": 64, "gpus_per_learner": 1}}, "needs 64 GPUs"),
        ({"env": {"reward_weights": {"clik": 1}}}, "env: unknown behaviour 'clik'"),
        (
            {"algorithms": {"ddpg": {"reward": {"like": 1}}}},
            "algorithms.ddpg.reward: unknown behaviour 'like'",
        ),
        ({"tracking": "nonsense://here"}, "tracking: MLflow cannot be used"),
    ],
)
def test_what_cannot_run_is_refused(run, changes, message):
    with pytest.raises(kuaisim.InputError, match=message):
        run(name="refused", **changes)


def test_rankers_are_evaluated_beside_the_learners_and_again_once_edited(run, simulator, tmp_path):
    table, function = tmp_path / "my scores.csv", "examples.ranker:second_chance"
    algorithms = {"table": {"algorithm": str(table)}, "function": {"algorithm": function}}
    for sign in (1, -1):
        scores = {"item_id": simulator.item_ids, "score": sign * simulator.item_ids}
        pd.DataFrame(scores).assign(user_id=simulator.user_ids[0]).to_csv(table)
        report = run(name="rankers", algorithms=algorithms)
        assert report.failures == []
        assert [it.reused for it in report.runs] == [False] * 4
        for it in report.runs:
            alone = kuaisim.evaluate(it.policy, simulator, "session", users=256, slate_size=4)
            assert it.metrics == alone.metrics
    assert {row.seeds for row in report.leaderboard} == {1}
