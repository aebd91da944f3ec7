"""A sweep: search, write the best settings as an experiment file, and run that on fresh seeds."""

from dataclasses import dataclass, replace
from typing import Any

from kuaisim.core.errors import InputError
from kuaisim.platform.config.experiment import Experiment, as_yaml
from kuaisim.platform.config.run_config import needs_ray
from kuaisim.platform.config.search_spaces import Values, filled
from kuaisim.platform.execution.driver import (
    Failure,
    ProgressReporter,
    load_or_fit_simulator,
    open_driver,
)
from kuaisim.platform.execution.run import ExperimentResult, run_trials
from kuaisim.platform.execution.trial_spec import plan
from kuaisim.platform.sweeps.controller import SweepController
from kuaisim.platform.sweeps.journal import SweepTrial
from kuaisim.platform.sweeps.sampler import Sampler
from kuaisim.policies.resolve import is_evaluation_only

_NO_SCORE = "no trial got a score. Fix the failures, or raise sweep.minutes."


@dataclass(frozen=True, kw_only=True)
class SweepResult(ExperimentResult):
    """The inherited `runs` are those of the best settings."""

    trials: list[SweepTrial]
    best: dict[str, SweepTrial]
    experiment_file: str | None
    """None if no trial of the search got a score."""


def run_sweep(
    experiment: Experiment, reporter: ProgressReporter, rerun: bool = False
) -> SweepResult:
    """Search each label's settings, and then run the best ones as an ordinary experiment."""
    if experiment.resources.backend == "local":  # Refuse it before anything is fitted.
        raise needs_ray("a sweep")
    fit_point, _ = experiment.by_fit()[0]
    if fit_point:
        raise InputError(
            "fit: rewards in different simulators do not compare, so a sweep cannot choose among "
            "fits. Give one, or run the grid with `kuaisim run`."
        )
    samplers = _samplers(experiment)
    for label, sampler in samplers.items():
        if sampler.limit < sampler.grid_size:
            points = f"{sampler.grid_size} grid points"
            reporter.notify(f"sweep.trials covers only {sampler.limit} of {label}'s {points}.")
    source = load_or_fit_simulator(experiment, reporter)
    with open_driver(experiment, reporter) as driver:
        driver.register_simulator(source.simulator, source.scored_in)
        controller = SweepController(driver, experiment, source, samplers, rerun)
        controller.run()
        best = {}
        failures = controller.failures()
        for label in samplers:
            winner = controller.best(label)
            if winner:
                best[label] = winner
            else:
                name = f"the search of {label}"
                failures.append(Failure(name, label, controller.seed(label), "", _NO_SCORE))
        result = ExperimentResult.empty(experiment, source)
        file = None
        if best:
            document = _best_experiment(experiment, controller, best, samplers)
            file = driver.storage.experiment(experiment.name) / "best.yaml"
            file.write(as_yaml(document).encode())
            winners = plan(Experiment.parse(document), source.simulator, None, source.scored_in)
            run_trials(result, driver, winners, source, rerun)
    result = replace(result, failures=failures + result.failures).with_mlflow(driver)
    return SweepResult(
        **vars(result),
        trials=controller.trials,
        best=best,
        experiment_file=str(file) if file else None,
    )


def _samplers(experiment: Experiment) -> dict[str, Sampler]:
    """Make a sampler for each learning algorithm that has a search space."""
    samplers = {}
    for label in experiment.algorithms:
        spaces = experiment.spaces(label)
        names = {single.entries[label].algorithm for single in experiment.representatives(label)}
        if spaces and not any(map(is_evaluation_only, names)):
            samplers[label] = Sampler(spaces, experiment.sweep, label)
        elif spaces != experiment.spaces():
            raise InputError(f"algorithms.{label}: a baseline cannot be searched. List it alone.")
    if not samplers:
        raise InputError(
            "no learner has a search space. Write one in place of a setting's value, as in "
            "`gamma: {uniform: [0, 0.99]}`, or use `kuaisim run`."
        )
    return samplers


def _best_experiment(
    experiment: Experiment,
    controller: SweepController,
    best: dict[str, SweepTrial],
    samplers: dict[str, Sampler],
) -> dict[str, Any]:
    """Combine each label's best settings with the env settings of the best trial overall."""
    values: Values = {}
    for trial in (*best.values(), controller.best()):
        if trial:
            values |= controller.values(trial)
    document = filled(experiment.model_dump(exclude_unset=True, exclude={"sweep", "user"}), values)
    for label in samplers.keys() - best.keys():
        del document["algorithms"][label]
    return {key: value for key, value in document.items() if value is not None}
