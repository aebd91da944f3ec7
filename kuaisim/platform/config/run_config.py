"""Where an experiment or a study runs, with what resources, and where its results are stored."""

import re
from typing import Literal, Self
from unicodedata import category

from pydantic import Field, field_validator, model_validator

from kuaisim.core.errors import InputError, refuse_credentials
from kuaisim.core.settings import Settings


def needs_ray(what: str) -> InputError:
    """Return the error for something that the local backend cannot do."""
    return InputError(
        f"{what} needs Ray, and the local backend trains in one process, on the CPU. "
        "Set resources.backend to auto."
    )


class Resources(Settings):
    backend: Literal["auto", "local", "ray"] = "auto"
    """Where trials train: in the command's own process, one after another, or on Ray. The results
    are the same. `auto` chooses `local` only where Ray has nothing to add."""
    workers: int = Field(0, ge=0, le=10_000)
    """Each trial's data-parallel workers, which both sample and learn, on a GPU if they get one."""
    compile: bool = False
    """Whether a GPU takes the env's step through `torch.compile` in training."""
    env_runners: int = Field(0, ge=0, le=10_000)
    """The number of processes that sample for each trial. With 0, the trial's own process does."""
    learners: int = Field(0, ge=0, le=10_000)
    """The number of processes that learn for each trial. With 0, the trial's own process does."""
    overlap: bool = False
    """Whether the runners sample while the learners update, with weights one iteration old."""
    gpus_per_learner: float | Literal["auto"] = "auto"
    """The GPUs of each worker or learner: 0, a fraction of one, a whole number, or `auto`, which
    uses the cluster's GPUs only with `workers`, `learners` or `compile`."""
    max_concurrent: int | None = Field(None, ge=1)
    """The most trials that run at once. The default is as many as the cluster holds."""
    checkpoint_seconds: float = Field(60, ge=0)
    """A trial saves a checkpoint this often, so an interruption loses no more work than that."""

    @property
    def learning_processes(self) -> int:
        return max(1, self.workers, self.learners)

    @property
    def may_use_gpus(self) -> bool:
        """At the learners' default sizes a GPU is slower than a core, so `auto` must be invited."""
        if self.gpus_per_learner == "auto":
            return bool(self.workers or self.learners or self.compile)
        return self.gpus_per_learner > 0

    @property
    def needing_ray(self) -> list[str]:
        """The names of the settings that ask for more than one CPU process can do."""
        asked = {
            "workers": self.workers,
            "compile": self.compile,
            "env_runners": self.env_runners,
            "learners": self.learners,
            "gpus_per_learner": self.gpus_per_learner not in ("auto", 0),
            "max_concurrent": (self.max_concurrent or 1) > 1,
        }
        return [name for name, is_asked in asked.items() if is_asked]

    @field_validator("gpus_per_learner", mode="before")
    @classmethod
    def _check_fraction_or_integer(cls, value: object) -> object:
        if value == "auto" or (
            isinstance(value, int | float) and value >= 0 and (value < 1 or value % 1 == 0)
        ):
            return value
        raise InputError(f"give auto, 0, a fraction of one GPU or a whole number, not {value!r}.")

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if (self.workers or self.compile) and (self.env_runners or self.learners):
            raise InputError(
                "`workers` and `compile` are for processes that both sample and learn. Remove "
                "them, or remove env_runners and learners."
            )
        if self.backend == "local" and self.needing_ray:
            raise needs_ray(f"`{self.needing_ray[0]}`")
        if self.overlap and not self.env_runners:
            raise InputError("overlap needs a runner in another process. Set env_runners.")
        share = self.gpus_per_learner
        if self.learning_processes > 1 and share != "auto" and 0 < share < 1:
            raise InputError(
                "several learners cannot share a GPU. Give gpus_per_learner 1, or use one learner."
            )
        return self


class RunConfig(Settings):
    name: str
    """Names the results folder and the MLflow experiment."""
    resources: Resources = Resources()
    """The processes and GPUs of each trial."""
    storage: str = "runs"
    """The folder or URI of the results. A relative one is under `KUAISIM_STORAGE`, if that is
    set."""
    tracking: str | None = None
    """The MLflow URI. By default it is `MLFLOW_TRACKING_URI`, or else a SQLite file in storage."""
    user: str | None = Field(None, max_length=200)
    """The user name that MLflow records. The default is the login name of the driver's process."""

    @model_validator(mode="before")
    @classmethod
    def _check_no_credentials(cls, values: object) -> object:
        refuse_credentials(values)
        return values

    @field_validator("name")
    @classmethod
    def _check_folder_name(cls, name: str) -> str:
        if (
            not 0 < len(name.encode(errors="replace")) <= 200
            or {category(character) for character in name} & {"Cc", "Cs", "Zl", "Zp"}
            or name[0] in ". "
            or set(name) & set("/\\")
        ):
            raise InputError(
                f"{name!r} cannot name a folder. Use up to 200 characters, with no slash, "
                "and start with neither a dot nor a space."
            )
        if re.fullmatch(r"mlflow\.db(-journal|-wal|-shm|\.unfinished)?", name, re.IGNORECASE):
            raise InputError(
                f"{name!r} is the name of MLflow's database in storage. Choose another."
            )
        return name
