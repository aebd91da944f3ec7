"""Users' own classes, and the examples that show them."""

import importlib
import sys
from pathlib import Path

import pytest

import kuaisim
from kuaisim.platform.config.experiment import Experiment
from kuaisim.platform.execution.trial_spec import plan
from tests.helpers import kuaisim_json, named

ROOT = Path(__file__).parents[2]
RULES = """
import torch
from kuaisim.extend import Algorithm, LeaveRule, ReturnRule
from own_numbers import DEPTH

class Counted(LeaveRule):
    def start(self, users):
        return torch.zeros(len(users))
    def step(self, state, l_reward, feedback, luck):
        return state + 1, state + 1 >= DEPTH

class Slower(ReturnRule):
    def start(self, users):
        return torch.zeros(len(users))
    def step(self, state, users, l_reward, luck):
        return state + 1, state + 1

class Vague(Counted):
    def step(self, state, l_reward, feedback, luck):
        return state, luck

class SameDay(Slower):
    def step(self, state, users, l_reward, luck):
        return state, state

class Unfinished(LeaveRule):
    pass

class Undeclared(Algorithm):
    act = update = make_optimizers = None
"""


@pytest.fixture
def own(tmp_path, monkeypatch):
    (tmp_path / "own_rules.py").write_text(RULES)
    (tmp_path / "own_numbers.py").write_text("DEPTH = 3\n")
    (tmp_path / "own_broken.py").write_text("1 / 0\n")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.invalidate_caches()
    yield tmp_path
    for name in ("own_rules", "own_numbers"):
        sys.modules.pop(name, None)


def experiment(**values):
    least = {"name": "e", "simulator": "s", "task": "session", "algorithms": {"random": {}}}
    return Experiment.parse(least | values)


def test_own_rules_decide_depth_and_returns(own, simulator):
    def means(task, **settings):
        metrics = kuaisim.evaluate("random", simulator, task, users=9, **settings).metrics
        return {name: estimate["mean"] for name, estimate in metrics.items()}

    assert means("session", leave="own_rules:Counted")["session/depth"] == 3
    both = means("retention", leave="own_rules:Counted", returns="own_rules:Slower")
    assert (both["session/depth"], both["retention/return_day"]) == (3, 3.5)


def test_editing_a_plugin_or_what_it_imports_makes_a_new_trial(own):
    def trial():
        return plan(experiment(env={"leave": "own_rules:Counted"}), named("abc"))[0][1].id

    ids = [trial(), trial()]
    for module in ("own_rules.py", "own_numbers.py"):
        (own / module).write_text((own / module).read_text() + "LENGTH = 1\n")
        ids.append(trial())
    assert ids[0] == ids[1]
    assert len(set(ids)) == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"leave": "own_rules.py:Counted"}, "Write package.module:Class"),
        ({"leave": "own_rules.Counted"}, "Write package.module:Class"),
        ({"leave": "own_ruls:Counted"}, "cannot import own_ruls"),
        ({"leave": "own_broken:Counted"}, "ZeroDivisionError"),
        ({"leave": "own_rules:Countd"}, "Did you mean 'Counted'"),
        ({"leave": "own_rules:Slower"}, "subclass of kuaisim.extend.LeaveRule"),
        ({"leave": "own_rules:Unfinished"}, "must define start and step"),
        ({"leave": "own_rules:Vague"}, "Vague.step must return .* boolean"),
        ({"returns": "own_rules:SameDay"}, "SameDay.step must return .* from 1 to 11"),
    ],
)
def test_a_faulty_rule_is_named_with_its_cure(own, simulator, settings, message):
    with pytest.raises(kuaisim.InputError, match=message):
        kuaisim.evaluate("random", simulator, "retention", users=4, **settings)


def test_a_faulty_algorithm_is_refused_as_the_file_is_read(own):
    with pytest.raises(kuaisim.InputError, match=r"algorithms\.mine: .* must set action_kind"):
        experiment(algorithms={"mine": {"algorithm": "own_rules:Undeclared"}})


@pytest.mark.integration
def test_an_own_algorithm_and_rule_train_on_a_remote_runner(simulator_folder, tmp_path):
    overrides = [
        f"simulator={simulator_folder}",
        f"storage={tmp_path}",
        "env.leave=examples.leave_rule:Boredom",
        "user_steps=100_000",
        "evaluation.users=512",
        "resources.env_runners=1",
    ]
    document = kuaisim_json("run", "examples/reinforce.yaml", *overrides, cwd=ROOT)
    rows = {row["label"]: row for row in document["leaderboard"]}
    reward = "session/total_reward"
    assert rows["reinforce"]["metrics"][reward]["low"] > rows["random"]["metrics"][reward]["high"]
    (run,) = document["runs"]
    assert kuaisim.evaluate(run["policy"], simulator_folder, "session").metrics == run["metrics"]
