"""Ray stays up, and keeps its workers, while a plug-in and its data are edited."""

import importlib
import inspect
import sys
from pathlib import Path

import pandas as pd
import pytest
import ray

import examples.method
import kuaisim
from kuaisim.platform.execution.driver import Driver
from tests.extras.studies.labels import write
from tests.platform.lab import RULE

pytestmark = pytest.mark.integration

FILE_RULE = "from pathlib import Path\nfrom kept_helper import EXTRA\n" + RULE.format(
    depth="int(Path('depth.txt').read_text()) + EXTRA"
)
WEIGHTED = """
from pathlib import Path
from kept_example import OneQuestion

DATA = int(Path("sign.txt").read_text())

class Weighted(OneQuestion):
    def scores(self, dialogues):
        return {sign} * DATA * super().scores(dialogues)
"""
EDITING_LEARNER = """
from pathlib import Path
from kuaisim.algorithms.ddpg import DDPG

class Editing(DDPG):
    def update(self, batch):
        Path("kept_helper.py").write_text("EXTRA = 5")
        return super().update(batch)
"""
LEARNER = {"algorithms": {"ddpg": {"users": 8, "warmup": 8}}, "user_steps": 64}
ENV = {"leave": "kept_rule:Rule"}


@pytest.fixture
def project(no_ray, lab, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("kept_rule.py").write_text(FILE_RULE)
    Path("kept_helper.py").write_text("EXTRA = 0")
    Path("depth.txt").write_text("2")
    importlib.invalidate_caches()
    ray.init(num_cpus=1, include_dashboard=False, log_to_driver=False)
    yield lab
    ray.shutdown()
    for name in [name for name in sys.modules if name.startswith("kept_")]:
        del sys.modules[name]


def test_workers_run_the_code_and_the_data_that_a_result_is_stored_under(
    project, simulator_folder, monkeypatch
):
    def collected(folder):
        given = {"episodes": 4100, "workers": 2, **ENV}
        kuaisim.collect("random", simulator_folder, "session", folder, **given)
        return len(pd.read_parquet(folder).query("position == 0")) / 4100

    def trained():
        (run,) = kuaisim.run("e.yaml", env=ENV, **LEARNER).runs.itertuples(index=False)
        row = kuaisim.report("e").set_index("label").loc["ddpg"]
        return run.trial, run.run_id, row["session/depth"]

    assert collected("first") == 2  # Ray now has an idle worker that has imported the rule.
    Path("kept_helper.py").write_text("EXTRA = 1")
    assert collected("second") == 3
    Path("kept_helper.py").write_text("EXTRA = 2")
    first = trained()
    assert (first[2], trained()) == (4, first)

    Path("depth.txt").write_text("3")
    trial, _, depth = trained()
    assert (trial, depth) == (first[0], 5)

    def prepare_and_edit(driver, spec, prepare=Driver.prepare_job):
        job = prepare(driver, spec)
        Path("kept_helper.py").write_text("EXTRA = 3")
        return job

    monkeypatch.setattr(Driver, "prepare_job", prepare_and_edit)
    with pytest.raises(RuntimeError, match="is not what the command began with"):
        kuaisim.run("e.yaml", env=ENV, seeds=[1], **LEARNER)


def test_a_sweep_searches_again_once_a_plugins_data_has_changed(project):
    def scores():
        space = {"ddpg": {"users": 8, "warmup": 8, "gamma": {"grid": [0.5]}}}
        found = kuaisim.sweep("e.yaml", env=ENV, **LEARNER | {"algorithms": space})
        return found.trials["score"][0], found.runs["session/depth"][0]

    before = scores()
    Path("depth.txt").write_text("6")
    after = scores()
    assert (before[1], after[1]) == (2, 6)
    assert after[0] > before[0]


def test_an_own_methods_cells_follow_its_source_and_its_data(project, tmp_path):
    def rows(method, data):
        Path("kept_method.py").write_text(WEIGHTED.format(sign=method))
        Path("sign.txt").write_text(data)
        small = ["methods=['kept_method:Weighted']", "densities=[1]", "exposures=[uniform]"]
        found = project.json("study", "kuairec", folder, *small, "repeats=1", "dialogues=50")
        return found["reused"], found["rows"]

    Path("kept_example.py").write_text(inspect.getsource(examples.method))
    folder = write(tmp_path / "KuaiRec")
    _, best_first = rows("1", "1")
    assert rows("1", "1") == (1, best_first)
    assert rows("-1", "1")[1] != best_first
    assert rows("-1", "-1") == (0, best_first)
    assert rows("-2", "-1") == (0, best_first)


def test_an_edit_during_training_reaches_neither_the_trial_nor_its_baselines(project):
    Path("kept_learner.py").write_text(EDITING_LEARNER)
    importlib.invalidate_caches()
    learner = {"mine": {"algorithm": "kept_learner:Editing", "users": 8, "warmup": 8}}
    results = kuaisim.run("e.yaml", env=ENV, algorithms=learner, user_steps=1024)
    assert Path("kept_helper.py").read_text() == "EXTRA = 5"
    assert set(results.leaderboard["session/depth"]) == {2}


def test_workers_collect_with_the_present_source_of_a_function_object(project, simulator):
    source = "def rank(r):\n    return [r.item_ids[{}:][:80] for _ in r.user_ids]\n"
    options = {"episodes": 2100, "workers": 2, "epsilon": 0, "requests": 1}
    for first in (0, 100):
        Path("kept_ranker.py").write_text(source.format(first))
        importlib.invalidate_caches()
        rank = importlib.reload(importlib.import_module("kept_ranker")).rank
        kuaisim.collect(rank, simulator, "listwise", f"log{first}", **options)
        shown = pd.read_parquet(f"log{first}")["item_id"]
        assert shown.isin(simulator.item_ids[first : first + 80]).all()
