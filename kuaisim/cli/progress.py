"""Progress on standard error: bars on a terminal, and plain lines in a log."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Self

import typer
from rich.progress import (
    BarColumn,
    Progress,
    TaskID,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
)

from kuaisim.cli.output import quiet_stdout, stderr

if TYPE_CHECKING:
    from kuaisim.core.paths import Location
    from kuaisim.data.dataset import Dataset
    from kuaisim.platform.execution.trial_spec import TrialSpec
    from kuaisim.platform.storage.layout import CurvePoint
    from kuaisim.reporting.fidelity.evidence import Evidence
    from kuaisim.simulator.fit import FitConfig


def fit_with_progress(
    dataset: "Dataset", config: "FitConfig", folder: "Location", device: str = "cpu"
) -> tuple["Evidence", str]:
    """Fit a simulator, and save it with its fidelity page. The page's HTML is returned too."""
    from kuaisim.core.devices import resolve_device
    from kuaisim.core.serialization import PAGE
    from kuaisim.reporting.fidelity.evidence import Evidence
    from kuaisim.reporting.fidelity.layout import fidelity_page
    from kuaisim.simulator.fit import fit_dataset

    def on_epoch(epoch: int, loss: float) -> None:
        stderr.print(f"  epoch {epoch}/{config.model_settings.epochs}: validation loss {loss:.4f}")

    for note in dataset.notes:
        stderr.print(note, soft_wrap=True)
    model = "the choice model" if dataset.positives_only else config.model
    stderr.print(f"Fitting {model} to {len(dataset.rows):,} rows of {dataset.name}")
    simulator = fit_dataset(dataset, config, on_epoch, resolve_device(device))
    simulator.save(folder)
    evidence = Evidence.of(simulator)
    page = fidelity_page(evidence)
    (folder / PAGE).write(page.encode())
    stderr.print(f"The fidelity report is {folder / PAGE}", soft_wrap=True)
    return evidence, page


def print_failure(name: str, error: str, traceback: str | None) -> None:
    stderr.print(f"Failed: {name}: {error}", soft_wrap=True)
    if traceback:
        stderr.print(f"  The traceback is in {traceback}", soft_wrap=True)


@contextmanager
def reporting_progress(primary_metric: str, rerun: bool) -> Iterator["TrialProgress"]:
    try:
        with quiet_stdout(), TrialProgress(primary_metric) as reporter:
            yield reporter
    except KeyboardInterrupt:
        change = ", without --rerun" if rerun else ""
        stderr.print(f"Interrupted. The same command continues{change}.")
        raise typer.Exit(130) from None


class TrialProgress:
    """The command line's `ProgressReporter`. Use it as a context manager."""

    fit = staticmethod(fit_with_progress)

    def __init__(self, primary_metric: str) -> None:
        self._primary_metric = primary_metric
        self._has_bars = stderr.is_terminal
        self._progress: Progress | None = None
        self._bars: dict[str, TaskID] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._stop_bars()

    @contextmanager
    def plain_lines(self) -> Iterator[None]:
        """Redrawing the bars would erase a debugger's prompt, so they stop for the block."""
        had_bars = self._has_bars
        self._stop_bars()
        self._has_bars = False
        try:
            yield
        finally:
            self._has_bars = had_bars

    def notify(self, text: str) -> None:
        stderr.print(text, soft_wrap=True)

    def count(self, name: str, done: int, total: int) -> None:
        if self._has_bars:
            self._draw(name, name, done, total, f"{done} of {total}")
        elif done == total or done % max(1, total // 20) == 0:
            self.notify(f"  {done} of {total} {name}")

    def show(
        self, name: str, spec: "TrialSpec", user_steps: int, points: Sequence["CurvePoint"]
    ) -> None:
        score = None
        if points:
            score = f"{self._primary_metric} {points[-1]['values'][self._primary_metric]:.3f}"
        if self._has_bars:
            self._draw(spec.id, name, user_steps, spec.user_steps, score)
        elif points:
            if not spec.is_evaluation_only:
                name += f" at {points[-1]['user_steps']:,} user-steps"
            self.notify(f"  {name}: {score}")

    def _draw(self, key: str, name: str, done: int, total: int, score: str | None) -> None:
        """Nothing is redrawn before the first bar, while a plug-in is still being checked."""
        if self._progress is None:
            self._progress = Progress(
                TextColumn("{task.description}", markup=False),
                BarColumn(bar_width=20),
                TaskProgressColumn(),
                TimeElapsedColumn(),
                TextColumn("{task.fields[score]}", markup=False),
                console=stderr,
            )
            self._progress.start()
        if key not in self._bars:
            self._bars[key] = self._progress.add_task(name, total=total, score="")
        self._progress.update(self._bars[key], completed=done)
        if score:
            self._progress.update(self._bars[key], score=score)

    def _stop_bars(self) -> None:
        if self._progress is not None:
            self._progress.stop()
        self._progress = None
        self._bars = {}
