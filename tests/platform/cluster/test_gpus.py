"""Which GPUs a trial asks for."""

import pytest
import ray
import torch

from kuaisim import InputError
from kuaisim.platform.cluster.capacity import GpuNode, gpus_per_learner
from kuaisim.platform.config.experiment import Experiment
from kuaisim.platform.config.run_config import Resources
from kuaisim.platform.execution.run import run_experiment
from tests.platform.helpers import ProgressReporter

GB = 2**30


@pytest.mark.parametrize(
    ("nodes", "at_once"),
    [
        ([GpuNode("workstation", cpus=24, gpus=1, memory=48 * GB)], 24),
        ([GpuNode("small card", cpus=24, gpus=1, memory=6 * GB)], 4),
        ([GpuNode("server", cpus=14, gpus=2, memory=80 * GB)], 7),
        ([GpuNode("no cores", cpus=0, gpus=1, memory=GB // 2)], 1),
    ],
)
def test_auto_shares_a_gpu_among_as_many_trials_as_cores_and_memory_allow(nodes, at_once):
    share = gpus_per_learner(Resources(workers=1), nodes, pytest.fail)
    assert int(1 / share) == at_once


def test_auto_takes_a_gpu_only_for_workers_learners_or_compile():
    assert not any(Resources(**given).may_use_gpus for given in ({}, {"env_runners": 2}))
    assert not Resources(workers=1, gpus_per_learner=0).may_use_gpus
    for name in ("workers", "learners", "compile", "gpus_per_learner"):
        assert Resources(**{name: 1}).may_use_gpus


def test_several_learners_get_a_gpu_each_and_one_learner_never_two():
    nodes, said = [GpuNode("server", cpus=8, gpus=2, memory=8 * GB)], []
    shares = [gpus_per_learner(Resources(learners=n), nodes, pytest.fail) for n in (2, 3)]
    assert (shares, gpus_per_learner(Resources(), [], pytest.fail)) == ([1, 0], 0)
    assert gpus_per_learner(Resources(gpus_per_learner=2), nodes, said.append) == 1
    assert "reserves 1, not 2" in said[0]


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use this machine's GPU")
@pytest.mark.cluster
def test_a_gpu_that_ray_counts_and_torch_cannot_use_is_left_alone(
    no_ray, simulator_folder, tmp_path
):
    """This is what Ray reports on Apple silicon, or beside a CPU build of torch."""
    values = {"name": "e", "simulator": str(simulator_folder), "storage": str(tmp_path)}
    values |= {"task": "session", "algorithms": {"ddpg": {}}, "user_steps": 1}
    values |= {"evaluation": {"users": 8}}
    reporter = ProgressReporter()
    ray.init(num_cpus=1, num_gpus=1, include_dashboard=False, log_to_driver=False)
    try:
        with pytest.raises(InputError, match=r"gpus_per_learner: Ray counts a GPU .* or give 0"):
            run_experiment(
                Experiment.parse(values | {"resources": {"gpus_per_learner": 1}}), reporter
            )
        report = run_experiment(Experiment.parse(values | {"resources": {"workers": 1}}), reporter)
    finally:
        ray.shutdown()
    assert (report.failures, len(report.runs)) == ([], 1)
    assert sum("Training on the CPU" in line for line in reporter.said) == 1
