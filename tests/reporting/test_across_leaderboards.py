"""Reports over several scenarios, of runs whose numbers are written here."""

import json
import re

import pandas as pd
import pytest
import scipy.stats

import kuaisim
from kuaisim.platform.storage.layout import Storage
from kuaisim.platform.tracking.mlflow_reader import MlflowReader
from kuaisim.platform.tracking.mlflow_writer import (
    ATTACHED_TAG,
    FIT_TAG,
    NOTE_TAG,
    REQUESTED_AT_TAG,
)
from kuaisim.platform.tracking.tracker import connect
from kuaisim.reporting.formats import document
from kuaisim.reporting.tables import Table, heading
from tests.reporting.test_report import log_run


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """Log an experiment in which `random` earns 0 and `planner` 10."""
    folder = tmp_path_factory.mktemp("runs")
    client = connect(Storage(str(folder)).database_uri)

    def log(name, scenario, rewards, params=None, tags=None, algorithm="ddpg", spread=1):
        experiment = client.create_experiment(name, (folder / name).as_uri())
        shared = {"simulator_checksum": "0123456789", f"env.scenario.{scenario}.name": scenario}
        shared |= params or {}
        for label, values in {"random": [0], "planner": [10], "mine": rewards}.items():
            changes = shared | {"algorithm": algorithm if label == "mine" else label}
            for seed, reward in enumerate(values):
                own = spread if label == "mine" else 1
                log_run(client, experiment, folder, label, seed, reward, changes, tags, own)
        return name

    log.storage, log.client = folder, client
    return log


def mine(log, *names):
    rows = kuaisim.report(list(names), storage=log.storage).attrs["aggregate"]
    return next(row for row in rows if row["label"] == "mine")


pytestmark = pytest.mark.filterwarnings("ignore::kuaisim.core.errors.ResultWarning")


def test_a_seed_is_one_observation_across_the_scenarios(log):
    score = mine(log, log("a", "boredom", [4, 5, 6]), log("b", "clickbait", [4, 5, 6]))["score"]
    expected = scipy.stats.ttest_1samp([0.4, 0.5, 0.6], 0).confidence_interval()
    assert (score["low"], score["high"]) == pytest.approx(expected)


def test_the_mean_across_scenarios_has_the_error_of_the_users_that_they_share(log):
    names = log("k", "boredom", [5, 5], spread=2), log("l", "clickbait", [5, 5], spread=2)
    score = mine(log, *names)["score"]
    expected = scipy.stats.ttest_1samp([0.4, 0.6], 0).confidence_interval()
    assert (score["low"], score["high"]) == pytest.approx(expected)


def test_an_evaluations_note_reaches_every_form_of_the_report(log, tmp_path):
    name = log("m", "boredom", [5])
    reader = MlflowReader(Storage(str(log.storage)).database_uri)
    run = next(run for run in reader.trials(reader.experiment(name)) if run.row_label == "mine")
    log.client.set_tag(run.run_id, f"{NOTE_TAG}01", "Most items shown are fillers.")
    files = [tmp_path / f"report.{suffix}" for suffix in ("md", "tex", "html")]
    with pytest.warns(kuaisim.core.errors.ResultWarning, match="mine: Most items shown"):
        kuaisim.report(name, storage=log.storage, out=files)
    assert all("mine: Most items shown are fillers." in file.read_text() for file in files)
    assert re.search(r"\\caption\{.*mine: Most items", files[1].read_text())


def test_a_scenario_that_was_evaluated_twice_counts_once(log):
    later = log("c", "boredom", [9], tags={REQUESTED_AT_TAG: "2"})
    earlier = log("d", "boredom", [7], {"evaluation.users": "256"}, {REQUESTED_AT_TAG: "1"})
    found = mine(log, later, earlier, log("e", "clickbait", [1]))
    assert (len(found["gap_closed"]), found["score"]["mean"]) == (2, pytest.approx(0.5))


def test_a_label_that_names_two_algorithms_gets_a_note(log):
    names = log("f", "boredom", [9]), log("g", "clickbait", [1], algorithm="a2c")
    with pytest.warns(
        kuaisim.core.errors.ResultWarning, match="mine is a2c on one leaderboard and ddpg"
    ):
        mine(log, *names)


def test_two_fits_at_one_point_of_a_grid_have_different_names(log):
    names = [
        log(it, "boredom", [5], {"simulator_checksum": it * 10}, {FIT_TAG: "fit.seed=1"})
        for it in "hi"
    ]
    assert [it[-8:] for it in mine(log, *names)["gap_closed"]] == ["hhhhhhhh", "iiiiiiii"]


def test_a_baselines_metrics_have_the_names_that_mlflow_gave_the_runs(log, tmp_path):
    reader = MlflowReader(Storage(str(log.storage)).database_uri)
    name = log("j", "boredom", [5], tags={ATTACHED_TAG: "true"})
    run = reader.trials(reader.experiment(name))[0]
    (tmp_path / "references.json").write_text(json.dumps({"popular": {"metric/hits@5": {}}}))
    pd.concat({"popular": pd.DataFrame({"reward": [1]})}).to_parquet(
        tmp_path / "references.parquet"
    )
    log.client.log_artifacts(run.run_id, tmp_path)
    assert list(reader.baseline_scores(run)["popular"].metrics) == ["metric/hits_at_5"]


def test_headings_and_greek_labels_keep_their_words():
    names = ["request/ild", "behaviour/child_rate", "scenario/boredom/bored"]
    assert [*map(heading, names)] == ["ILD", "child rate", "boredom: bored"]
    assert r"$\gamma$=0.9" in document(
        [Table(["", "a"], [["\N{GREEK SMALL LETTER GAMMA}=0.9", "1"]])], "t"
    )
