"""Whole reports, of runs whose numbers are written here."""

import io
import json
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest
import scipy.stats
from mlflow.entities import Metric, Param

import kuaisim
from kuaisim.envs.session import SessionSettings
from kuaisim.platform.storage.layout import Storage
from kuaisim.platform.tracking.mlflow_reader import LoggedRun
from kuaisim.platform.tracking.mlflow_writer import FIT_TAG, TRIAL_TAG
from kuaisim.platform.tracking.tracker import connect
from kuaisim.reporting.columns import best_of
from kuaisim.reporting.styles import row_styles
from kuaisim.reporting.titles import title
from tests.reporting.test_figures import texts

REWARD = "session/total_reward"
REWARDS = {"myopic_oracle": [10], "ddpg": [7, 8, 9], "cql": [5.5, 6, 6.2], "random": [2]}
ENDS = {"": 0, "_low": -0.001, "_high": 0.001}
TAGS = {"simulator": "log", "model": "posterior", "stage": "run", TRIAL_TAG: "0"}
PARAMS = {f"env.{key}": str(it) for key, it in SessionSettings().model_dump().items()}
PARAMS |= {"task": "session", "user_steps": "100", "evaluation.users": "2048"}


def log_run(client, experiment, folder, label, seed, reward, changes, tags=None, spread=1):
    learns = label not in ("random", "myopic_oracle", "planner")
    tags = TAGS | {"label": label, "learns": str(learns).lower()} | (tags or {})
    run_id = client.create_run(experiment, tags=tags).info.run_id
    params = PARAMS | {"algorithm": label, "seed": str(seed)} | changes
    params |= {"execution.data": "rows"} if label == "cql" else {}
    finals = {REWARD: reward, "session/depth": 20 - reward, "request/avg_l_reward": reward / 10}
    metrics = [
        Metric(key, value, 0, step)
        for name, mean in finals.items()
        for key, value, step in [(name, 0, 0), (name, mean, 100)]
        + [(f"final/{name}{end}", mean + half, 100) for end, half in ENDS.items()]
    ]
    client.log_batch(run_id, metrics, [Param(*it) for it in params.items()])
    users = {"user_id": [0, 1], "sessions": 1, "requests": 10}
    users["reward"] = [reward - spread, reward + spread]
    pd.DataFrame(users).to_parquet(folder / "100.parquet")
    client.log_artifact(run_id, folder / "100.parquet", "evaluations")
    return run_id


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    client = connect(Storage(str(folder)).database_uri)
    for name, labels, changes in [
        ("main", REWARDS, {}),
        ("small", ["ddpg", "random"], {"env.slate_size": "4"}),
        ("refitted", ["random"], {"simulator_checksum": "abcdef0123"}),
    ]:
        experiment = client.create_experiment(name, (folder / name).as_uri())
        for label in labels:
            for seed, reward in enumerate(REWARDS[label]):
                changed = {"simulator_checksum": "0123456789"} | changes
                log_run(client, experiment, folder, label, seed, reward, changed)
    return folder


@pytest.fixture
def report(cli, storage):
    def report(*arguments):
        code, out, err = cli("report", *arguments, "--storage", storage)
        assert code == 0, err
        return out

    return report


def test_the_column_is_called_significant_and_its_key_is_real(report):
    assert "| vs leader | significant | gap closed |" in report("main", "--format", "markdown")
    rows = json.loads(report("main", "--json"))["rows"]
    assert [(row["real"], row["p_holm"]) for row in rows[1:3]] == [(None, None), (True, None)]
    assert report("main", "--format", "csv").startswith(
        "board,task,preset,label,algorithm,seeds,rank,gap_closed,real,vs_leader,"
    )


def test_a_baseline_gives_the_same_p_values_in_python_and_in_csv(report, storage):
    table = kuaisim.report("main", storage=storage, baseline="random").set_index("label")
    p_value = scipy.stats.ttest_1samp(REWARDS["cql"], 2).pvalue
    assert table.loc["cql", ["vs_baseline", "p_value", "p_holm"]].tolist() == pytest.approx(
        [3.9, p_value, 3 * p_value]
    )
    written = pd.read_csv(io.StringIO(report("main", "--baseline", "random", "--format", "csv")))
    assert written["p_holm"].tolist() == pytest.approx(table["p_holm"].tolist(), nan_ok=True)


def test_a_leaderboard_without_the_baseline_keeps_its_leader_and_says_so(report):
    text = report("main", "small", "--baseline", "cql", "--format", "markdown")
    assert (text.count("| vs cql | p (Holm) |"), text.count("| vs leader |")) == (2, 2)
    assert "log, session task, with slates of 4 items has no row cql" in text
    assert "|  | main | small |" in text


def test_latex_has_the_chosen_columns_the_best_in_bold_and_a_label(report):
    options = "--columns total_reward,depth --columns difference,p --baseline ddpg --format latex"
    text = report("main", *options.split(), "--latex-label", "tab:main")
    assert (text.count(r"\label"), r"\label{tab:main}" in text) == (1, True)
    assert "Holm's correction for 3 comparisons" in text
    assert [line.removesuffix(r" \\") for line in text.splitlines() if " & " in line] == [
        " & total reward & depth & vs ddpg & p (Holm)",
        r"myopic\_oracle & 10.00 $\pm$ 0.00 & 10.00 $\pm$ 0.00 & +2.00 $\pm$ 2.48 & 0.074",
        r"ddpg & \textbf{8.00 $\pm$ 2.48} & 12.00 $\pm$ 2.48 & baseline & ",
        r"cql (offline) & 5.90 $\pm$ 0.90 & 14.10 $\pm$ 0.90 & $-$2.10 $\pm$ 1.63 & 0.062",
        r"random & 2.00 $\pm$ 0.00 & \textbf{18.00 $\pm$ 0.00} & $-$6.00 $\pm$ 2.48 & 0.027",
    ]


@pytest.fixture
def two_in_one(tmp_path):
    """The storage of one experiment with two leaderboards, in which `adaptive` beats `ddpg`."""
    client = connect(Storage(str(tmp_path)).database_uri)
    experiment = client.create_experiment("both", (tmp_path / "both").as_uri())
    for size in ("4", "6"):
        for label, reward in {"adaptive": 9, "ddpg": 7, "random": 2}.items():
            changes = {"simulator_checksum": "0123456789", "env.slate_size": size}
            log_run(client, experiment, tmp_path, label, 0, reward, changes)
    return tmp_path


def test_the_notes_name_the_rows_that_are_set_aside_and_no_others(two_in_one, report):
    kuaisim.report("both", storage=two_in_one, out=["t.tex"], rename={"adaptive": "Bayes"})
    text = Path("t.tex").read_text()
    assert "The leader is the best row other than Bayes." in text
    assert text.count("in bold, leaving out Bayes.") == text.count("in bold") > 2
    text = report("small", "--format", "latex")
    assert ("The leader is the best row." in text, "leaving out" in text) == (True, False)


def test_the_panels_of_one_experiment_are_titled_by_what_differs(two_in_one, tmp_path):
    kuaisim.report("both", storage=two_in_one, out=tmp_path / "c.svg")
    assert {"base case", "slates of 4 items"} <= {*texts((tmp_path / "c.svg").read_bytes())}


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
@pytest.mark.parametrize(
    ("columns", "kind"),
    [("total_reward,p", "table"), ("total_reward,difference,p,gap_closed", "table*")],
)
def test_a_table_spans_a_two_column_page_only_if_it_must(report, columns, kind):
    report("main", "--baseline", "random", "--columns", columns, "--out", "t.tex")
    assert rf"\begin{{{kind}}}" in Path("t.tex").read_text()
    start = r"\documentclass[twocolumn]{article}\usepackage{booktabs}\begin{document}"
    Path("paper.tex").write_text(start + r"\input{t}\end{document}")
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], capture_output=True)
    assert (done.returncode, b"Overfull" in done.stdout) == (0, False)


def test_the_best_may_be_the_lowest_or_a_tie():
    assert best_of({"a": 1.001, "b": 1.004, "c": 2, "d": None}, ".2f", lowest=True) == {"a", "b"}
    assert best_of({"a": 1, "b": 1}, ".2f") == set()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_compiles_with_a_label_for_each_table(report):
    report("main", "small", "--baseline", "random", "--out", "tables.tex")
    start = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    Path("paper.tex").write_text(start + r"\input{tables}\end{document}")
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], check=True, capture_output=True)
    for end in ("", "-2", "-5"):
        assert rf"\newlabel{{tab:main-small{end}}}" in Path("paper.aux").read_text()


def test_a_figure_has_a_panel_for_each_leaderboard_and_names_its_rows_and_bands(report, storage):
    report("main", "small", "--band", "range", "--out", "c.svg", "--out", "c.png")
    assert Path("c.png").read_bytes().startswith(b"\x89PNG")
    assert {
        *("main", "small", "Total reward"),
        *("cql (offline)", "random", "Mean of 3 seeds. Bands: minimum to maximum."),
    } <= {*texts(Path("c.svg").read_bytes())}

    options = {"metric": "depth", "curves": "cql", "ylim": (100, 200)}
    kuaisim.report(["main", "small"], storage=storage, out=Path("c.svg"), **options)
    shown = texts(Path("c.svg").read_bytes())
    assert (shown.count("Depth"), "ddpg" in shown, "200" in shown) == (1, False, True)


def test_the_page_draws_the_chosen_band(report):
    report("main", "--band", "range", "--out", "r.html")
    page = Path("r.html").read_text(encoding="utf-8")
    assert "<h2>log, session task</h2>" in page
    assert "Bands: minimum to maximum." in page
    assert '"y":[0.0,7.0,9.0,0.0]' in page
    assert '"name":"cql (offline)"' in page


def test_leaderboards_that_differ_only_in_their_fit_have_different_titles(report):
    text = report("main", "refitted", "--columns", "seeds")
    assert "log, session task [log checksum=01234567]" in text
    assert "log, session task [log checksum=abcdef01]" in text


@pytest.mark.parametrize(
    ("changes", "tags", "words"),
    [
        ({"env.initial_temper": "4.0"}, {}, "initial temper 4"),
        (
            {"env.preset": "paper", "env.kappa": "1.0", "env.repeats": "allowed"},
            {},
            "the paper preset",
        ),
        (
            {"env.rho": "0.0", "evaluation.users": "8192"},
            {"model": "recogym", FIT_TAG: "fit.settings.epochs=3"},
            "the recogym model, epochs 3 in the fit, similarity penalty 0 and 8,192 evaluation "
            "users",
        ),
        (
            {"env.scenario.keen.name": "absent:Keen", "env.scenario.keen.lift": "2.0"}
            | {"env.leave": "my_rule:Rule", "env.reward_weights.is_like": "0.5"},
            {},
            "the keen scenario (lift 2), the my_rule:Rule leave rule and reward weights "
            "(is_like 0.5)",
        ),
    ],
)
def test_a_title_has_only_what_differs_from_the_defaults(changes, tags, words):
    run = LoggedRun("e", "", TAGS | tags, PARAMS | changes, {}, "FINISHED")
    assert title(run) == f"log, session task, with {words}"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"band": "sd"}, "unknown band 'sd'.*se, range, bootstrap"),
        ({"out": "c.jpg"}, "names no format.*.pdf, .svg, .png"),
        ({"out": "c.pdf", "width": 0}, "width: .* greater than or equal to 2"),
        ({"out": "c.pdf", "ylim": (2, 1)}, "lower limit first"),
        ({"out": "t.tex", "latex_label": "a}b"}, "use only letters"),
        ({"out": "t.tex", "columns": "p"}, "needs a baseline"),
        ({"out": "t.tex", "columns": ","}, "at least one column"),
        ({"out": "t.tex", "metric": "depth"}, "metric applies to figures"),
        ({"out": "c.pdf", "latex_label": "tab:a"}, "Also write a .tex file"),
        ({"out": "t.csv", "columns": "depth"}, "always have every column"),
    ],
)
def test_bad_options_are_refused_before_storage_is_read(tmp_path, options, message):
    with pytest.raises(kuaisim.InputError, match=message):
        kuaisim.report("main", storage=tmp_path / "absent", **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"baseline": "randon"}, "unknown baseline 'randon'. Did you mean 'random'"),
        ({"columns": "dept"}, "unknown column 'dept'. Did you mean 'depth'"),
        ({"metric": "churn"}, "unknown metric 'churn'"),
        ({"curves": ["ddpg", "sac"]}, "unknown curve 'sac'"),
    ],
)
def test_an_unknown_name_is_refused_before_any_file_is_written(storage, tmp_path, options, message):
    with pytest.raises(kuaisim.InputError, match=message):
        kuaisim.report(
            "main", storage=storage, out=[tmp_path / "t.md", tmp_path / "c.pdf"], **options
        )
    assert not list(tmp_path.iterdir())


def test_a_renamed_row_has_its_new_name_everywhere_and_keeps_its_colour(report, storage):
    name = "<i>DDPG</i> & co, x=1"
    files = [f"--out=new.{suffix}" for suffix in ("svg", "html", "tex", "csv")]
    report("main", "small", f"--rename=ddpg={name}", "--baseline=ddpg", "--curve=ddpg", *files)
    assert name in texts(Path("new.svg").read_bytes())
    assert r"vs \textless{}i\textgreater{}DDPG" in Path("new.tex").read_text()
    table = pd.read_csv("new.csv")
    assert (name in set(table["label"]), set(table["baseline"])) == (True, {name})
    page = Path("new.html").read_text()
    assert "<i>DDPG" not in page
    report("small", "--out", "other.svg")
    colour = row_styles({"ddpg": True})["ddpg"].colour
    assert all(colour in Path(file).read_text() for file in ("new.svg", "other.svg"))
    assert f'style="color: {colour}"></b>&lt;i&gt;DDPG' in page
    assert "D" in set(kuaisim.report("main", storage=storage, rename={"ddpg": "D"})["label"])
