"""Each example does what it says, as it is now and as each release shipped it."""

import importlib
import re
import runpy
import sys
import tarfile
from pathlib import Path

import pytest
import torch

import kuaisim
from kuaisim.algorithms.cf import CF
from kuaisim.data.readers.kuairec import read_labels
from kuaisim.extend import FEEDBACK
from kuaisim.extras.studies.kuairec.judging import evaluate_methods, train_method
from kuaisim.platform.config.experiment import load_experiment
from tests.extras.studies.labels import write
from tests.helpers import train_without_ray, untrained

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
