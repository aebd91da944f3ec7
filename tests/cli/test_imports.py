"""A command loads only the heavy libraries that it uses, since each one delays its result."""

import subprocess
import sys

import pytest

HEAVY = {
    *("torch", "torch._dynamo", "pandas", "ray", "mlflow", "sklearn", "optuna"),
    *("scipy.stats", "scipy.optimize", "matplotlib"),
}
SCRIPT = f"""
import atexit, sys
atexit.register(lambda: print(*sorted({HEAVY} & sys.modules.keys())))
from kuaisim.cli.app import main
main()
"""


def imported_by(*arguments):
    command = [sys.executable, "-c", SCRIPT, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.splitlines()[-1].split())


def test_help_imports_nothing_heavy():
    assert imported_by("--help") == set()


def test_a_run_of_one_trial_needs_neither_ray_nor_torchs_compiler(lab):
    learner = "algorithms={ddpg: {users: 16, batch_size: 16, warmup: 0}}"
    assert imported_by("run", "e.yaml", learner, "user_steps=64") == {"torch", "pandas", "mlflow"}
    assert imported_by("report", "e") <= {"torch", "pandas", "mlflow"}


@pytest.mark.parametrize("arguments", [("evaluate", "popular"), ("compare", "random", "popular")])
def test_judging_a_policy_needs_no_platform(simulator_folder, arguments):
    given = "--simulator", simulator_folder, "--task", "session", "--users", 8
    assert imported_by(*arguments, *given) == {"torch", "pandas"}


def test_a_worker_imports_nothing_that_only_fitting_or_the_driver_needs():
    unneeded = {"sklearn", "scipy.stats", "mlflow", "plotly", "optuna"}
    script = (
        f"import sys, kuaisim.platform.execution.trainable; print({unneeded} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
