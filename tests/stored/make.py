"""Stores a little of everything, as this version writes it. Run it once for each release.

python -m tests.stored.make
"""

import json
import subprocess
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import kuaisim
from kuaisim.algorithms.registry import ALGORITHMS
from kuaisim.data.load import read_log
from kuaisim.data.prepare import prepare
from kuaisim.data.synthetic import SyntheticLog
from kuaisim.envs.base import TaskEnv
from kuaisim.policies.saved import SavedPolicy
from kuaisim.simulator.models.registry import FITTED
from tests.helpers import BASELINES, kuaisim_json, unreported, untrained
from tests.stored.answers import SWEEP, answers_of, sweep_answers
from tests.stored.interface import interface

EXPERIMENT = """\
name: stored
user: kuaisim
simulator: simulators/recurrent
task: retention
algorithms: {cem: {batch_size: 2000, step_size: {grid: [0.3, 0.6]}}}
user_steps: 8192
evaluation: {every: 8192, users: 16}
"""


def other_fits():
    """Fit a log whose items have titles and vectors, one of them new, and a log of positives."""
    rng = np.random.default_rng(0)
    log = pd.DataFrame(rng.integers([100, 40], size=(3000, 2)), columns=["user_id", "item_id"])
    log["timestamp"] = 1.7e9 + rng.integers(14 * 86_400, size=len(log))
    items = pd.DataFrame({"item_id": range(41)})
    described = kuaisim.fit(
        log.assign(click=rng.random(len(log)) < log["item_id"] / 50),
        item_features=items.assign(title="Lamp " + items["item_id"].astype(str)),
        item_vectors=items.assign(size=items["item_id"] / 40, colour=rng.random(41)),
        new_items=True,
    )
    return described, kuaisim.fit(log, rows="positives")


def store(folder, log):
    SyntheticLog(users=300, items=60).write(log)
    dataset = prepare(read_log(log))
    for model in FITTED:
        simulator = unreported(dataset, model=model, settings={"epochs": 1})
        simulator.save(folder / "simulators" / model)
    for name, task in BASELINES:
        algorithm = untrained(ALGORITHMS[name], simulator, task)
        # Coarse weights compress well.
        weights = {key: (value * 16).round() / 16 for key, value in algorithm.state_dict().items()}
        SavedPolicy.assemble(name, algorithm, weights, {}).save(
            folder / "policies" / f"{task}-{name}"
        )
    # A whole fit also has an exposure model, a selection correction and the log's split.
    whole = kuaisim.fit(log, settings={"epochs": 1})
    whole.save(folder / "simulators" / "whole")
    kuaisim.collect("popular", whole, "listwise", folder / "trajectories" / "popular", episodes=40)
    described, chosen = other_fits()
    described.save(folder / "simulators" / "described")
    chosen.save(folder / "simulators" / "positives")
    (folder / "sweep.yaml").write_text(EXPERIMENT)
    answers = answers_of(folder) | {"sweep": sweep_answers(kuaisim_json(*SWEEP, cwd=folder))}
    defaults = ALGORITHMS["cem"].settings_for("retention", {})
    answers |= {"gamma": defaults.gamma, "least_spread": defaults.least_spread}
    answers["revisions"] = [TaskEnv.revision, ALGORITHMS["cem"].revision]
    (folder / "answers.json").write_text(json.dumps(answers))


def archive_committed(archive, *paths):
    subprocess.run(["git", "archive", "-o", archive, "HEAD", *paths], check=True)


if __name__ == "__main__":
    release = Path(__file__).with_name(kuaisim.__version__)
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as log:
        store(Path(folder), Path(log))
        with tarfile.open(f"{release}.tar.xz", "x:xz") as tar:
            tar.add(folder, ".")
    Path(f"{release}.txt").write_text("\n".join(interface()) + "\n")
    archive_committed(f"{release}-examples.tar.gz", "examples", "experiments")
    archive_committed(
        f"{release}-tutorials.tar.gz", "docs/tutorials/paper.ipynb", "docs/tutorials/ab-test.md"
    )
