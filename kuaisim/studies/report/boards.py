"""Sorting experiments' runs into those that may be ranked together."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from kuaisim.algorithms.references import REFERENCE_NAMES
from kuaisim.determinism import digest
from kuaisim.errors import InputError
from kuaisim.platform.recorded import Recorded, Records, of_latest_command
from kuaisim.studies.report.standings import Standing, standings


@dataclass(frozen=True)
class Board:
    """Runs of one simulator, task, env and evaluation cohort."""

    name: str
    """What tells it from the task's other boards."""
    task: str
    preset: str
    conditions: dict[str, str]
    rows: list[Standing]
    runs: dict[str, list[Recorded]]
    """By label. A reference that was not in the experiment has none."""


@dataclass(frozen=True)
class Report:
    names: Sequence[str]
    records: Records
    boards: list[Board]
    searches: list[list[Recorded]]
    """The trials of each searched label."""


def read_report(records: Records, names: Sequence[str]) -> Report:
    names, finished, searched = list(dict.fromkeys(names)), [], []
    for name in names:
        trials = records.trials(records.experiment(name or " "))
        done = [run for run in trials if run.tags["stage"] == "run" and run.metrics]
        search = [run for run in trials if run.tags["stage"] == "search"]
        if not done:
            raise InputError(f"{name} has no finished runs to rank. Finish its `run` or `sweep`.")
        finished += done
        searched += search
    groups = _grouped(finished, lambda run: run.conditions)
    boards = [_board(records, group, _name(group[0], [it[0] for it in groups])) for group in groups]
    searches = _grouped(searched, lambda run: [run.experiment, run.row, run.conditions["task"]])
    return Report(names, records, boards, [of_latest_command(trials) for trials in searches])


def _board(records: Records, runs: list[Recorded], name: str) -> Board:
    labelled, first = _rows(runs), runs[0]
    rows = {
        label: {int(run.params["seed"]): records.score(run) for run in seeds}
        for label, seeds in labelled.items()
    }
    listed = {run.params["algorithm"] for seeds in labelled.values() for run in seeds}
    references = next(filter(None, map(records.references, runs)), {})
    for reference, score in references.items():
        if reference not in listed:
            rows[f"{reference} (reference)" if reference in rows else reference] = {0: score}
    task, preset = first.params["task"], first.params["env.preset"]
    return Board(name, task, preset, first.conditions, standings(task, rows), labelled)


def _rows(runs: list[Recorded]) -> dict[str, list[Recorded]]:
    """Each label's runs, one a seed, with the settings that its experiment last gave it."""
    present = []
    for group in _grouped(runs, lambda run: [run.experiment, run.row]):
        latest = max(group, key=lambda run: run.listed).variant
        present += [run for run in group if run.variant == latest]
    rows = {}
    for namesakes in _grouped(present, lambda run: run.row):
        variants = _grouped(
            namesakes, lambda run: run.params["algorithm"] if _is_reference(run) else run.variant
        )
        for group in variants:
            label = group[0].row + f" ({group[0].experiment})" * (len(variants) > 1)
            seeds = list({run.params["seed"]: run for run in group}.values())
            rows[label] = seeds if group[0].learns else seeds[:1]
    return rows


def _is_reference(run: Recorded) -> bool:
    """No budget changes one."""
    return run.params["algorithm"] in REFERENCE_NAMES


def _name(run: Recorded, others: Sequence[Recorded]) -> str:
    """The simulator's, and whatever else differs among the boards of that task and simulator."""

    def described(it: Recorded) -> dict[str, str]:
        return {"model": it.tags["model"], **it.conditions}

    def kind(it: Recorded) -> tuple[str, ...]:
        return it.params["task"], it.tags["simulator"], it.params["env.preset"]

    own, rivals = described(run), [described(it) for it in others if kind(it) == kind(run)]
    differing = {
        key: it for key, it in own.items() if any(rival.get(key) != it for rival in rivals)
    }
    if checksum := differing.pop("simulator_checksum", None):
        alike = [it for it in rivals if it["model"] == own["model"]]
        if any(it["simulator_checksum"] != checksum for it in alike):
            differing["checksum"] = checksum[:8]
    words = [f"{key}={value}" for key, value in differing.items()]
    return " ".join(
        [run.tags["simulator"], *["(paper preset)"] * (own["env.preset"] == "paper"), *words]
    )


def _grouped(runs: Iterable[Recorded], key: Callable[[Recorded], object]) -> list[list[Recorded]]:
    groups = defaultdict(list)
    for run in runs:
        groups[digest(key(run))].append(run)
    return list(groups.values())
