"""A user's folder with an experiment of heuristics in it. Running that starts no Ray."""

import importlib
import json
import shutil
import sys
from pathlib import Path

import yaml

from kuaisim.platform.storage.layout import Storage

RULE = """
import torch
from kuaisim.extend import LeaveRule

class Rule(LeaveRule):
    def start(self, users):
        return torch.zeros(len(users))
    def step(self, state, l_reward, feedback, luck):
        return state + 1, state + 1 >= {depth}
"""


class Lab:
    def __init__(self, cli, simulator_folder, database):
        self.cli, self.uri = cli, Storage("runs").database_uri
        values = {"name": "e", "simulator": str(simulator_folder), "task": "session"}
        values |= {"algorithms": {"popular": None}, "user_steps": 1, "evaluation": {"users": 8}}
        Path("e.yaml").write_text(yaml.safe_dump(values))
        Path("runs").mkdir()
        shutil.copy(database, "runs/mlflow.db")

    def json(self, *arguments, code=0):
        found, out, self.err = self.cli(*arguments, "--json")
        assert found == code, self.err
        return json.loads(out)

    def run(self, *overrides, code=0):
        return self.json("run", "e.yaml", *overrides, code=code)

    def write(self, module, source):
        Path(f"{module}.py").write_text(source)
        sys.modules.pop(module, None)  # An earlier test may have imported it from its own folder.
        importlib.invalidate_caches()
