"""A dry run trains each plug-in algorithm up to its first update."""

import pytest

MINE = """
from kuaisim.algorithms.ddpg import DDPG
from kuaisim.extend import Decision

class Mine(DDPG):
    {method}
"""
ARGUMENTS = ("algorithms={mine: {algorithm: 'first_update:Mine', warmup: 0}}", "--dry-run")


@pytest.mark.parametrize(
    ("method", "note"),
    [
        ("pass", "mine acted and made its first update"),
        ("def update(self, batch): return {}", "its first update changed no weight"),
        ("task_defaults = {'session': {'updates_per_step': 1e-6}}", "`update` has not been tried"),
    ],
)
def test_it_says_how_far_a_plug_in_got(lab, method, note):
    lab.write("first_update", MINE.format(method=method))
    assert note in " ".join(lab.run(*ARGUMENTS)["notes"])


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("def update(self, batch): return batch.rewrd", "first_update.py, line 6"),
        ("def update(self, batch): pass", "update returned None"),
        ("learning_only = ('actor',)", "no attribute 'actor'"),
        ("def update(self, batch): return {'loss': float('nan')}", "training diverged"),
        ("def act(self, observation, exploration=None): return Decision(observation)", "shape"),
    ],
)
def test_a_fault_gets_one_message(lab, method, message):
    lab.write("first_update", MINE.format(method=method))
    code, _, err = lab.cli("run", "e.yaml", *ARGUMENTS)
    assert (code, "algorithms.mine: " in err, message in err) == (2, True, True), err


def test_a_budget_that_the_workers_spend_on_warming_up_gets_a_note(lab):
    def notes(workers):
        given = ["algorithms={td3: }", "user_steps=200_000", f"resources.workers={workers}"]
        return " ".join(lab.run(*given, "--dry-run")["notes"])

    assert "td3 makes no update in its first 262,144 user-steps" in notes(128)
    assert "makes no update" not in notes(2)
