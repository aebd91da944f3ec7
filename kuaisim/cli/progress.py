"""Live progress on standard error: bars on a terminal, and plain lines in a log."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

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
    from kuaisim.simulator.simulator import Simulator


def fit_aloud(dataset: "Dataset", seed: int = 0, device: str = "cpu") -> "Simulator":
    from kuaisim.devices import device_named
    from kuaisim.simulator.fit import fit
    from kuaisim.simulator.training import EPOCHS

    for note in dataset.notes:
        notes.print(note, soft_wrap=True)
    notes.print(f"Fitting to {len(dataset.rows):,} rows of {dataset.name}")
    return fit(
        dataset,
        seed,
        lambda epoch, loss: notes.print(f"  epoch {epoch}/{EPOCHS}: validation loss {loss:.4f}"),
        device_named(device),
    )


class TrialProgress:
    """An experiment's watcher. Use it as a context."""

    fit = staticmethod(fit_aloud)

    def __init__(self, headline: str) -> None:
        self._headline = headline
        self._bars: dict[str, TaskID] = {}
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[score]}", markup=False),
            console=notes,
            disable=not notes.is_terminal,
        )

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self._progress.disable:  # Or it prints an empty line.
            self._progress.stop()

    def say(self, text: str) -> None:
        notes.print(text, soft_wrap=True)

    def show(
        self, name: str, spec: "TrialSpec", user_steps: int, points: Sequence["Point"]
    ) -> None:
        progress = self._progress
        if spec.id not in self._bars:
            self._bars[spec.id] = progress.add_task(name, total=spec.user_steps, score="")
        progress.update(self._bars[spec.id], completed=user_steps)
        if points:
            score = f"{self._headline} {points[-1]['values'][self._headline]:.3f}"
            progress.update(self._bars[spec.id], score=score)
            if progress.disable:
                at = "" if spec.is_fixed else f" at {points[-1]['user_steps']:,} user-steps"
                self.say(f"  {name}{at}: {score}")
