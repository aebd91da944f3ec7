"""Which changes make a new trial, and which leave a stored one in use."""

import importlib
import sys
from typing import Annotated

import pytest

from kuaisim.algorithms.ddpg import DDPG, DDPGSettings
from kuaisim.core.plugins.sources import plugins_in, source_digest
from kuaisim.core.settings import Neutral, Settings
from kuaisim.envs import metrics
from kuaisim.envs.base import TaskEnv
from kuaisim.envs.session import SessionEnv
from kuaisim.platform.config.experiment import Experiment
from kuaisim.platform.execution.simulator_cache import fit_key
from kuaisim.platform.execution.trial_spec import plan
from kuaisim.policies import baselines
from kuaisim.simulator.fit import FitConfig
from tests.helpers import named

RELEASED = {
    ("listwise", "cf"): "35ce55b5901d8d82",
    ("listwise", "listcvae"): "456d36ce614d4924",
    ("listwise", "prm"): "26b8d323069bfb68",
    ("listwise", "random"): "af28a477f3dfd669",
    ("session", "ddpg"): "4ec3890fd6e6c97b",
    ("session", "td3"): "a1853391a2dba6bd",
    ("session", "a2c"): "d9b6dd46ffec86bd",
    ("session", "hac"): "47741c2f8f9116d2",
    ("session", "ppo"): "8c06e6c508294d2d",
    ("session", "sac"): "4fb389fd56f5b33d",
    ("session", "best_rate"): "52c31517621957a2",
    ("retention", "td3"): "580b08726858d315",
    ("retention", "cem"): "db82ef3151bd7a90",
    ("retention", "rlur"): "fd8449220ec458ff",
    ("retention", "ppo"): "9c786040abbcde84",
    ("retention", "sac"): "222c9e95f56f0aa0",
    ("retention", "uniform"): "e32ff64d2821a1b3",
}
"""The ids that release 0.1.0 gave. If a new setting changes one, mark that setting `Neutral`."""
REVISED = {"a2c", "cem", "hac", "rlur", "sac"}
RELEASED_DEFAULTS = {
    ("listwise", "cf"): {"lr": 1.88e-3, "noise": 0.07},
    ("listwise", "listcvae"): {"lr": 1.02e-3, "beta": 0.694},
    ("retention", "cem"): {"step_size": 0.696, "least_spread": 0.216},
    ("retention", "td3"): {"actor_lr": 9.41e-4, "critic_lr": 3.04e-4, "noise": 0.665},
    ("session", "ddpg"): {
        "users": 256,
        "steps_per_sync": 8,
        "batch_size": 256,
        "actor_lr": 1.09e-4,
        "critic_lr": 4.43e-4,
        "noise": 0.0895,
        "replay_size": 100_000,
    },
    ("session", "td3"): {
        "gamma": 0.3,
        "actor_lr": 9.41e-4,
        "critic_lr": 3.04e-4,
        "noise": 0.202,
        "replay_size": 100_000,
    },
    ("session", "sac"): {"actor_lr": 3.44e-4, "critic_lr": 6.69e-4, "target_entropy": -2.46},
    ("session", "a2c"): {"gamma": 0.6, "lr": 1.25e-3, "item_lr": 5.8e-3},
    ("session", "hac"): {"gamma": 0.6, "actor_lr": 9.6e-4, "critic_lr": 4.72e-4, "supervision": 1},
    ("session", "ppo"): {"lr": 3.38e-4, "noise": 0.205},
}
"""The values that release 0.1.0 gave to the defaults that have changed since."""
RELEASED_FITS = {
    "recurrent": "5ee3204776871b7a",
    "transformer": "5647deeb49530354",
    "rl4rs": "c3bcb2441091f886",
    "recsim": "cf19d9fe7959b1c9",
    "recogym": "d00e6ee6905d49e5",
    "virtual_taobao": "d13dff2968cb52b3",
}
FILES = {
    "pinned_depth.py": "DEPTH = 3\n",
    "pinned_rule.py": (
        "from pinned_depth import DEPTH\nfrom kuaisim.extend import LeaveRule\n"
        "class Rule(LeaveRule):\n    start = step = None\n"
    ),
    "pinned_learner.py": (
        "from kuaisim.algorithms.ddpg import DDPG, DDPGSettings\n"
        "class Settings(DDPGSettings):\n    parts: dict = {}\n"
        "class Learner(DDPG):\n    settings_type = Settings\n"
        "def later():\n    from pinned_package.inner import lazy\n"
    ),
    "pinned_package/inner/lazy.py": "from . import sibling\n",
    "pinned_package/inner/sibling.py": "raise SystemExit('A digest must not import this.')\n",
}


@pytest.fixture(autouse=True)
def _tasks_as_released(monkeypatch):
    """Every task has been revised since, which alone would change all the released ids."""
    monkeypatch.setattr(TaskEnv, "revision", 1)


@pytest.fixture
def own(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    importlib.invalidate_caches()
    yield tmp_path
    for name in [name for name in sys.modules if name.startswith("pinned_")]:
        del sys.modules[name]


def spec(task="session", algorithm="ddpg", preset="calibrated", settings=None, **values):
    """Plan a trial with the defaults of release 0.1.0."""
    released = RELEASED_DEFAULTS.get((task, algorithm), {})
    entry = {"algorithm": algorithm, **released, **(settings or {})}
    least = {"name": "e", "simulator": "s", "task": task, "algorithms": {"label": entry}}
    simulator = named("abc")
    simulator.preset = preset
    return plan(Experiment.parse(least | values), simulator)[0].spec


@pytest.mark.parametrize(("task", "algorithm"), RELEASED)
def test_a_released_id_holds_unless_its_algorithm_was_revised(task, algorithm):
    holds = spec(task, algorithm).id == RELEASED[task, algorithm]
    assert holds == (algorithm not in REVISED)


def test_the_released_id_of_a_plugins_trial_holds(own):
    assert spec(env={"leave": "pinned_rule:Rule"}).id == "710c4123646e94eb"


def test_a_new_version_of_the_package_refits_nothing(monkeypatch):
    monkeypatch.setattr("kuaisim.__version__", "9.0.0")
    monkeypatch.setattr("kuaisim.platform.execution.simulator_cache.REVISION", "0.1.0")
    assert {
        model: fit_key("abc", FitConfig(model=model)) for model in RELEASED_FITS
    } == RELEASED_FITS


def test_a_plugin_that_shares_its_module_is_another_trial_than_one_with_a_runner(own):
    def trial(**resources):
        return spec(algorithm="pinned_learner:Learner", resources=resources)

    assert trial().id != trial(env_runners=1).id
    assert "execution" not in trial(env_runners=1).identity


@pytest.mark.parametrize(
    ("algorithm", "owner", "attribute", "value"),
    [
        ("ddpg", DDPG, "revision", 2),
        ("ddpg", SessionEnv, "revision", 2),
        ("ddpg", metrics, "REVISION", 2),
        ("popular", baselines, "REVISIONS", {"popular": 2}),
    ],
)
def test_a_raised_revision_makes_a_new_trial(monkeypatch, algorithm, owner, attribute, value):
    before = spec(algorithm=algorithm).id
    monkeypatch.setattr(owner, attribute, value)
    assert spec(algorithm=algorithm).id != before


@pytest.mark.parametrize("default", [0, 0.5])
def test_a_new_setting_counts_only_away_from_its_neutral_value(monkeypatch, default):
    class Later(DDPGSettings):
        dropout: Annotated[float, Neutral(0)] = default

    monkeypatch.setattr(DDPG, "settings_type", Later)
    released = RELEASED["session", "ddpg"]
    assert spec(settings={"dropout": 0}).id == released != spec(settings={"dropout": 0.5}).id
    assert spec().id == spec(settings={"dropout": default}).id
    assert spec(env={"held_out_users": 0.1}).id != spec(env={"held_out_users": 0}).id


def test_neutral_values_are_left_out_at_any_depth():
    class Inner(Settings):
        old: int = 1
        new: Annotated[int, Neutral(0)] = 0

    class Outer(Settings):
        parts: list[Inner]

    outer = Outer(parts=[{}, {"new": 2}])
    assert outer.identifying_values() == {"parts": [{"old": 1}, {"old": 1, "new": 2}]}
    assert outer.model_dump()["parts"][0] == {"old": 1, "new": 0}


def test_a_plugin_named_inside_a_nested_value_counts(own):
    def trial():
        parts = {"heads": {"first": [1, "pinned_depth:DEPTH"], "second": None}}
        return spec(algorithm="pinned_learner:Learner", settings={"parts": parts})

    before = trial()
    assert set(before.plugin_sources) == {"algorithm", "settings.parts.heads.first.1"}
    (own / "pinned_depth.py").write_text("DEPTH = 4\n")
    assert trial().id != before.id


def test_a_module_that_is_imported_inside_a_function_counts_without_being_run(own):
    before = source_digest("pinned_learner:Learner")
    (own / "pinned_package/inner/sibling.py").write_text("def broken(:\n")
    assert source_digest("pinned_learner:Learner") != before
    assert not [name for name in sys.modules if name.startswith("pinned_")]


@pytest.mark.parametrize("text", ["cuda:0", "12:30", "a:b", "torch.nn:ReLU", "math:pi", "s3://b/k"])
def test_other_text_with_a_colon_is_no_plugin(text):
    assert plugins_in({"key": [text]}) == {}


@pytest.mark.parametrize(
    ("given", "is_new"),
    [
        ({"resources": {"env_runners": 1}}, False),
        ({"resources": {"workers": 2}}, True),
        ({"resources": {"compile": True}}, True),
        ({"resources": {"env_runners": 1, "overlap": True}}, True),
        ({"env": {"retrieval": "indexed"}}, True),
    ],
)
def test_a_way_of_running_counts_if_it_changes_the_numbers(given, is_new):
    assert (spec(**given).id != RELEASED["session", "ddpg"]) == is_new


def test_a_catalogue_that_is_now_indexed_reuses_no_exact_result(monkeypatch):
    monkeypatch.setattr("kuaisim.ranking.index.MOST_EXACT_ITEMS", 10)
    assert spec().id != RELEASED["session", "ddpg"]
    assert spec(algorithm="best_rate").id == RELEASED["session", "best_rate"]
