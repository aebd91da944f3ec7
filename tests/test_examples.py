"""Each example does what it says, as it is now and as each release shipped it."""

import importlib
import json
import os
import re
import runpy
import subprocess
import sys
import tarfile
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from warnings import catch_warnings

import pandas as pd
import pytest
import torch

import kuaisim
from kuaisim.algorithms.cf import CF
from kuaisim.core.errors import ResultWarning
from kuaisim.data.readers.kuairec import read_labels
from kuaisim.extend import FEEDBACK, GRPO, Requests
from kuaisim.extras.studies.kuairec.judging import evaluate_methods, train_method
from kuaisim.platform.config.experiment import load_experiment
from tests.extras.studies.labels import write
from tests.helpers import train_without_ray, untrained
from tests.simulator.shop import purchases

ROOT = Path(__file__).parents[1]
REWARD = "session/total_reward"
RELEASES = sorted((ROOT / "tests/stored").glob("*-examples.tar.gz"))


@pytest.fixture(params=[None, *RELEASES], ids=lambda it: it.name if it else "now")
def examples(request, tmp_path, monkeypatch):
    """A folder of examples, from which `import examples` then takes its modules."""

    def forget():
        for name in [name for name in sys.modules if name.partition(".")[0] == "examples"]:
            del sys.modules[name]

    if request.param:
        with tarfile.open(request.param) as archive:
            archive.extractall(tmp_path, filter="data")
    folder = tmp_path if request.param else ROOT
    monkeypatch.syspath_prepend(folder)
    forget()
    yield folder / "examples"
    forget()


def test_every_example_is_short_and_has_a_test_here():
    for file in (ROOT / "examples").glob("*.*"):
        assert len(file.read_text().splitlines()) < 60
        assert file.suffix == ".yaml" or file.stem in Path(__file__).read_text()


def test_the_experiment_files_pass_a_dry_run(examples, simulator_folder, cli):
    for file in examples.glob("*.yaml"):
        code, out, err = cli("run", file, f"simulator={simulator_folder}", "--dry-run")
        assert (code, f" {file.stem} " in out) == (0, True), err
    ready = [load_experiment(file) for file in examples.with_name("experiments").glob("*.yaml")]
    assert {experiment.task for experiment in ready} == {"listwise", "session", "retention"}


@pytest.mark.parametrize(("script", "sign"), [("leave_rule.py", 1), ("return_rule.py", -1)])
def test_the_rules_reward_the_better_policy(
    examples, simulator_folder, monkeypatch, capsys, script, sign
):
    monkeypatch.setattr(sys, "argv", [script, str(simulator_folder)])
    runpy.run_path(str(examples / script), run_name="__main__")
    random, better = re.findall(r"\d+\.\d+", capsys.readouterr().out)
    assert sign * (float(better) - float(random)) > 0


def test_the_oracle_sees_the_tag_effect(simulator_folder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["tag_effect.py", str(simulator_folder)])
    runpy.run_path(str(ROOT / "examples/tag_effect.py"), run_name="__main__")
    *fixed, plain, lifted = map(int, re.findall(r"(\d+)%", capsys.readouterr().out))
    assert abs(fixed[0] - fixed[1]) <= 1
    assert lifted > plain + 10


def test_the_encoder_reads_only_the_clicked_items(simulator):
    problem = untrained(CF, simulator, "listwise").problem
    encoder = importlib.import_module("examples.encoder").Attention(problem, hidden=8)
    observation = kuaisim.make("listwise", simulator, users=4).reset()
    for clicked in (0, 1):
        observation[:, FEEDBACK] = clicked
        (gradient,) = torch.autograd.grad(encoder(observation).sum(), encoder.position_logits)
        assert gradient.any() == bool(clicked)


@pytest.mark.learning
def test_the_response_model_is_fitted_stored_and_corrected(log_folder, tmp_path):
    kind = importlib.import_module("examples.response_model").Factorisation
    kuaisim.fit(log_folder, model=kind, settings={"user_std": 0.3}).save(tmp_path / "own")
    loaded = kuaisim.load_simulator(tmp_path / "own")
    assert (type(loaded.model), loaded.model.settings.user_std) == (kind, 0.3)
    assert loaded.fit_report["auc"]["is_click"] > 0.6
    oracle, random = (
        kuaisim.evaluate(name, loaded, "session", users=64) for name in ("myopic_oracle", "random")
    )
    assert oracle.metrics[REWARD]["low"] > random.metrics[REWARD]["high"]


def test_the_ranker_pays_more_if_repeats_get_feedback(examples, simulator):
    def reward(policy, repeats):
        result = kuaisim.evaluate(policy, simulator, "session", users=512, repeats=repeats)
        return result.metrics[REWARD]

    ranker = "examples.ranker:second_chance"
    assert reward(ranker, "allowed")["low"] > reward("popular", "allowed")["high"]
    assert reward(ranker, "ignored")["high"] < reward(ranker, "allowed")["low"]
    assert Path(sys.modules["examples.ranker"].__file__).parent == examples


def test_the_method_finds_a_liked_item_sooner_than_random_does(examples, tmp_path):
    labels, names = read_labels(write(tmp_path)), ["random", "examples.method:OneQuestion"]
    methods = {name: train_method(name, labels.training, seed=0) for name in names}
    design = {"exposure": "uniform", "density": 1, "repeat": 0, "dialogues": 200, "seed": 0}
    rows = evaluate_methods(labels, methods, names=names, **design)
    random, own = (sum(row["turns"] for row in rows if row["method"] == name) for name in names)
    assert own < random


def test_gspo_replaces_grpos_loss_by_one_that_clips_whole_slates(simulator):
    def gradient(kind):
        log_probs = torch.tensor([[0.5, -0.5], [0.5, 0.0]], requires_grad=True)
        learner = untrained(kind, simulator, "session", kl=0, clip=0.1)
        learner.loss(log_probs, *torch.zeros(2, 2, 2), torch.ones(2, 2)).backward()
        return (log_probs.grad != 0).tolist()

    assert gradient(GRPO) == [[False, True], [False, True]]
    assert gradient(importlib.import_module("examples.gspo").GSPO) == [[True, True], [False, False]]


@pytest.mark.learning
def test_reinforce_learns_to_beat_random(examples, simulator):
    kind = importlib.import_module("examples.reinforce").Reinforce
    env = kuaisim.make("session", simulator, action="hyper")
    learned = train_without_ray(kind, env, 60_000, gamma=0.5)

    @torch.no_grad()
    def act(observation):
        return learned.act(observation).action

    ours = kuaisim.evaluate(act, simulator, "session", users=256, action="hyper")
    random = kuaisim.evaluate("random", simulator, "session", users=256)
    assert ours.metrics[REWARD]["low"] > random.metrics[REWARD]["high"]


@pytest.mark.learning
def test_stable_baselines3_learns_to_beat_random(examples, simulator_folder):
    learned, random = importlib.import_module("examples.sb3").main(simulator_folder, steps=6000)
    assert learned > random + 1.5


@pytest.fixture(scope="module")
def shop():
    """Each user buys mostly in their own group of items. The ids are text that looks numeric."""
    rows = purchases().drop(columns="paid")
    rows["item_id"] = rows["item_id"].map("{:04}".format)
    return kuaisim.fit(rows, rows="positives")


def own_group(user, items):
    return sorted(items, key=lambda item: int(item) % 4 != int(user) % 4)


def assert_beats_popular(ranker, simulator):
    with catch_warnings(action="ignore", category=ResultWarning):
        result = kuaisim.compare("popular", ranker, simulator, "listwise", users=64, refits=0)
    assert (result.verdict, result.held_out.logged.lift["low"] > 0) == ("better", True)


@pytest.mark.learning
@pytest.mark.every_commit
@pytest.mark.parametrize("example", ["implicit_als", "lenskit_knn"])
def test_a_librarys_model_ranks_what_is_asked_and_beats_popular(shop, example):
    if example == "lenskit_knn" and sys.version_info < (3, 12, 5):
        pytest.importorskip("lenskit", reason="LensKit needs Python 3.12.5 for pandas 3")
    rank = importlib.import_module(f"examples.{example}").train(shop)
    users, items = shop.user_ids[[0, 1, 1]], shop.item_ids
    requests = Requests(users, pd.DataFrame(), items, slate_size=5)
    assert [len(set(found)) for found in rank(requests)] == [5, 5, 5]
    many, few, none = rank(replace(requests, candidates=[items[:40], items[40:43], items[:0]]))
    assert (len(many), len(none)) == (5, 0)
    assert set(many) < set(items[:40])
    assert set() < set(few) <= set(items[40:43])
    assert_beats_popular(rank, shop)


def exported_rows(simulator, folder, monkeypatch):
    simulator.save(folder / "sim")
    monkeypatch.setattr(sys, "argv", ["", str(folder / "sim"), str(folder / "rows.csv")])
    runpy.run_path(str(ROOT / "examples/export_rows.py"), run_name="__main__")
    return folder / "rows.csv"


def test_the_exported_rows_are_the_training_rows_with_a_response(simulator, tmp_path, monkeypatch):
    rows = pd.read_csv(exported_rows(simulator, tmp_path, monkeypatch))
    clicked, pair = simulator.training_rows().query("is_click == 1"), ["user_id", "item_id"]
    assert rows[pair].to_numpy().tolist() == clicked[pair].to_numpy().tolist()


def test_a_table_made_from_the_exported_rows_beats_popular(shop, tmp_path, monkeypatch):
    rows = pd.read_csv(exported_rows(shop, tmp_path, monkeypatch), dtype=str)
    bought = pd.crosstab(rows["user_id"], rows["item_id"])
    scores = (bought @ (bought.T @ bought)).stack().rename("score")
    scores.to_csv(tmp_path / "scores.csv")
    assert_beats_popular(tmp_path / "scores.csv", shop)


@pytest.mark.integration
def test_rectools_scores_in_its_own_environment(shop, tmp_path, monkeypatch):
    python = os.environ.get("KUAISIM_RECTOOLS_PYTHON")
    if not python:
        pytest.skip("KUAISIM_RECTOOLS_PYTHON does not name a Python that has RecTools")
    rows, scores = exported_rows(shop, tmp_path, monkeypatch), tmp_path / "scores.csv"
    subprocess.run([python, "-I", ROOT / "examples/rectools_scores.py", rows, scores], check=True)
    assert set(pd.read_csv(scores, dtype=str)["item_id"]) <= set(shop.item_ids)
    assert_beats_popular(scores, shop)


@pytest.fixture
def service(shop):
    """A real server that knows the groups. Its path `/broken` fails, and `/silent` hangs."""
    bodies, released = [], threading.Event()
    by_group = [own_group(group, shop.item_ids.tolist()) for group in range(4)]

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            bodies.append(body)
            if self.path == "/silent":
                released.wait(30)
                return
            users, candidates = body["user_ids"], body["candidates"]
            lists = [by_group[int(user) % 4] for user in users]
            if candidates is not None:
                lists = list(map(own_group, users, candidates))
            self.send_response(503 if self.path == "/broken" else 200)
            self.end_headers()
            self.wfile.write(
                json.dumps({"items": [own[: body["count"]] for own in lists]}).encode()
            )

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", bodies
        released.set()
        server.shutdown()


@pytest.mark.filterwarnings("ignore::kuaisim.core.errors.ResultWarning")
def test_the_http_ranker_posts_batches_and_beats_popular(shop, service):
    url, bodies = service
    rank = importlib.import_module("examples.http_ranker").endpoint(url, batch_size=50)
    allowed = shop.item_ids[:30].tolist()
    settings = {"users": 120, "requests": 1, "candidates": pd.DataFrame({"item_id": allowed})}
    kuaisim.evaluate(rank, shop, "listwise", **settings)
    asked = [(len(body["user_ids"]), body["count"]) for body in bodies[:3]]
    assert asked == [(50, 6), (50, 6), (20, 6)]
    assert bodies[2]["candidates"] == [allowed] * 20
    assert_beats_popular(rank, shop)


@pytest.mark.parametrize(
    ("path", "timeout", "cause"), [("/broken", 10, "status 503"), ("/silent", 0.2, "timed out")]
)
def test_the_http_ranker_says_why_a_service_failed(shop, service, path, timeout, cause):
    endpoint = importlib.import_module("examples.http_ranker").endpoint
    with pytest.raises(kuaisim.InputError, match=cause):
        kuaisim.evaluate(endpoint(service[0] + path, timeout=timeout), shop, "listwise", users=4)


@pytest.mark.learning
def test_trl_learns_to_write_valid_ids_and_better_items(simulator_folder):
    # TRL's imports change how the process pickles, and it would report its use to Hugging Face.
    script = [sys.executable, ROOT / "examples/trl_grpo.py", simulator_folder, "80"]
    # On a busy machine, its threads would spend most of their time waiting for each other.
    variables = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    printed = subprocess.check_output(script, text=True, env=os.environ | variables)
    first, *_, last = re.findall(r"^\d+ +(\S+) +(\S+) +(\S+)$", printed, re.MULTILINE)
    reward, penalised, of_the_rest = (float(b) - float(a) for a, b in zip(first, last, strict=True))
    assert reward > 0.3
    assert penalised < -0.1
    assert of_the_rest > 0.1
