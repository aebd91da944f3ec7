"""The command line, as a user meets it."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import pandas as pd
import pytest
from typer.main import get_command

import kuaisim
from kuaisim.cli.app import app
from kuaisim.core.native.library import path_name
from tests.helpers import command, kuaisim_json
from tests.platform.helpers import runs_of

REWARD = "session/total_reward"


def test_help_lists_every_command_once_under_a_heading_with_the_main_five_first(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    sections = dict(re.findall(r"^(\w[\w ]+):\n((?:  .*\n)+)", cli("--help")[1], re.MULTILINE))
    del sections["Options"]
    assert next(iter(sections)) == "Main commands"
    lines = "".join(sections.values()).splitlines()
    names = [line.split()[0] for line in lines]
    assert names[:5] == ["demo", "fit", "run", "report", "compare"]
    assert sorted(names) == sorted(get_command(app).commands)  # So no help runs onto a second line.

    lines += cli("study", "--help")[1].partition("Commands:\n")[2].splitlines()
    assert [line for line in lines if not re.fullmatch(r"  \S+ +[A-Z].*\w\.", line)] == []


def test_init_writes_the_ready_files_and_spares_edited_ones(cli):
    Path("mine").mkdir()
    Path("mine/session.yaml").write_text("edited")
    assert "Kept your mine/session.yaml" in cli("init", "mine")[1]
    ready, written = (
        {file.relative_to(folder).as_posix(): file.read_text() for file in folder.rglob("*.*")}
        for folder in (Path(__file__).parents[2] / "experiments", Path("mine"))
    )
    assert written == ready | {"session.yaml": "edited"}
    assert {"benchmark/published.json", "benchmark/tuning/session.yaml"} <= written.keys()


def test_synthesize_inspect_fit_and_evaluate(cli):
    def document(*arguments):
        code, out, err = cli(*arguments, "--json")
        assert code == 0, err
        return json.loads(out)

    rows = document("synthesize", "[b]log", "--users", 60, "--items", 80)["rows"]
    summary = document("inspect", "[b]log", "--min-interactions", 8)
    assert summary["rows"] + summary["dropped"]["rows"] == rows > summary["rows"]
    assert "[b]log, 2022-04-08 to 2022-04-21" in cli("inspect", "[b]log")[1]

    code, out, _ = cli("fit", "[b]log", "--out", "sim", "--min-interactions", 8, "--seed", 2)
    report = kuaisim.load_simulator("sim").fit_report
    assert (code, report["seed"], sum(report["rows"].values())) == (0, 2, summary["rows"])
    assert f"{report['auc']['is_click']:.4f}" in out
    assert f"{report['two_means_auc']['is_click']:.4f}" in out

    assert "Where it is poor" in out
    (run,) = runs_of(f"sqlite:///{Path.cwd()}/runs/mlflow.db", "fidelity")
    assert run.data.metrics["auc/is_click"] == report["auc"]["is_click"]
    page = Path(run.info.artifact_uri.removeprefix("file://"), "fidelity.html").read_text()
    assert page == Path("sim/fidelity.html").read_text()
    kuaisim.load_simulator("sim").save("sim")
    assert not Path("sim/fidelity.html").exists()
    written = document("study", "fidelity", "sim")
    assert Path(written["page"]).read_text() == page
    assert out.split(":\n", 1)[1].startswith(written["judgement"]["summary"])

    scored = document(
        "evaluate",
        "random",
        "--simulator",
        "sim",
        "--task",
        "session",
        "--seed",
        3,
        "env.rho=0",
        "--out",
        "a/u.parquet",
    )
    expected = kuaisim.evaluate("random", "sim", "session", seed=3, rho=0)
    assert scored["metrics"] == expected.metrics
    pd.testing.assert_frame_equal(pd.read_parquet("a/u.parquet"), expected.per_user)


def test_an_own_log_without_times_is_inspected_fitted_and_compared_on(
    cli, log_folder, simulator, simulator_folder
):
    log = pd.read_csv(next(log_folder.glob("data/log_*")))
    log[["user_id", "video_id", "is_click", "is_hate"]].to_csv("[i]mine.csv")
    Path("log.yaml").write_text(
        "log: '[i]mine.csv'\ncolumns: {item_id: video_id, timestamp: null}\nnegative: is_hate"
    )
    for arguments in (["inspect"], ["fit", "--out", "sim", "--tracking", "nonsense://"]):
        code, *streams = cli(*arguments, "log.yaml", "--max-users", 300)
        assert code == 0, streams
        for said in ("[i]mine.csv", "primary behaviour is is_click", "no timestamps"):
            assert said in "".join(streams)
    assert "The fit was not logged to MLflow" in streams[1]

    pair = ("compare", "popular", "examples.ranker:second_chance", "--simulator", "sim")
    code, out, _ = cli(*pair, "--users", 200, "env.slate_size=2", "--json")
    expected = kuaisim.compare(*pair[1:3], "sim", "listwise", users=200, slate_size=2)
    assert (code, json.loads(out)["lift"]) == (0, expected.lift)
    # It lists each user's clicks again, and then the items with the lowest rates.
    worst = simulator.item_ids[simulator.catalogue.item_rates[:, 0].argsort()].tolist()
    Path("again.py").write_text(
        "from dataclasses import replace\nfrom examples.ranker import second_chance\n"
        f"def rank(requests):\n    return second_chance(replace(requests, item_ids={worst}))\n"
    )
    pair = ("compare", "popular", "again:rank", "--simulator", simulator_folder, "--refits", 0)
    out = cli(*pair, "--users", 256, "--task", "listwise")[1]
    assert "WORSE" in next(line for line in out.splitlines() if "avg_l_reward" in line)
    assert "With repeats=allowed, the lift changes sign in" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("inspect nowhere", "nowhere does not exist"),
        ("inspect {log} --min-interactions 9999", "Use --min-interactions"),
        ("fit {log} --out e.yaml", "e.yaml is not a folder"),
        ("fit {log} --out ftp://host/x", "a URI that pyarrow reads"),
        ("fit {log} --out working_dir_files/x", "this job's temporary folder"),
        ("fit {log} --out x --device cuda:99", "device 'cuda:99' cannot be used"),
        ("fit {log} --out x --model transformr", "Did you mean 'transformer'"),
        ("fit {log} --out x epoch=3", "Did you mean 'epochs'"),
        ("evaluate random --simulator {sim} env.preset=paper", "fitted as calibrated"),
        ("study fidelity nowhere", "nowhere is not a simulator"),
        ("study simulators models=[dien]", "unknown model 'dien'"),
        ("study kuairec {log}", "has no item_categories.csv"),
        ("study kuairec {log} --method own:Mine", "cannot import own"),
        ("study kuairec {log} densities=[10]", "densities.0: "),
        ("inspect s3://bucket/x", "a local path is needed"),
        ("download kuairand", "unknown data set 'kuairand'"),
        ("compare random none.csv --simulator {sim}", "no table of scores none.csv"),
        ("compare random own:rank --simulator {sim}", "cannot import own"),
        ("sweep e.yaml", "no learner has a search space"),
        ("run e.yaml env.rho.uniform=[0,1]", "Use `kuaisim sweep`"),
        ("run e.yaml env.rho={{uniform:[0,1]}}", "a space after each colon"),
        ("evaluate random --simulator damaged", "the simulator in damaged is damaged"),
        ("evaluate {sim} --simulator {sim}", "is not a policy"),
        ("evaluate random --simulator {sim} --users 1", "users: "),
        ("evaluate uniform --simulator {sim} --task session", "Choose from: random, popular"),
        ("evaluate uniform --simulator {sim} env.sessions=0", "env.sessions: "),
        ("bench --simulator nowhere", "nowhere is not a simulator"),
        ("run none.yaml", "no experiment file none.yaml"),
        ("run e.yaml seed=1", "Did you mean 'seeds'"),
        ("run e.yaml", "is damaged"),
        ("run e.yaml simulator={sim} storage=e.yaml", "storage: cannot write"),
        ("synthesize x --users 0", "users: "),
        ("ui", "holds no runs"),
        ("report e", "holds no runs"),
        ("report e --out r.doc", "r.doc names no format"),
        ("init e.yaml", "cannot use e.yaml"),
    ],
)
def test_bad_input_gets_one_message_and_exit_code_2(
    cli, log_folder, simulator_folder, arguments, message
):
    Path("e.yaml").write_text("{name: e, task: session, simulator: damaged, algorithms: {ddpg: }}")
    next(shutil.copytree(simulator_folder, Path("damaged")).glob("model-*")).write_bytes(b"x")
    code, out, err = cli(*arguments.format(log=log_folder, sim=simulator_folder).split(), "--json")
    assert (code, out) == (2, "")
    assert message in err
    assert len(err.splitlines()) == 1


@pytest.mark.fault
def test_a_killed_fit_leaves_the_earlier_simulator_whole(log_folder, simulator, tmp_path):
    simulator.save(tmp_path)
    arguments = command("fit", log_folder, "--out", tmp_path, "--seed", 1)
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "epoch 1/" in line)
        process.kill()
    assert kuaisim.load_simulator(tmp_path).checksum == simulator.checksum


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    return folder, kuaisim_json("demo", cwd=folder)


def test_the_demo_overtakes_the_playlist_and_a_second_one_only_prints(demo):
    folder, document = demo
    assert document["backend"] == "ray"
    learner, myopic = document["runs"][:2]
    assert (learner["label"], myopic["label"]) == ("slot_ppo", "myopic_slot_ppo")
    assert learner["lift"]["playlist"][REWARD]["low"] > 0
    assert learner["metrics"][REWARD]["low"] > myopic["metrics"][REWARD]["high"]
    assert [path.name for path in folder.iterdir()] == ["runs"]

    again = subprocess.run(command("demo"), cwd=folder, capture_output=True, text=True, check=True)
    assert "Fitting" not in again.stderr
    assert " total reward " in again.stdout
    assert "4 of 4 runs were already finished" in again.stdout
    assert f"{learner['metrics'][REWARD]['mean']:.2f} ±" in again.stdout


def test_ui_shows_the_runs_and_tiers_and_takes_new_runs(demo, simulator_folder, browser):
    folder, document = demo
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server, opener = (
        f"http://127.0.0.1:{port}",
        urllib.request.build_opener(urllib.request.ProxyHandler({})),
    )

    def status(run):
        with opener.open(f"{server}/api/2.0/mlflow/runs/get?run_id={run['run_id']}") as response:
            return json.load(response)["run"]["info"]["status"]

    arguments = command("ui", "demo", "--port", port)
    with subprocess.Popen(
        arguments, cwd=folder, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as ui:
        try:
            curves, side_by_side = (ui.stdout.readline().split()[-1] for _ in range(2))
            assert curves == document["addresses"]["curves"].replace(":5000", f":{port}")
            for _ in range(240):
                try:
                    status(document["runs"][0])
                    break
                except OSError:
                    time.sleep(0.5)
            assert status(document["runs"][0]) == "FINISHED"

            names = [f"{run['label']} seed 0" for run in document["runs"]]
            page = browser.new_page(viewport={"width": 1800, "height": 1200})
            page.goto(curves)
            page.get_by_text(f"slot_ppo ({REWARD})", exact=True).wait_for(timeout=60_000)
            text = page.inner_text("body")
            assert all(name in text for name in names)
            sections = re.findall(r"^(\w+)\n\(\d+\)$", text, re.MULTILINE)
            assert sections == ["session", "request", "behaviour", "train"]
            page.goto(side_by_side)
            page.locator(".xtitle", has_text="settings.gamma").wait_for(timeout=60_000)
            assert page.locator(".ytitle").all_text_contents() == [f"final/{REWARD}"]
            assert page.locator(".scatterlayer .point").count() == 2  # No baseline has a gamma.
            assert "playlist" not in page.inner_text("body")
            page.close()

            wild = "{algorithm: ddpg, critic_lr: 1e30}"
            text = f"name: served\ntask: session\nalgorithms:\n  random:\n  wild: {wild}"
            (folder / "e.yaml").write_text(text)
            arguments = command(
                "run", "e.yaml", f"simulator={simulator_folder}", f"tracking={server}", "--json"
            )
            done = subprocess.run(arguments, cwd=folder, capture_output=True, text=True)
            assert done.returncode == 1
            assert "Failed: wild seed 0: FloatingPointError" in done.stderr
            assert [status(run) for run in json.loads(done.stdout)["runs"]] == ["FINISHED"]
            assert sorted(path.name for path in folder.iterdir()) == ["e.yaml", "runs"]
        finally:
            os.killpg(ui.pid, signal.SIGTERM)


@pytest.mark.integration
def test_bench_reports_its_figures(simulator_folder):
    speeds = kuaisim_json("bench", "--simulator", simulator_folder, "--seconds", 0.2)
    assert speeds.pop("kernels") == path_name()
    assert set(speeds) == {
        "sgemm_gflops",
        "env_steps_per_s",
        "listwise_env_steps_per_s",
        "retention_env_steps_per_s",
        "train_steps_per_s",
        "sample_steps_per_s",
    }
    assert min(speeds.values()) > 0
