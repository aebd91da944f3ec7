"""In a live process, a result belongs to the code and the data that made it. No Ray is started."""

import importlib
import json
import sys
from pathlib import Path
from types import ModuleType

import pandas as pd
import pytest

import kuaisim
from kuaisim.data.synthetic import SyntheticLog
from tests.helpers import unreported
from tests.platform.helpers import runs_of
from tests.platform.lab import RULE

REWARD = "session/total_reward"
MODEL = """
from kuaisim.simulator.models.recogym import RecoGymModel
class Mine(RecoGymModel): ...
"""
RANKER = """
import pandas as pd
from edited_helper import SIGN

def read():
    table = pd.read_csv("scores.csv")
    return table["item_id"][(1 * SIGN * table["score"]).argsort()].tolist()[::-1]

AT_IMPORT = read()

def at_import(requests):
    return [AT_IMPORT[: requests.slate_size]] * len(requests.user_ids)

def at_call(requests):
    return [read()[: requests.slate_size]] * len(requests.user_ids)
"""


@pytest.fixture
def project(lab, simulator, monkeypatch):
    """It returns the function that writes the table of scores."""

    def write_scores(sign):
        scores = sign * simulator.catalogue.item_counts.numpy()
        pd.DataFrame({"item_id": simulator.item_ids, "score": scores}).to_csv("scores.csv")

    monkeypatch.syspath_prepend(Path.cwd())
    write_scores(1)
    Path("edited_ranker.py").write_text(RANKER)
    Path("edited_helper.py").write_text("SIGN = 1")
    importlib.invalidate_caches()
    yield write_scores
    for name in [name for name in sys.modules if name.startswith("edited_")]:
        del sys.modules[name]


def reward_of(ranker, **keys):
    runs = kuaisim.run("e.yaml", algorithms={"mine": {"algorithm": ranker}}, **keys).runs
    (reward,) = set(runs[REWARD])
    return reward


def reported():
    return kuaisim.report("e").set_index("label")[REWARD]["mine"]


@pytest.mark.parametrize(
    ("function", "edited"),
    [("at_import", "module"), ("at_import", "helper"), ("at_import", "data"), ("at_call", "data")],
)
def test_a_rankers_result_follows_an_edit_everywhere(project, lab, simulator, function, edited):
    name = f"edited_ranker:{function}"
    before = reward_of(name)
    if edited == "module":
        Path("edited_ranker.py").write_text(RANKER.replace("(1 *", "(-1 *"))
    elif edited == "helper":
        Path("edited_helper.py").write_text("SIGN = -1")
    else:
        project(-1)
    after = reward_of(name)

    order = simulator.item_ids[pd.Series(-simulator.catalogue.item_counts.numpy()).argsort()][::-1]
    Path("edited_plain.py").write_text(
        f"def rank(requests): return [{order.tolist()}] * len(requests.user_ids)"
    )
    importlib.invalidate_caches()
    expected = kuaisim.evaluate("edited_plain:rank", simulator, "session", users=8)
    assert reported() == after == expected.metrics[REWARD]["mean"] != before
    stored = [json.loads(file.read_text()) for file in Path("runs/e/trials").glob("*/result.json")]
    in_storage = {result["metrics"][REWARD]["mean"] for result in stored}
    in_mlflow = {run.data.metrics[f"final/{REWARD}"] for run in runs_of(lab.uri, "e")}
    assert in_storage == in_mlflow == ({after} if edited == "data" else {before, after})


@pytest.mark.parametrize("cause", ["nothing", "data", "rerun"])
def test_a_failed_evaluation_keeps_the_earlier_result_and_does_not_show_it(
    project, lab, monkeypatch, cause
):
    def stored():
        runs = [(run.info.run_id, run.info.status) for run in runs_of(lab.uri, "e")]
        return runs, {file: file.read_text() for file in Path("runs/e").rglob("result.json")}

    def fail(policy, *arguments, **options):
        if policy == name:
            raise ConnectionError("the service is down")
        return kuaisim.evaluate(policy, *arguments, **options)

    name = "edited_ranker:at_call"
    reward, before = reward_of(name), stored()
    if cause == "data":
        project(-1)
    with monkeypatch.context() as patch:  # The ranker passes the first check, and fails later.
        patch.setattr("kuaisim.platform.execution.driver.evaluate", fail)
        with pytest.raises(RuntimeError, match=r"service is down.*earlier result is kept"):
            reward_of(name, rerun=cause == "rerun")
    assert (stored(), reported()) == (before, reward)
    assert (reward_of(name) == reward) == (cause != "data")
    assert not list(Path("runs/e").rglob("error.txt"))


def test_a_report_leaves_out_the_runs_on_earlier_data(project):
    name = "edited_ranker:at_call"
    kuaisim.run("e.yaml", algorithms={"mine": {"algorithm": name}, "popular": None})
    kuaisim.run("e.yaml", algorithms={"other": {"algorithm": "edited_ranker:at_import"}})
    project(-1)
    after = reward_of(name, seeds=[1])
    with pytest.warns(UserWarning, match=r"2 run\(s\) of e are left out"):
        table = kuaisim.report("e").set_index("label")
    assert (table[REWARD]["mine"], "other" in table.index) == (after, False)


def test_a_report_shows_a_rankers_latest_score_even_if_the_cause_is_unseen(project):
    name = "edited_ranker:at_import"
    before = reward_of(name)
    sys.modules["edited_ranker"].AT_IMPORT.reverse()
    assert reward_of(name, seeds=[1]) == reported() != before


def test_evaluate_and_compare_run_a_rankers_latest_source(project, simulator):
    def scores():
        name, given = "edited_ranker:at_import", (simulator, "session")
        compared = kuaisim.compare("random", name, *given, users=8, refits=0)
        return kuaisim.evaluate(name, *given, users=8).metrics[REWARD], compared.b[REWARD]

    before = scores()
    Path("edited_helper.py").write_text("SIGN = -1")
    after = scores()
    assert before[0] == before[1] != after[0] == after[1]


def test_a_ranker_is_evaluated_once_a_run_and_an_equal_result_keeps_its_run(project, lab):
    counting = "def counted(requests):\n    CALLS.append(1)\n    return at_import(requests)\n"
    Path("edited_ranker.py").write_text(f"{RANKER}\nCALLS = []\n{counting}")
    given, calls = "algorithms={mine: {algorithm: 'edited_ranker:counted'}}", []
    for seeds in ("[0]", "[0,1,2]"):
        runs = lab.run(given, f"seeds={seeds}")["runs"]
        calls.append((len(sys.modules["edited_ranker"].CALLS), runs[0]["run_id"]))
        assert not any(run["reused"] for run in runs)
    assert calls[1] == (2 * calls[0][0], calls[0][1])
    assert not lab.run(given, "--dry-run")["trials"][0]["finished"]


def test_a_scripts_ranker_follows_its_data(project, lab, monkeypatch):
    main = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", main)
    calling = "import kuaisim\ndef run(**keys): return kuaisim.run('e.yaml', **keys)\n"
    exec(RANKER + calling, vars(main))
    rewards = set()
    for sign in (1, -1):
        project(sign)
        rewards |= set(main.run(algorithms={"mine": {"algorithm": main.at_call}}).runs[REWARD])
    (file,) = Path("runs/e/trials").rglob("files.json")
    assert (len(rewards), list(json.loads(file.read_text())["files"])) == (2, ["scores.csv"])


def test_an_edited_response_model_makes_new_trials(project, dataset):
    Path("edited_model.py").write_text(MODEL)
    importlib.invalidate_caches()
    unreported(dataset, model="edited_model:Mine", settings={"epochs": 1}).save("sim")
    trials = []
    for text in (MODEL, MODEL + "# An edit.", MODEL):
        Path("edited_model.py").write_text(text)
        trials.append(kuaisim.run("e.yaml", simulator="sim").runs["trial"][0])
    assert trials[0] == trials[2] != trials[1]


def test_a_kept_fit_is_redone_when_its_models_data_has_changed(project, lab):
    Path("edited_model.py").write_text(f"open('prior.txt').close()\n{MODEL}")
    SyntheticLog(users=60, items=120).write(Path("log"))
    importlib.invalidate_caches()
    fit = "fit={model: 'edited_model:Mine', settings: {epochs: 1}, min_interactions: 1}"
    fitted = []
    for prior in ("a", "a", "b"):
        Path("prior.txt").write_text(prior)
        lab.run("data=log", fit, "env.repeats=allowed")
        fitted.append("Fitting" in lab.err)
    assert fitted == [True, False, True]


def test_a_rule_follows_its_source_and_its_data(project):
    def depth():
        return kuaisim.run("e.yaml", env={"leave": "edited_rule:Rule"}).runs["session/depth"][0]

    Path("edited_rule.py").write_text(RULE.format(depth=3))
    importlib.invalidate_caches()
    assert depth() == 3
    reading = "from pathlib import Path\nDEPTH = int(Path('depth.txt').read_text())"
    Path("edited_rule.py").write_text(reading + RULE.format(depth="DEPTH"))
    for number in (4, 5):
        Path("depth.txt").write_text(str(number))
        assert depth() == number
        assert set(kuaisim.report("e")["session/depth"]) == {number}
