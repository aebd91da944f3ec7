"""`kuaisim benchmark`, on a tiny benchmark of a synthetic log that is published here."""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import yaml

import kuaisim
from kuaisim.cli.progress import TrialProgress
from kuaisim.core.errors import InputError
from kuaisim.data.synthetic import SyntheticLog
from kuaisim.extras.benchmark.results import Published
from kuaisim.extras.benchmark.run import publish
from kuaisim.extras.benchmark.settings import (
    conditions,
    default_folder,
    experiments_of,
    load_settings,
)
from kuaisim.platform.cluster import connect
from tests.reporting.test_figures import texts
from tests.test_reference import generate

ROOT = Path(__file__).parents[2]
SMALL = {"users": 16, "batch_size": 16, "warmup": 0}
LEARNERS = {"cf": SMALL | {"lr": 0.01}, "tuned": {"algorithm": "cf", "init": "cf", **SMALL}}
SETTINGS = {
    "listwise": {"task": "listwise", "algorithms": {"best_rate": {}}},
    "boredom": {"task": "session", "env": {"scenario": "boredom"}, "algorithms": LEARNERS},
    "clickbait": {"task": "session", "env": {"scenario": "clickbait"}, "algorithms": LEARNERS},
    "elsewhere": {"task": "listwise", "algorithms": {"best_rate": {}}},
    "retention": {"task": "retention", "algorithms": {"uniform": {}}},
}
LOCAL = "resources.backend=local"

pytestmark = pytest.mark.filterwarnings("ignore::kuaisim.core.errors.ResultWarning")


@pytest.fixture(scope="module")
def home(tmp_path_factory, simulator_folder, recurrent, empty_database):
    """A folder with the settings, their published rows, and the storage of those rows' runs."""
    home = tmp_path_factory.mktemp("benchmark")
    (home / "runs").mkdir()
    shutil.copy(empty_database, home / "runs/mlflow.db")
    for name, values in SETTINGS.items():
        shared = {"name": name, "simulator": str(simulator_folder), "seeds": [0, 1]}
        shared |= {"user_steps": 64, "evaluation": {"users": 32}}
        if name == "elsewhere":
            recurrent.save(home / "other")
            shared["evaluation"]["simulator"] = str(home / "other")
        (home / f"{name}.yaml").write_text(yaml.safe_dump(shared | values))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["", "--folder", str(home), f"storage={home / 'runs'}", LOCAL])
        runpy.run_path(str(ROOT / "benchmarks/publish.py"), run_name="__main__")
    return home


@pytest.fixture
def benchmark(lab, home):
    """Run the command with empty storage, as someone else would."""

    def benchmark(*arguments, code=0, folder=home):
        return lab.json("benchmark", *arguments, "--folder", folder, code=code)["tasks"]

    return benchmark


@pytest.fixture
def copy(home):
    return Path(shutil.copytree(home, "copy", ignore=shutil.ignore_patterns("runs")))


def by_name(task):
    return {row["name"]: row for row in task["rows"]}


def without_seconds(row):
    return {name: result | {"seconds": 0} for name, result in row["results"].items()}


def test_with_no_algorithm_it_prints_the_published_rows_and_runs_nothing(benchmark):
    tasks = benchmark()
    assert list(tasks) == ["listwise", "session", "retention"]
    rows = by_name(tasks["session"])
    assert [rows[name]["aggregate"]["mean"] for name in ("random", "planner")] == [0, 1]
    gaps = [result["gap_closed"] for result in rows["cf"]["results"].values()]
    assert rows["cf"]["aggregate"]["mean"] == pytest.approx(sum(gaps) / 2)
    assert rows["cf"]["results"]["boredom"]["seconds"] is not None
    assert rows["planner"]["results"]["boredom"]["seconds"] is None
    assert tasks["listwise"]["settings"] == ["listwise", "elsewhere"]
    assert tasks["listwise"]["aggregated"] == ["listwise"]
    assert {row["aggregate"] for row in tasks["retention"]["rows"]} == {None}
    assert [path.name for path in Path("runs").iterdir()] == ["mlflow.db"]


def test_a_published_label_is_reproduced_with_its_start_and_agrees_with_report(benchmark, lab):
    tasks = benchmark("tuned", LOCAL)
    assert list(tasks) == ["session"]
    rows = by_name(tasks["session"])
    mine, published = rows["tuned (yours)"], rows["tuned"]
    assert (mine["published"], mine["comparable"]) == (False, True)
    assert without_seconds(mine) == without_seconds(published)
    assert mine["aggregate"] == published["aggregate"]
    reported = lab.json("report", "boredom", "clickbait")["aggregate"]
    score = next(row["score"] for row in reported if row["label"] == "tuned")
    assert score == pytest.approx(mine["aggregate"])
    assert benchmark("tuned", LOCAL) == tasks  # Even the seconds are the same, so nothing trained.


def test_a_plug_in_gets_its_settings_and_no_published_learner_is_trained(benchmark, lab):
    lab.write("agent", "from kuaisim.algorithms.cf import CF\nclass Mine(CF): pass")
    given = [
        f"--set={key}={value}" for key, value in {"session.lr": 0.5, "lr": 0.1, **SMALL}.items()
    ]
    tasks = benchmark("agent:Mine", LOCAL, "--only", "listwise,boredom", *given)
    results = [json.loads(file.read_text()) for file in Path("runs").glob("*/trials/*/result.json")]
    trials = [result["trial"] for result in results]
    assert {(each["task"], each["algorithm"], each["settings"]["lr"]) for each in trials} == {
        ("listwise", "agent:Mine", 0.1),
        ("session", "agent:Mine", 0.5),
    }
    assert by_name(tasks["listwise"])["Mine"]["aggregate"]
    assert by_name(tasks["session"])["Mine"]["aggregate"] is None
    assert "The task's aggregate needs clickbait too." in tasks["session"]["notes"][0]


def test_a_failed_seed_leaves_no_result_and_no_aggregate(benchmark, lab):
    source = """from pathlib import Path
from kuaisim.algorithms.cf import CF
class Mine(CF):
    def update(self, *arguments):
        if any(Path("runs/clickbait/trials").rglob("result.json")):
            raise ValueError("no more")
        return super().update(*arguments)
"""
    lab.write("agent", source)
    given = [f"--set={key}={value}" for key, value in SMALL.items()]
    tasks = benchmark("agent:Mine", LOCAL, "--task", "session", *given, code=1)
    mine = by_name(tasks["session"])["Mine"]
    assert (list(mine["results"]), mine["aggregate"]) == (["boredom"], None)
    assert tasks["session"]["settings"] == ["boredom"]
    assert "Failed: clickbait: Mine seed" in lab.err


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ("user_steps=32", "user_steps is 32, not 64"),
        ("seeds=[5]", "seeds is [5], not [0, 1]"),
        ("env.slate_size=3", "env.slate_size is 3, not "),
        ("evaluation.users=16", "evaluation.users is 16, not 32"),
    ],
)
def test_an_override_of_a_setting_is_marked_in_every_format(benchmark, override, reason):
    files = [Path(f"out.{suffix}") for suffix in ("tex", "md", "html", "csv")]
    benchmark("popular", override, "--only", "listwise", *(f"--out={file}" for file in files))
    for file in files[:3]:
        text = file.read_text().replace("\\", "").replace("{", "").replace("}", "")
        assert "popular (yours) (not comparable)" in text
        assert f"On listwise, {reason}" in text
        assert "the references do not match" not in text
    table = pd.read_csv("out.csv")
    assert table.loc[~table["comparable"], "name"].tolist() == ["popular (yours)"]


def test_an_override_that_changes_no_score_is_comparable(benchmark):
    tasks = benchmark("popular", "evaluation.every=16", "seeds=[1,0]", "user=me", "--only=listwise")
    assert by_name(tasks["listwise"])["popular (yours)"]["comparable"]


def test_training_outside_the_budget_is_not_comparable(benchmark, lab, simulator):
    def warnings(*arguments):
        notes = benchmark(*arguments, LOCAL, "--only=boredom")["session"]["notes"]
        assert notes[0].endswith("is not comparable with the published rows.")
        return notes[1]

    lab.write("agent", "from kuaisim.algorithms.cf import CF\nclass Mine(CF): pass")
    assert "starts from cf, whose user-steps" in warnings("agent:Mine", "--set=init=cf")
    kuaisim.export("best_rate", simulator, "session").save("saved")
    assert "it is a saved policy" in warnings("saved")
    kuaisim.collect("best_rate", simulator, "session", "collected", episodes=32, epsilon=0.5)
    assert "collected trajectories" in warnings("bc", "--set=data=collected", "--set=batch_size=16")


def test_part_of_a_task_is_ranked_and_drawn_on_that_part_and_says_so(benchmark):
    files = [f"--out=out.{suffix}" for suffix in ("svg", "tex", "csv")]
    rows = benchmark("best_rate", "--only=clickbait", *files)["session"]["rows"]
    means = [row["results"]["clickbait"]["mean"] for row in rows]
    assert means == sorted(means, reverse=True)
    assert rows[-1]["name"] != "best_rate (yours)"
    drawn = {*texts(Path("out.svg").read_bytes())}
    assert {"best_rate (yours)", "clickbait", "Session task, on these settings only"} <= drawn
    assert "no score" not in drawn
    table = Path("out.tex").read_text()
    assert "\n & clickbait \\\\\n" in table
    assert "These results are of clickbait only. The task's aggregate needs boredom too." in table
    assert r"in bold, leaving out myopic\_oracle and planner." in table
    assert set(pd.read_csv("out.csv")["setting"]) == {"clickbait"}


def test_several_settings_without_the_aggregate_are_ranked_by_their_mean_gap_closed(benchmark):
    shown = benchmark("--only=cold_start,cold_start_real", folder=default_folder())["listwise"]
    sums = [
        sum(row["results"][name]["gap_closed"] for name in shown["settings"])
        for row in shown["rows"]
    ]
    assert (len(shown["settings"]), sums) == (2, sorted(sums, reverse=True))


def test_a_warning_about_the_users_own_policy_is_kept(benchmark):
    Path("short.csv").write_text("item_id,score\n1,1\n2,0.5\n")
    notes = benchmark("short.csv", "--only", "listwise")["listwise"]["notes"]
    assert notes[0].startswith("short.csv on listwise: ")


def test_an_override_need_suit_only_the_settings_that_run(benchmark):
    assert list(benchmark("planner", "env.leave=probabilistic")) == ["session"]


def test_other_data_is_not_comparable_and_is_not_published(benchmark):
    SyntheticLog(users=400, items=100, days=40).write(Path("log"))
    data = "kuairand-pure=log"
    Path("own").mkdir()
    values = {
        "name": "cold",
        "data": "kuairand-pure",
        "fit": {"subset": "kuairand-v1"},
        "task": "listwise",
    }
    values |= {"algorithms": {"popular": {}}, "user_steps": 1, "evaluation": {"users": 8}}
    Path("own/cold.yaml").write_text(yaml.safe_dump(values))
    task = benchmark("popular", "--data", data, folder="own")["listwise"]
    assert not by_name(task)["popular"]["comparable"]
    assert task["notes"][1].startswith("On cold, the simulator has ")
    with pytest.raises(InputError, match=r"nothing was published\.\ncold: The simulator has"):
        publish(load_settings(Path("own"), data=[data]), TrialProgress)


def test_references_that_score_otherwise_here_are_named(benchmark, copy):
    published = Published.read(copy)
    result = next(row for row in published.rows if row.label == "random").results["listwise"]
    result.mean, result.low, result.high = result.mean + 1, result.low + 1, result.high + 1
    published.write(copy)
    task = benchmark("popular", "--only", "listwise", folder=copy)["listwise"]
    assert not by_name(task)["popular (yours)"]["comparable"]
    assert "do not match the published ones (random scores" in " ".join(task["notes"])


def test_without_published_rows_it_says_so_and_shows_the_local_references(cli, benchmark, copy):
    (copy / "published.json").unlink()
    assert cli("benchmark", "--folder", copy)[:2] == (
        0,
        "There are no published rows for this benchmark.\n",
    )
    rows = by_name(benchmark("popular", "--task", "session", folder=copy)["session"])
    assert {"random", "planner", "popular"} <= rows.keys()
    assert rows["popular"]["aggregate"]
    assert not any(row["published"] for row in rows.values())


def test_a_new_name_stays_text_in_every_format(benchmark):
    name = "=<b>C&F</b> 5% $x_1$"
    files = [f"--out=out.{suffix}" for suffix in ("tex", "html", "csv", "svg")]
    benchmark("--rename", f"cf={name}", "--rename", "planner=Planner", *files)
    assert "&lt;b&gt;C&amp;F&lt;/b&gt;" in Path("out.html").read_text()
    assert f"'{name}" in set(pd.read_csv("out.csv")["name"])
    assert name in texts(Path("out.svg").read_bytes())
    assert r"C\&F\textless{}/b\textgreater{} 5\% \$x\_1\$ & " in Path("out.tex").read_text()
    assert r"to Planner (100\%)" in Path("out.tex").read_text()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_the_latex_compiles_and_fits_the_page(benchmark):
    benchmark("--out", "tables.tex", "--rename", f"tuned={'a long name ' * 6}")
    start = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    Path("paper.tex").write_text(start + r"\input{tables}\end{document}")
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], capture_output=True)
    assert (done.returncode, b"Overfull" in done.stdout) == (0, False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("slot_pop", "Did you mean 'slot_ppo'?"),
        ("storage=runs", "name the algorithm first"),
        ("cf --only bordom", "Did you mean 'boredom'?"),
        ("cem --task session", "cem supports none of these settings: boredom, clickbait."),
        ("cf --set rate=1", "unknown key 'rate'"),
        ("cf --set lr={grid:[1,2]}", "lr"),
        ("cf algorithms.cf.lr=1", "with --set"),
        ("cf --data somewhere", "write NAME=FOLDER"),
        ("cf --rename fc=CF", "unknown row to rename 'fc'"),
        ("cf --rename cf=random", "would both be called 'random'"),
        ("cf --out table.doc", "names no format"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(lab, home, arguments, message):
    code, _, error = lab.cli("benchmark", *arguments.split(), "--folder", home)
    assert (code, message in error) == (2, True), error
    assert [path.name for path in Path("runs").iterdir()] == ["mlflow.db"]


def test_a_data_set_is_read_from_the_given_folder(tmp_path, log_folder):
    for name, data in {"a": "kuairand-pure", "b": "ml-1m"}.items():
        values = {"name": name, "data": data, "task": "session", "algorithms": {"cf": {}}}
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(values))
    settings = load_settings(tmp_path, data=[f"kuairand-pure={log_folder}"])
    assert [setting.experiment.data for setting in settings] == [str(log_folder), "ml-1m"]


def test_one_folder_may_hold_both_data_sets_if_each_is_said_to_be_there(tmp_path):
    data = [f"{name}={tmp_path}" for name in ("kuairand-pure", "jester")]
    settings = load_settings(default_folder(), data=data)
    assert {"listwise", "cold_start"} <= experiments_of("cf", (), settings, settings).keys()
    settings = load_settings(default_folder(), [f"data={tmp_path}"])
    with pytest.raises(InputError, match="--data NAME=FOLDER"):
        experiments_of("cf", (), settings, settings)


def test_the_docs_page_has_the_published_numbers(home):
    page = "\n".join(generate.benchmark.page(home))
    row = next(row for row in Published.read(home).rows if row.label == "tuned")
    assert f"| tuned | {row.results['boredom'].mean:.2f} ± " in page
    assert f" {row.aggregate['mean']:.1%} ± " in page


def test_kuaisims_published_rows_are_of_its_present_settings():
    published = Published.read(default_folder())
    if published is None:
        pytest.skip("there are no published rows")
    settings = load_settings(default_folder())
    assert {name: each.conditions for name, each in published.settings.items()} == {
        setting.name: conditions(setting.defined) for setting in settings
    }, "Run `python benchmarks/publish.py`."


@pytest.mark.integration
def test_ray_starts_once_for_all_the_settings(no_ray, benchmark, monkeypatch):
    starts, start = [], connect.ray.init
    monkeypatch.setattr(connect.ray, "init", lambda *a, **k: starts.append(start(*a, **k)))
    rows = by_name(benchmark("cf", "resources.backend=ray", "--task", "session")["session"])
    assert (len(starts), connect.ray.is_initialized()) == (1, False)
    assert without_seconds(rows["cf (yours)"]) == without_seconds(rows["cf"])
