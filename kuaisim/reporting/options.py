"""What a user can choose about a report, and the checks that need no runs."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from kuaisim.core.errors import InputError, unknown
from kuaisim.core.settings import Settings

Band = Literal["se", "range", "bootstrap"]
BANDS: dict[Band, str] = {
    "se": "± 1 standard error",
    "range": "minimum to maximum",
    "bootstrap": "95% bootstrap interval over seeds",
}
"""Each kind of band around a learning curve, and how a figure names it."""
FIGURE_OPTIONS = ("metric", "curves", "width", "ylim")
"""The options that only PDF, SVG and PNG figures use."""


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


_Names = Annotated[Sequence[str] | None, BeforeValidator(_listed)]


def _label_and_name(text: str, labels: Collection[str]) -> tuple[str, str]:
    """Split `LABEL=NAME`. Either may have an = of its own, as a grid's `ddpg gamma=0` does."""
    known = [label for label in labels if text.startswith(f"{label}=")]
    label = max(known, key=len, default=text.partition("=")[0])
    return label, text[len(label) + 1 :]


class ReportOptions(Settings):
    """The arguments of `kuaisim.report`, which explains each."""

    baseline: str | None = None
    columns: _Names = None
    latex_label: str | None = None
    band: Band = "se"
    metric: str | None = None
    curves: _Names = None
    width: float | None = Field(None, ge=2, le=20)
    ylim: tuple[float, float] | None = None
    rename: Mapping[str, str] | Sequence[str] | None = None

    def new_names(self, labels: Collection[str]) -> dict[str, str]:
        """Map each of these labels to the name that `rename` gives it, or else to itself."""
        names = {label: label for label in labels}
        if isinstance(self.rename, Mapping):
            pairs = list(self.rename.items())
        else:
            pairs = [_label_and_name(text, labels) for text in self.rename or ()]
        for label, name in pairs:
            if label not in labels:
                raise unknown("row to rename", label, labels)
            if not name.strip():
                raise InputError(f"rename: give {label} a name, as in '{label}=My method'.")
            names[label] = name.strip()
        for name in names.values():
            same = [label for label in names if names[label] == name]
            if len(same) > 1:
                raise InputError(f"rename: {' and '.join(same)} would both be called {name!r}.")
        return names

    @field_validator("band", mode="before")
    @classmethod
    def _known_band(cls, band: Any) -> Any:
        if not isinstance(band, str) or band not in BANDS:
            raise unknown("band", band, BANDS)
        return band

    @field_validator("columns")
    @classmethod
    def _split_at_commas(cls, columns: Sequence[str] | None) -> list[str] | None:
        if columns is None:
            return None
        names = [name.strip() for text in columns for name in text.split(",") if name.strip()]
        if not names:
            raise InputError("name at least one column, as in total_reward,difference.")
        return names

    @field_validator("latex_label")
    @classmethod
    def _plain_label(cls, label: str | None) -> str | None:
        if label is not None and not re.fullmatch(r"[\w:.-]+", label, re.ASCII):
            raise InputError(
                f"use only letters, digits and : . _ -, as in tab:main, not {label!r}."
            )
        return label

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.ylim and self.ylim[0] >= self.ylim[1]:
            raise InputError(f"ylim: give the lower limit first, not {self.ylim}.")
        if "p" in (self.columns or ()) and self.baseline is None:
            raise InputError("the column p needs a baseline to compare with. Name one too.")
        return self
