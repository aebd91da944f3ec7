"""A search's journal in storage, from which any later command can continue the search."""

from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

from kuaisim.core.paths import Location
from kuaisim.platform.storage.layout import Document

State = Literal["running", "finished", "stopped", "paused", "failed"]
"""ASHA stops a trial for good. The limit on time pauses it, until that limit is raised."""


@dataclass
class SweepTrial:
    """One trial of a search. Its fields are the keys of the journal and of `sweep --json`."""

    label: str
    number: int
    values: dict[str, Any]
    """The searched settings, by their short names."""
    trial: str = ""
    """The trial's id, which names its folder in storage."""
    state: State = "running"
    user_steps: int = 0
    score: float | None = None
    """The primary metric at `user_steps`, on the evaluation seed of the search."""
    error: str | None = None
    diverged: bool = False
    """Whether it failed because training diverged."""

    @property
    def name(self) -> str:
        return f"{self.label} trial {self.number}"


class Journal(NamedTuple):
    """A search's trials so far, and the time that they have taken."""

    seconds: float
    trials: list[SweepTrial]

    @classmethod
    def read(cls, file: Location) -> "Journal | None":
        stored = _document(file).read("version", "seconds", "trials")
        if stored is None:
            return None
        trials = [SweepTrial(**fields) for fields in stored["trials"]]
        if stored["version"] == 1:  # Releases 0.1.0 and 0.2.0 stored only the error's message.
            for trial in trials:
                trial.diverged = "diverged" in (trial.error or "")
        return cls(stored["seconds"], trials)

    def write(self, file: Location) -> None:
        _document(file).write(seconds=self.seconds, trials=[asdict(trial) for trial in self.trials])


def _document(file: Location) -> Document:
    return Document(file, "sweep", "Delete it: the finished trials are kept.", version=2)
