"""Runs the comparison of simulators. Fits and scores are cached Ray tasks, and DDPG is trials."""

import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from pydantic import Field, field_validator
from torch import Tensor

from kuaisim.core.paths import Location
from kuaisim.core.seeding import digest, generator
from kuaisim.core.serialization import MANIFEST
from kuaisim.core.settings import Seeds
from kuaisim.core.temporary import temporary_folder
from kuaisim.data.behaviours import Behaviours
from kuaisim.data.dataset import Dataset, RawLog, Rows
from kuaisim.data.prepare import prepare
from kuaisim.data.readers.kuairec_labels import Labels, read_labels
from kuaisim.data.readers.registry import LoadSettings
from kuaisim.data.synthetic import SyntheticLog
from kuaisim.envs.users import CohortSettings
from kuaisim.evaluation.evaluate import EvaluationSettings, evaluate
from kuaisim.evaluation.leaderboard import over_seeds
from kuaisim.extras.speed.bench import env_rate
from kuaisim.extras.studies.kuairec.sparse_data import draw_cells, item_weights
from kuaisim.extras.studies.results import StudyResult, publish, settings_of
from kuaisim.extras.studies.simulators import results as page
from kuaisim.extras.studies.simulators.results import (
    DDPG_PREFIX,
    REWARD,
    TRUTH,
    TRUTH_RESAMPLED,
    LogResult,
    ModelResult,
    RankAgreement,
)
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
from kuaisim.simulator.fit import FitConfig, fit, true_simulator
from kuaisim.simulator.fit_log import FitSettings
from kuaisim.simulator.models.known_truth import GroundTruthModel, LabelMatrixModel
from kuaisim.simulator.models.registry import FITTED
from kuaisim.simulator.observation import FEEDBACK, ITEMS
from kuaisim.simulator.simulator import Simulator, load_simulator


def rule_based_policies(catalogue: Catalogue) -> dict[str, str | Callable[[Tensor], Tensor]]:
    """Return eight policies by name, in forms that `evaluate` takes."""
    ranker, primary = catalogue.ranker, catalogue.behaviours.primary_index
    quality, size = ranker.item_scores[:, primary], CohortSettings().slate_size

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


@dataclass(frozen=True)
class StudyWorld:
    dataset: Dataset
    truth: Simulator | None = None


def synthetic_world(log: SyntheticLog) -> StudyWorld:
    with temporary_folder() as scratch:
        folder = scratch / "synthetic"
        log.write(folder)
        dataset = LoadSettings().dataset(folder)
    return StudyWorld(dataset, true_simulator(dataset, partial(GroundTruthModel.of, log.world())))


def kuairec_world(labels: Labels, density: float) -> StudyWorld:
    """The log is a part of the small matrix, drawn by positivity. The truth is all of it."""
    n_users, n_items = labels.positives.shape
    drawn = draw_cells(item_weights(labels, "positivity"), n_users, density, seed=0)
    table = pd.DataFrame(drawn.nonzero().numpy(), columns=["user", "item"])
    feedback, ids = labels.positives[drawn][:, None].numpy(), map(pd.RangeIndex, drawn.shape)
    read = {"rows": len(table), "users": n_users, "items": n_items}
    tags = [np.flatnonzero(has).tolist() for has in labels.tags.numpy()]
    log = RawLog(
        name="KuaiRec, a biased part",
        files=(),
        behaviours=Behaviours(names=("like",), primary="like"),
        rows=Rows(next(ids), next(ids), table, feedback, read, dropped={}, duplicates=0),
        user_features=pd.DataFrame(),
        item_features=pd.DataFrame({"tag": tags}),
        session_rule="none",
    )
    dataset = prepare(log)
    users, items = (torch.tensor(it.to_numpy()) for it in (dataset.user_ids, dataset.item_ids))
    truth = partial(LabelMatrixModel.of, labels.positives[users][:, items, None])
    return StudyWorld(dataset, true_simulator(dataset, truth))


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
"""Change it when a change to the rules alters their scores. Stored scores are then redone."""
_BENCH_SECONDS = 1
_METRICS = ("auc", "user_auc", "log_loss", "calibration_error")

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
        return list({model: FitConfig.parse({"model": model}) for model in models})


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
        if failures := stages.fit() or stages.train() or stages.score():
            return StudyResult.failed(failures)
        found = {name: stages.findings(name) for name in worlds}
        parts, data_key = page.parts(settings_of(study), found), digest(stages.fingerprints)[:16]
        file = publish(driver, page.TITLE, data_key, parts, page.summary_metrics(found))
    document = {"page": file, "settings": settings_of(study)}
    document |= {name: asdict(findings) for name, findings in found.items()}
    return StudyResult(document, page.tables(found), [])


class _Stages:
    """`fit`, `train` and `score` run in that order, and each returns its failures."""

    def __init__(
        self, driver: Driver, study: SimulatorsStudy, worlds: Mapping[str, StudyWorld], rerun: bool
    ) -> None:
        self._driver, self._study, self._worlds, self._rerun = driver, study, worlds, rerun
        self._keys: list[Key] = list(product(worlds, study.models))
        self.fingerprints = {name: fingerprint(world.dataset) for name, world in worlds.items()}
        self._fits: dict[Key, dict[str, Any]] = {}
        self._simulators: dict[Key, Simulator] = {}
        self._trials: dict[Key, list[PlannedTrial]] = {}
        self._rewards: dict[Key, dict[str, float]] = {}

    def fit(self) -> list[Failure]:
        driver, tasks = self._driver, []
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
                simulator = self._simulators[key] = load_simulator(self._folder(result))
                self._fits[key] = result
                driver.register_simulator(simulator)
                driver.record(fit_record(simulator, files={}))
        return done.failures

    def train(self) -> list[Failure]:
        study = self._study
        for (world, model), simulator in self._simulators.items():
            experiment = Experiment(
                name=study.name,
                resources=study.resources,
                simulator=str(self._folder(self._fits[world, model])),
                task="session",
                algorithms={f"{world} {DDPG_PREFIX}{model}": {"algorithm": "ddpg", **_DDPG}},
                seeds=study.seeds[:1] if self._worlds[world].truth else study.seeds,
                user_steps=study.user_steps,
                evaluation={"every": -(-study.user_steps // 2), **study.evaluation.model_dump()},
            )
            self._trials[world, model] = plan(experiment, simulator)
        trials = [trial for each in self._trials.values() for trial in each]
        queue = run_pending(self._driver, trials, self._rerun)
        return [queue.failure(it) for it in trials if not self._driver.folder(it.spec).result()]

    def score(self) -> list[Failure]:
        driver, tasks = self._driver, {}
        for name, world in self._worlds.items():
            if world.truth is None:
                continue
            simulators = {model: self._simulators[name, model] for model in self._study.models}
            specs = {DDPG_PREFIX + model: self._trials[name, model][0].spec for model in simulators}
            policies = {
                label: str(driver.folder(it).checked_policy()) for label, it in specs.items()
            }
            simulators |= dict.fromkeys((TRUTH, TRUTH_RESAMPLED), world.truth)
            for model, simulator in simulators.items():
                seed = {"seed": self._study.evaluation.seed + (model == TRUTH_RESAMPLED)}
                cohort = self._study.evaluation.model_dump() | seed
                key: dict[str, Any] = {"judge": simulator.checksum}
                key |= {"trials": [it.id for it in specs.values()]}
                key |= {"version": _REVISION, **self._study.evaluation.identifying_values(), **seed}
                work = partial(_score, driver.copy(simulator), policies, cohort)
                plugins = [simulator.model_name]
                tasks[name, model] = CachedTask(f"{name} {model}", key, work, plugins)
        done = run_cached(driver, "scores", list(tasks.values()), self._rerun)
        self._rewards = dict(zip(tasks, done.results, strict=True))
        return done.failures

    def findings(self, world: str) -> LogResult:
        dataset, models = self._worlds[world].dataset, self._study.models
        rewards = {model: it for (name, model), it in self._rewards.items() if name == world}
        compared = (*models, TRUTH_RESAMPLED) if rewards else ()
        trust = [RankAgreement.of(it, rewards[it], rewards[TRUTH]) for it in compared]
        fitted = [self._fitted((world, model)) for model in models]
        return LogResult(dataset.name, len(dataset.rows), fitted, rewards, trust)

    def _fitted(self, key: Key) -> ModelResult:
        simulator, fitted = self._simulators[key], self._fits[key]
        report, primary = simulator.fit_report, simulator.catalogue.behaviours.primary
        results = (self._driver.folder(trial.spec).result() for trial in self._trials[key])
        return ModelResult(
            model=key[1],
            simulator=str(self._folder(fitted)),
            validation_auc=report["validation"]["auc"][primary],
            **{metric: report[metric][primary] for metric in _METRICS},
            drift_correlation=report["drift"]["correlation"],
            fit_seconds=fitted["seconds"],
            env_steps_per_s=fitted["env_steps_per_s"],
            ddpg=over_seeds([result.metrics for result in results if result]),
        )

    def _folder(self, fitted: Mapping[str, Any]) -> Location:
        return self._driver.storage.simulator(fitted["checksum"][:16])


def _fit(world: str, config: FitConfig, storage: Storage, datasets: Mapping[str, Dataset]) -> Any:
    began = time.process_time()
    simulator = fit(datasets[world], config)
    result = {"checksum": simulator.checksum, "seconds": time.process_time() - began}
    copy_for_workers(simulator, storage)
    return result | {"env_steps_per_s": env_rate(simulator, "session", _BENCH_SECONDS)}


def _score(folder: Location, trained: Mapping[str, str], cohort: Mapping[str, Any]) -> Any:
    simulator = load_simulator(folder)
    return {
        name: evaluate(policy, simulator, "session", **cohort).metrics[REWARD]["mean"]
        for name, policy in {**rule_based_policies(simulator.catalogue), **trained}.items()
    }
