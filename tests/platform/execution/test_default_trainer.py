"""By default, a plug-in algorithm trains in the same loop as the built-in ones."""

import inspect

import pytest
import torch

import kuaisim
from kuaisim.algorithms import ddpg
from tests.platform.helpers import runs_of

COUNTING = """

class Counting(DDPG):
    acted = 0

    def act(self, observation, exploration=None):
        self.acted += 1
        return super().act(observation, exploration)

    def update(self, batch):
        return {"acted": self.acted}
"""


@pytest.mark.integration
def test_a_copy_of_a_built_in_gives_its_numbers_and_shares_one_module(no_ray, lab, simulator):
    lab.write("copied", inspect.getsource(ddpg) + COUNTING)
    small = "users: 16, batch_size: 16, warmup: 0"
    names = {"built_in": "ddpg", "copy": "copied:DDPG", "counting": "copied:Counting"}
    entries = [f"{label}: {{algorithm: '{name}', {small}}}" for label, name in names.items()]
    algorithms = f"algorithms={{{', '.join(entries)}}}"
    report = lab.run(algorithms, "user_steps=320", "resources={backend: ray, max_concurrent: 1}")
    runs = {run["label"]: run for run in report["runs"]}

    observation = kuaisim.make("session", simulator, users=8).reset()
    actions = {
        label: kuaisim.load_policy(run["policy"]).act(observation) for label, run in runs.items()
    }
    assert torch.equal(actions["copy"], actions["built_in"])
    assert runs["copy"]["metrics"] == runs["built_in"]["metrics"]
    assert not torch.equal(actions["counting"], actions["built_in"])  # This one learns nothing.

    # Had a runner acted with a copy of the module, `update` would have counted no step.
    (counting,) = (run for run in runs_of(lab.uri, "e") if run.info.run_name == "counting seed 0")
    assert counting.data.metrics["train/acted"] == 320 / 16
