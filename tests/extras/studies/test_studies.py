"""The studies of KuaiRec and of simulators from the command line, on a real Ray and MLflow."""

import json
from pathlib import Path

import pytest
from mlflow import MlflowClient

from kuaisim.extras.studies.kuairec.dialogue import Method
from kuaisim.extras.studies.simulators.findings import RankAgreement
from tests.extras.studies.labels import write
from tests.platform.helpers import runs_of

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("shared_ray")]


def database():
    return f"sqlite:///{Path.cwd()}/out/mlflow.db"


class Broken(Method):
    def scores(self, dialogues):
        return 1 / 0


@pytest.fixture
def study(cli):
    def study(*arguments, code=0):
        ended, out, err = cli(
            "study", *arguments, "resources.max_concurrent=1", "--out", "out", "--json"
        )
        assert ended == code, err
        return json.loads(out), err

    return study


def test_kuairec_resumes_takes_an_own_method_and_reports_a_broken_one(study, tmp_path):
    small = ["methods=[random,popularity]", "densities=[0.2]", "repeats=2", "dialogues=200"]
    command = ["kuairec", write(tmp_path / "KuaiRec"), *small]
    first, _ = study(*command)
    assert (first["cells"], first["reused"], len(first["rows"])) == (12, 0, 2 * 2 * 3 * 2 * 3)
    assert {row["imputation"] for row in first["rows"]} == {None, "mf", "exposure_mf"}
    assert all(row["turns_low"] <= row["turns"] <= row["turns_high"] for row in first["rows"])
    sparse = [
        ranking
        for ranking in first["rankings"]
        if (ranking["setting"], ranking["density"]) == ("multi", 0.2)
    ]
    assert sparse[0]["turns_error"]["mean"] > 1 > abs(sparse[1]["turns_error"]["mean"])

    runs = {run.info.run_name: run.info.run_id for run in runs_of(database(), "kuairec")}
    assert set(runs) == {"random", "popularity", "summary"}
    curve = MlflowClient(database()).get_metric_history(runs["random"], "single turns/uniform mf")
    expected = {"method": "random", "setting": "single", "exposure": "uniform", "imputation": "mf"}
    assert {point.step / 100: point.value for point in curve} == {
        row["density"]: row["turns"] for row in first["rows"] if expected.items() <= row.items()
    }
    assert "Fully observed" in Path(first["page"]).read_text()

    for cell in list(Path("out/kuairec/cells").iterdir())[:5]:  # As an interruption leaves it.
        cell.unlink()
    again, _ = study(*command)
    assert (again["reused"], again["rows"]) == (7, first["rows"])
    assert {run.info.run_id for run in runs_of(database(), "kuairec")} == set(runs.values())

    more, err = study(*command, "--method", "examples.method:OneQuestion")
    assert (more["cells"], more["reused"], "Training random" in err) == (24, 12, False)
    assert [row for row in more["rows"] if ":" not in row["method"]] == first["rows"]

    _, err = study(*command, "--method", "tests.extras.studies.test_studies:Broken", code=1)
    assert "and 11 more: ZeroDivisionError" in err


def test_the_simulators_are_judged_against_both_truths_and_nothing_is_done_twice(study, tmp_path):
    small = ["models=[recurrent]", "user_steps=4096", "evaluation.users=256", "kuairec_density=0.5"]
    small += ["synthetic={users: 1000, items: 200}", "--kuairec", write(tmp_path / "KuaiRec")]
    found, _ = study("simulators", *small)
    trust, again = found["synthetic"]["trust"]
    assert min(trust["tau"], again["tau"]) > 0.7
    assert again["mean_error"] > 0
    for world in ("synthetic", "kuairec"):
        true, said = (found[world]["rewards"][judge] for judge in ("truth", "recurrent"))
        assert len(true) == 9
        assert true["worst_rate"] < true["random"] < true["best_rate"]
        (model,) = found[world]["models"]
        assert said["ddpg in recurrent"] == model["ddpg"]["session/total_reward"]["mean"]

    runs = {
        run.info.run_id: run.data.tags["stage"] for run in runs_of(database(), "simulators-study")
    }
    assert sorted(runs.values()) == ["fit", "fit", "run", "run", "study"]
    assert study("simulators", *small) == (found, "")
    assert {run.info.run_id for run in runs_of(database(), "simulators-study")} == set(runs)


def test_regret_is_what_the_simulators_winner_loses_in_the_truth():
    trust = RankAgreement.of(
        "m", {"a": 1, "b": 2, "ddpg in m": 9}, {"a": 2, "b": 5, "ddpg in m": 4}
    )
    assert (trust.winner, trust.regret, trust.mean_error) == ("ddpg in m", 1, 3)
    assert (trust.tau, trust.tau_of_rules) == pytest.approx((1 / 3, 1))


def test_a_near_tie_does_not_count_against_the_tau_of_clear_pairs():
    trust = RankAgreement.of("m", {"a": 1, "b": 3, "c": 2}, {"a": 50, "b": 100, "c": 100.5})
    assert (trust.tau, trust.tau_of_clear_pairs) == pytest.approx((1 / 3, 1))
