"""Live progress on standard error: bars on a terminal, and plain lines in a log."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich.progress import (
    BarColumn,
    Progress,
    TaskID,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
)

from kuaisim.cli.output import notes

if TYPE_CHECKING:
    from kuaisim.data.dataset import Dataset
    from kuaisim.platform.plan import TrialSpec
    from kuaisim.platform.storage import Point
    from kuaisim.platform.tuning import Watcher
    from kuaisim.simulator.simulator import Simulator


def fit_aloud(dataset: "Dataset", seed: int = 0) -> "Simulator":
    from kuaisim.simulator.fit import fit
    from kuaisim.simulator.training import EPOCHS

    notes.print(f"Fitting to {len(dataset.rows):,} rows of {dataset.name}")
    return fit(
        dataset,
        seed,
        lambda epoch, loss: notes.print(f"  epoch {epoch}/{EPOCHS}: validation loss {loss:.4f}"),
    )


@contextmanager
def trial_progress(headline: str) -> Iterator["Watcher"]:
    bars: dict[str, TaskID] = {}
    progress = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[score]}", markup=False),
        console=notes,
        disable=not notes.is_terminal,
    )

    def watch(label: str, spec: "TrialSpec", user_steps: int, points: Sequence["Point"]) -> None:
        name = f"{label} seed {spec.seed}"
        if spec.id not in bars:
            bars[spec.id] = progress.add_task(name, total=spec.user_steps, score="")
        progress.update(bars[spec.id], completed=user_steps)
        if points:
            score = f"{headline} {points[-1]['values'][headline]:.3f}"
            progress.update(bars[spec.id], score=score)
            if progress.disable:
                at = "" if spec.is_reference else f" at {points[-1]['user_steps']:,} user-steps"
                notes.print(f"  {name}{at}: {score}", soft_wrap=True)

    with progress:
        yield watch
