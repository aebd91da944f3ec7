"""`fit`, the envs and each update rule, off the CPU."""

import json
import subprocess
import sys
from pathlib import Path

import gymnasium
import pytest
import torch

import kuaisim
from kuaisim.algorithms.registry import ALGORITHMS
from kuaisim.data.synthetic import SyntheticLog

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def python(*arguments):
    root = Path(__file__).parents[2]
    return subprocess.run([sys.executable, *arguments], cwd=root, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("device", "tolerance"), [("emulated", 1e-5), pytest.param("cuda", 0.02, marks=NO_GPU)]
)
@pytest.mark.learning
def test_a_device_agrees_with_the_cpu(tmp_path, device, tolerance, monkeypatch):
    # The native kernels round differently, which Adam magnifies. They have their own tests.
    monkeypatch.setenv("KUAISIM_KERNELS", "torch")
    SyntheticLog(users=400, items=120).write(tmp_path)
    done = python("-m", "tests.on_device", tmp_path, device)
    assert done.returncode == 0, done.stderr
    gaps = json.loads(done.stdout)
    assert {name: gap for name, gap in gaps.items() if not gap < tolerance} == {}


@pytest.mark.parametrize("device", ["emulated", pytest.param("cuda", marks=NO_GPU)])
@pytest.mark.learning
def test_training_on_a_device_makes_no_host_waits(simulator_folder, device):
    done = python("-m", "tests.resident", simulator_folder, device)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    # These two learn from whole sessions or episodes, whose sizes depend on the values.
    for name in ("topk_reinforce session", "cem retention"):
        assert found.pop(name)["waits"]
    for name in [it for it in found if it.endswith("candidates")]:  # These may wait.
        assert found.pop(name)["learned"]
    assert {
        name: result for name, result in found.items() if result["waits"] or not result["learned"]
    } == {}


@pytest.mark.integration
def test_every_learner_trains_with_only_its_updates_on_a_gpu(simulator_folder, tmp_path):
    done = python("-m", "tests.gpu_machine", simulator_folder, tmp_path)
    assert done.returncode == 0, done.stderr
    errors = json.loads(done.stdout.splitlines()[-1])
    assert {*ALGORITHMS, "reward_ranker:RewardRanker candidates"} <= errors.keys()
    assert {name: error for name, error in errors.items() if error} == {}


@pytest.mark.learning
def test_check_device_passes_on_the_cpu_without_importing_ray(simulator_folder):
    arguments = ["check-device", "cpu", "--simulator", str(simulator_folder), "--users", "64"]
    script = "import sys; sys.modules['ray'] = sys.modules['mlflow'] = None\n"
    script += "from kuaisim.cli.app import main; main()"
    done = python("-c", script, *arguments, "--seconds", "0", "--json")
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["checks"]["share of feedback unlike the CPU's"]["value"] == 0
    assert min(found["rates"][0].values()) > 0


def test_the_second_device_refuses_a_misplaced_tensor():
    script = "from tests.second_device import *; Factories().__enter__()\n"
    done = python("-c", script + "torch.ones(2, device=DEVICE) + torch.ones(2)")
    assert "mixes the CPU with the device" in done.stderr


@pytest.mark.parametrize("device", ["cuda:99", "gpu", "meta"])
def test_a_device_that_is_not_there_is_refused(simulator, device):
    with pytest.raises(kuaisim.InputError, match="cannot be used here"):
        kuaisim.make("session", simulator, device=device)


def test_the_numpy_adapters_take_no_device(simulator):
    with pytest.raises(kuaisim.InputError, match=r"use `kuaisim\.make`"):
        gymnasium.make("KuaiSim/Session-v0", simulator=simulator, device="cpu")
