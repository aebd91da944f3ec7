"""A sweep: search, write the best settings as an experiment file, and run that on fresh seeds."""

from dataclasses import dataclass
from typing import Any

from kuaisim.core.errors import InputError
from kuaisim.evaluation.external_rankers import is_fixed
from kuaisim.platform.config.experiment import Experiment
from kuaisim.platform.config.loader import as_yaml
from kuaisim.platform.config.search_spaces import Values, filled
from kuaisim.platform.execution.driver import Failure, ProgressReporter, checked_source, driving
from kuaisim.platform.execution.run import ExperimentResult, run_trials
from kuaisim.platform.sweeps.controller import Candidate, SweepController
from kuaisim.platform.sweeps.sampler import Sampler


@dataclass(frozen=True)
class SweepResult(ExperimentResult):
    """Its runs are those of the best settings."""

    trials: list[Candidate]
    best: dict[str, Candidate]
    """By label."""
    experiment_file: str | None
    """None if no trial of the search got a score."""


def run_sweep(
    experiment: Experiment, reporter: ProgressReporter, rerun: bool = False
) -> SweepResult:
    searches = _searches(experiment)
    for label, search in searches.items():
        if search.limit < search.cells:
            reporter.say(
                f"sweep.trials covers only {search.limit} of {label}'s {search.cells} cells."
            )
    source = checked_source(experiment, reporter)
    with driving(experiment, reporter) as driver:
        driver.use(source.simulator)
        searching = SweepController(driver, experiment, source.simulator, searches, rerun)
        searching.run()
        best = {label: found for label in searches if (found := searching.best(label))}
        failures = searching.failures()
        failures += [
            Failure(f"the search of {label}", label, searching.seed(label), "", _NO_SCORE)
            for label in searches
            if label not in best
        ]
        report, file = ExperimentResult.empty(experiment, source), None
        if best:
            document = _best_file(experiment, searching, best, searches)
            file = driver.storage.experiment(experiment.name) / "best.yaml"
            file.write(as_yaml(document).encode())
            report = run_trials(driver, Experiment.parse(document), source, rerun)
    report = report.with_mlflow(driver)
    report.failures[:0] = failures
    return SweepResult(
        **vars(report),
        trials=searching.candidates,
        best=best,
        experiment_file=str(file) if file else None,
    )


_NO_SCORE = "no trial got a score. Mend the failures, or raise sweep.minutes."


def _searches(experiment: Experiment) -> dict[str, Sampler]:
    """For each learner that has a space to search."""
    searches = {}
    for label in experiment.algorithms:
        spaces = experiment.spaces(label)
        names = {corner.entries[label].algorithm for corner in experiment.corners(label)}
        if spaces and not any(map(is_fixed, names)):
            searches[label] = Sampler(spaces, experiment.sweep, label)
        elif spaces != experiment.spaces():
            raise InputError(f"algorithms.{label}: a reference cannot be searched. List it alone.")
    if not searches:
        raise InputError(
            "no learner has a search space. Write one in place of a setting's value, as in "
            "`gamma: {uniform: [0, 0.99]}`, or use `kuaisim run`."
        )
    return searches


def _best_file(
    experiment: Experiment,
    searching: SweepController,
    best: dict[str, Candidate],
    searches: dict[str, Sampler],
) -> dict[str, Any]:
    """Each label's own best settings, in the env of the best trial of all."""
    values: Values = {}
    for candidate in (*best.values(), searching.best()):
        values |= searching.values(candidate) if candidate else {}
    document = filled(experiment.model_dump(exclude_unset=True, exclude={"sweep", "user"}), values)
    for label in searches.keys() - best.keys():
        del document["algorithms"][label]
    return {key: value for key, value in document.items() if value is not None}
