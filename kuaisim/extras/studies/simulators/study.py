"""Runs the comparison of simulators. Fits and scores are cached Ray tasks, and DDPG is trials."""

import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain, product
from typing import Any

import torch
from pydantic import Field, field_validator
from torch import Tensor

from kuaisim.core.paths import Location
from kuaisim.core.seeding import digest, generator
from kuaisim.core.serialization import MANIFEST
from kuaisim.core.settings import Seeds
from kuaisim.data.dataset import Dataset
from kuaisim.data.readers.kuairec import read_labels
from kuaisim.data.synthetic import SyntheticLog
from kuaisim.envs.users import CohortSettings
from kuaisim.evaluation.evaluate import EvaluationSettings, evaluate
from kuaisim.evaluation.leaderboard import over_seeds
from kuaisim.extras.speed.bench import env_rate
from kuaisim.extras.studies.results import StudyResult, publish
from kuaisim.extras.studies.simulators.findings import (
    DDPG_PREFIX,
    REWARD,
    TRUTH,
    TRUTH_RESAMPLED,
    LogResult,
    ModelResult,
    RankAgreement,
    SimulatorFindings,
)
from kuaisim.extras.studies.worlds import StudyWorld, kuairec_world, synthetic_world
from kuaisim.platform.config.experiment import Experiment
from kuaisim.platform.config.run_config import RunConfig
from kuaisim.platform.execution.cached_tasks import CachedTask, run_cached
from kuaisim.platform.execution.driver import Driver, Failure, ProgressReporter, open_driver
from kuaisim.platform.execution.pending_trials import run_pending
from kuaisim.platform.execution.simulator_cache import copy_for_workers, fingerprint, fit_key
from kuaisim.platform.execution.trial_spec import PlannedTrial, plan
from kuaisim.platform.storage.layout import Storage
from kuaisim.ranking.topk import TopKRanker
from kuaisim.reporting.fidelity.record import fit_record
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.fit import FitConfig, FitSettings, fit_dataset
from kuaisim.simulator.models.registry import FITTED
from kuaisim.simulator.observation import FEEDBACK, ITEMS
from kuaisim.simulator.simulator import Simulator, load_simulator


def baselines_to_rank(catalogue: Catalogue) -> dict[str, str | Callable[[Tensor], Tensor]]:
    """Return eight policies by name, in forms that `evaluate` takes."""
    ranker = catalogue.ranker
    primary = catalogue.behaviours.primary_index
    quality = ranker.item_scores[:, primary]
    size = CohortSettings().slate_size

    def rank_by(item_scores: Tensor, taste_weight: float = 0) -> Callable[[Tensor], Tensor]:
        vectors = torch.column_stack([taste_weight * ranker.content, item_scores])
        return partial(slates, TopKRanker(vectors))

    def slates(top: TopKRanker, observation: Tensor) -> Tensor:
        labels = (observation[:, FEEDBACK] >> primary & 1).float()
        taste = ranker.taste(observation[:, ITEMS], labels)
        return top.forward(torch.column_stack([taste, torch.ones(len(taste))]), observation, size)

    noise = quality.std() * torch.randn(len(quality), generator=generator(0, "rules"))
    return {
        "worst_rate": rank_by(-catalogue.item_rates[:, primary]),
        "random": "random",
        "popular": "popular",
        "noisy_rate": rank_by(quality + 2 * noise),
        "taste_only": rank_by(1e-4 * noise, 1),  # Noise breaks ties between like items.
        "best_rate": "best_rate",
        "ranker": rank_by(quality, float(ranker.match_weights[primary])),
        "keen_ranker": rank_by(quality, 4 * float(ranker.match_weights[primary])),
    }


_DDPG = {
    "gamma": 0.5,
    "users": 256,
    "steps_per_sync": 8,
    "batch_size": 256,
    "actor_lr": 2.81e-4,
    "critic_lr": 1.77e-3,
    "noise": 0.186,
    "replay_size": 100_000,
}
"""A sweep in the default simulator found these. They are fixed, so new defaults change nothing."""
_REVISION = "0.1.0"
"""Change it when a change to the baselines alters their scores. Stored scores are then redone."""
_BENCH_SECONDS = 1

Key = tuple[str, str]
"""A world's name, and a model's."""


class SimulatorsStudy(RunConfig):
    name: str = "simulators-study"
    models: list[str] = Field(list(FITTED), min_length=1)
    seeds: Seeds = Field([0, 1, 2])
    """DDPG's seeds on the real log. Where the truth is known, only the first is used."""
    user_steps: int = Field(300_000, ge=1)
    evaluation: EvaluationSettings = EvaluationSettings()
    synthetic: SyntheticLog = SyntheticLog(users=6000, items=1000, platform="personalises")
    kuairec_density: float = Field(0.05, gt=0, le=1)

    @field_validator("models")
    @classmethod
    def _known(cls, models: list[str]) -> list[str]:
        for model in models:
            FitConfig.parse({"model": model})
        return list(dict.fromkeys(models))


def run_study(
    data: str | None,
    kuairec: str | None,
    study: SimulatorsStudy,
    reporter: ProgressReporter,
    rerun: bool,
) -> StudyResult:
    labels = read_labels(kuairec) if kuairec else None
    worlds = {"real": StudyWorld(FitSettings().dataset(data))} if data else {}
    worlds["synthetic"] = synthetic_world(study.synthetic)
    if labels:
        worlds["kuairec"] = kuairec_world(labels, study.kuairec_density)
    with open_driver(study, reporter) as driver:
        stages = _Stages(driver, study, worlds, rerun)
        failures = stages.fit() or stages.train() or stages.score()
        if failures:
            return StudyResult.failed(failures)
        findings = SimulatorFindings(
            {name: stages.result(name) for name in worlds}, study.user_steps
        )
        return publish(driver, findings, digest(stages.fingerprints)[:16])


class _Stages:
    """`fit`, `train` and `score` run in that order, and each returns its failures."""

    def __init__(
        self, driver: Driver, study: SimulatorsStudy, worlds: Mapping[str, StudyWorld], rerun: bool
    ) -> None:
        self._driver = driver
        self._study = study
        self._worlds = worlds
        self._rerun = rerun
        self._keys: list[Key] = list(product(worlds, study.models))
        self.fingerprints = {name: fingerprint(world.dataset) for name, world in worlds.items()}
        self._fits: dict[Key, dict[str, Any]] = {}
        self._simulators: dict[Key, Simulator] = {}
        self._trials: dict[Key, list[PlannedTrial]] = {}
        self._rewards: dict[Key, dict[str, float]] = {}

    def fit(self) -> list[Failure]:
        """Fit each model to each world's log."""
        driver = self._driver
        tasks = []
        datasets = {name: world.dataset for name, world in self._worlds.items()}
        for world, model in self._keys:
            config = FitConfig(model=model)
            identity = {"fit": fit_key(self.fingerprints[world], config)}
            work = partial(_fit, world, config, driver.storage)
            tasks.append(CachedTask(f"{world} {model}", identity, work, [model]))
            stored = driver.storage.task_result(self._study.name, tasks[-1].id)
            old = stored.read("result")
            if old and not (self._folder(old["result"]) / MANIFEST).is_file():
                stored.file.delete()  # Its simulator has been deleted, so fit it again.
        done = run_cached(driver, "fits", tasks, self._rerun, lambda waiting: [datasets])
        for key, result in zip(self._keys, done.results, strict=True):
            if result is not None:
                simulator = load_simulator(self._folder(result))
                self._simulators[key] = simulator
                self._fits[key] = result
                driver.register_simulator(simulator)
                driver.record(fit_record(simulator, files={}))
        return done.failures

    def train(self) -> list[Failure]:
        """Train DDPG in each fitted simulator."""
        study = self._study
        half_way = math.ceil(study.user_steps / 2)
        for (world, model), simulator in self._simulators.items():
            experiment = Experiment(
                name=study.name,
                resources=study.resources,
                simulator=str(self._folder(self._fits[world, model])),
                task="session",
                algorithms={f"{world} {DDPG_PREFIX}{model}": {"algorithm": "ddpg", **_DDPG}},
                seeds=study.seeds[:1] if self._worlds[world].truth else study.seeds,
                user_steps=study.user_steps,
                evaluation={"every": half_way, **study.evaluation.model_dump()},
            )
            self._trials[world, model] = plan(experiment, simulator)
        trials = list(chain(*self._trials.values()))
        queue = run_pending(self._driver, trials, self._rerun)
        return [
            queue.failure(trial) for trial in trials if not self._driver.folder(trial.spec).result()
        ]

    def score(self) -> list[Failure]:
        """Where the truth is known, score all the policies in it and in each fitted simulator."""
        tasks = {}
        seed = self._study.evaluation.seed
        for name, world in self._worlds.items():
            if world.truth is None:
                continue
            for model in self._study.models:
                simulator = self._simulators[name, model]
                tasks[name, model] = self._score_task(name, model, simulator, seed)
            tasks[name, TRUTH] = self._score_task(name, TRUTH, world.truth, seed)
            tasks[name, TRUTH_RESAMPLED] = self._score_task(
                name, TRUTH_RESAMPLED, world.truth, seed + 1
            )
        done = run_cached(self._driver, "scores", list(tasks.values()), self._rerun)
        self._rewards = dict(zip(tasks, done.results, strict=True))
        return done.failures

    def _score_task(self, world: str, judge: str, simulator: Simulator, seed: int) -> CachedTask:
        driver, evaluation = self._driver, self._study.evaluation
        specs = {
            DDPG_PREFIX + model: self._trials[world, model][0].spec for model in self._study.models
        }
        trained = {
            label: str(driver.folder(spec).checked_policy()) for label, spec in specs.items()
        }
        key = {
            "judge": simulator.checksum,
            "trials": [spec.id for spec in specs.values()],
            "version": _REVISION,
            **evaluation.identifying_values(),
            "seed": seed,
        }
        cohort = evaluation.model_dump() | {"seed": seed}
        work = partial(_score, driver.copy(simulator), trained, cohort)
        return CachedTask(f"{world} {judge}", key, work, [simulator.model_name])

    def result(self, world: str) -> LogResult:
        dataset = self._worlds[world].dataset
        models = self._study.models
        rewards = {judge: found for (name, judge), found in self._rewards.items() if name == world}
        judges = (*models, TRUTH_RESAMPLED) if rewards else ()
        trust = [RankAgreement.of(judge, rewards[judge], rewards[TRUTH]) for judge in judges]
        fitted = [self._fitted((world, model)) for model in models]
        return LogResult(dataset.name, len(dataset.rows), fitted, rewards, trust)

    def _fitted(self, key: Key) -> ModelResult:
        simulator = self._simulators[key]
        fitted = self._fits[key]
        assert simulator.report is not None
        responses = simulator.report.responses
        assert responses is not None
        primary = simulator.catalogue.behaviours.primary
        accuracy = responses.test[primary].simulator
        results = (self._driver.folder(trial.spec).result() for trial in self._trials[key])
        return ModelResult(
            model=key[1],
            simulator=str(self._folder(fitted)),
            validation_auc=responses.validation.auc[primary],
            auc=accuracy.auc,
            user_auc=accuracy.user_auc,
            log_loss=accuracy.log_loss,
            calibration_error=accuracy.calibration_error,
            drift_correlation=responses.drift.correlation if responses.drift else None,
            fit_seconds=fitted["seconds"],
            env_steps_per_s=fitted["env_steps_per_s"],
            ddpg=over_seeds([result.metrics for result in results if result]),
        )

    def _folder(self, fitted: Mapping[str, Any]) -> Location:
        return self._driver.storage.simulator(fitted["checksum"][:16])


def _fit(world: str, config: FitConfig, storage: Storage, datasets: Mapping[str, Dataset]) -> Any:
    began = time.process_time()
    simulator = fit_dataset(datasets[world], config)
    result = {"checksum": simulator.checksum, "seconds": time.process_time() - began}
    copy_for_workers(simulator, storage)
    return result | {"env_steps_per_s": env_rate(simulator, "session", _BENCH_SECONDS)}


def _score(folder: Location, trained: Mapping[str, str], cohort: Mapping[str, Any]) -> Any:
    simulator = load_simulator(folder)
    return {
        name: evaluate(policy, simulator, "session", **cohort).metrics[REWARD]["mean"]
        for name, policy in {**baselines_to_rank(simulator.catalogue), **trained}.items()
    }
