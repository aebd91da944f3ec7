"""What each release stored opens whole in this one."""

import json
import tarfile
from pathlib import Path

import mlflow
import pytest

import kuaisim
from kuaisim.algorithms.cem import CEM
from kuaisim.core.paths import Location
from kuaisim.envs.base import TaskEnv
from tests.platform.helpers import runs_of
from tests.stored.answers import SWEEP, answers_of, sweep_answers
from tests.stored.interface import interface

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def expected(request, tmp_path):
    """The first two releases' MLflow files are in a second archive."""
    for archive in request.param.parent.glob(request.param.name.replace(".tar.xz", "*xz")):
        with tarfile.open(archive) as tar:
            tar.extractall(tmp_path, filter="data")
    return json.loads((tmp_path / "answers.json").read_text())


def test_simulators_and_policies_answer_as_they_did(expected, tmp_path):
    found = answers_of(tmp_path)
    assert found["policies"] == expected["policies"]
    assert found["trajectories"] == pytest.approx(expected.get("trajectories", {}))
    for name, probabilities in expected["simulators"].items():
        assert found["simulators"][name] == pytest.approx(probabilities, abs=1e-5), name


@pytest.mark.filterwarnings("ignore:The catalogue has only")
@pytest.mark.parametrize(
    ("model", "clicks"), [("recurrent", [840, 2416, 5543]), ("transformer", [891, 2457, 5683])]
)
def test_a_simulator_of_0_1_0_gives_the_clicks_that_it_gave_then(model, clicks, tmp_path):
    with tarfile.open(ARCHIVES[0]) as tar:
        tar.extractall(tmp_path, filter="data")
    simulator = kuaisim.load_simulator(tmp_path / "simulators" / model)
    policies = {"listwise": "random", "session": "popular", "retention": "uniform"}
    found = [
        kuaisim.evaluate(policy, simulator, task, users=64, repeats="allowed").per_user
        for task, policy in policies.items()
    ]
    # Another CPU rounds differently, which can flip a close draw.
    totals = [per_user["behaviour/is_click"].sum() for per_user in found]
    assert totals == pytest.approx(clicks, abs=3)
    comparison = kuaisim.compare("random", "popular", simulator, "listwise")
    assert comparison.verdict == "cannot_judge"
    assert ("from release 0.1.0" in " ".join(comparison.reasons)) == (simulator.log is None)


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
def test_every_documented_name_and_flag_is_still_there(archive):
    released = archive.with_name(archive.name.replace("tar.xz", "txt")).read_text().splitlines()
    assert set(released) - set(interface()) == set()


def test_runs_are_reported_and_deleted_far_from_where_they_were_logged(expected, cli, tmp_path):
    code, out, err = cli("report", "stored", "--json")
    assert code == 0, err
    (row,) = (row for row in json.loads(out)["rows"] if row["label"] == "cem")
    assert row["metrics"]["retention/return_day"]["mean"] == expected["sweep"][-1]
    for run in runs_of(f"sqlite:///{tmp_path}/runs/mlflow.db", "stored"):
        assert Path(Location.of(run.info.artifact_uri).path).is_relative_to(tmp_path)
    code, out, err = cli("delete", "stored", "--yes", "--json")
    assert (code, json.loads(out)["notes"], (tmp_path / "runs/stored").exists()) == (0, [], False)


def test_a_revised_algorithms_stored_trials_are_explained(expected, cli, monkeypatch):
    monkeypatch.setattr(CEM, "revision", CEM.revision + 1)
    default_then = f"algorithms.cem.least_spread={expected.get('least_spread', 0.216)}"
    code, out, err = cli("run", "runs/stored/best.yaml", default_then, "--dry-run")
    assert code == 0, err
    assert "`kuaisim report --all` still shows them" in " ".join((out + err).split())


@pytest.mark.integration
@pytest.mark.every_commit
def test_a_finished_sweep_is_read_and_not_done_again(expected, cli, tmp_path, monkeypatch):
    def results():
        return {path: path.read_bytes() for path in tmp_path.glob("runs/*/trials/*/result.json")}

    before = results()
    # The stored trials have the ids of their revisions, so this stands for code not revised since.
    for kind, revision in zip((TaskEnv, CEM), expected.get("revisions", (1, 1)), strict=True):
        monkeypatch.setattr(kind, "revision", revision)
    then = {
        "gamma": expected.get("gamma", 0.9),
        "least_spread": expected.get("least_spread", 0.216),
    }
    overrides = [f"algorithms.cem.{key}={value}" for key, value in then.items()]
    code, out, err = cli(*SWEEP, *overrides, "--json")
    assert code == 0, err
    assert sweep_answers(json.loads(out)) == expected["sweep"]
    assert results() == before
    runs = runs_of(f"sqlite:///{tmp_path}/runs/mlflow.db", "stored")
    assert len(runs) == len(before)
    policy = Path(Location.of(runs[0].info.artifact_uri).path, "policy")
    assert "kuaisim>=" not in (policy / "requirements.txt").read_text()
    assert mlflow.pyfunc.load_model(str(policy)).get_raw_model().slate_size
