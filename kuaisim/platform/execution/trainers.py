"""Chooses and builds the RLlib Algorithm that trains a job."""

from typing import Any

from ray import tune

from kuaisim.algorithms.registry import algorithm_named
from kuaisim.algorithms.rllib.algorithm import BaseAlgorithm
from kuaisim.algorithms.rllib.data_parallel import DataParallelAlgorithm
from kuaisim.algorithms.rllib.module import AlgorithmSpec
from kuaisim.algorithms.rllib.runners_and_learners import ColumnarAlgorithm
from kuaisim.algorithms.rllib.stock import StockAlgorithm, stock_config
from kuaisim.algorithms.stock import STOCK, StockSettings
from kuaisim.core.plugins import is_plugin
from kuaisim.platform.execution.job import Job
from kuaisim.simulator.simulator import Simulator

RLlibTrainer = BaseAlgorithm | StockAlgorithm


def resources_of(job: Job) -> tune.PlacementGroupFactory:
    config = _config(job)
    request: Any = config.algo_class.default_resource_request(config.to_dict())
    assert isinstance(request, tune.PlacementGroupFactory)
    return request


def build_trainer(job: Job, simulator: Simulator) -> RLlibTrainer:
    spec, config = job.spec, _config(job)
    kind = algorithm_named(spec.algorithm)
    problem = (
        kind,
        kind.settings_type.parse(spec.settings),
        simulator,
        spec.task,
        job.env,
        spec.seed,
    )
    if spec.algorithm in STOCK:
        return StockAlgorithm(config, AlgorithmSpec.of(*problem))
    trainer: BaseAlgorithm = config.algo_class(config.problem(*problem))
    return trainer


def _config(job: Job) -> Any:
    spec, resources, gpus = job.spec, job.resources, job.gpus_per_learner
    separate = resources.env_runners, resources.learners, gpus
    if spec.algorithm in STOCK:
        return stock_config(spec.algorithm, StockSettings.parse(spec.settings), *separate)
    # Unasked, a worker is used only where it changes no number. On a GPU it draws other random
    # numbers, and a plug-in may rely on `act` being called on a copy of its networks.
    changes_no_number = not any(separate) and not is_plugin(spec.algorithm)
    if resources.workers or resources.compile or changes_no_number or spec.data:
        workers, compiles = spec.execution.get("workers", 1), spec.execution.get("compile", False)
        return DataParallelAlgorithm.get_default_config().data_parallel(workers, gpus, compiles)
    config = ColumnarAlgorithm.get_default_config().workers(*separate)
    config.overlap = resources.overlap
    return config
