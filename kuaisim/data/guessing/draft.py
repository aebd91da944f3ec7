"""A description while it is being guessed, and the error that hands a doubtful one to the user."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kuaisim.core.errors import InputError
from kuaisim.data.custom.description import Description, description_text
from kuaisim.data.files.table import Column

_MOST_DOUBTS = 8


@dataclass
class Draft:
    """What `guess` returns. Each of its steps adds to it."""

    description: Description
    doubts: list[str] = field(default_factory=list)
    """Why the description may be wrong. With any of these, the user must confirm it."""
    notes: list[str] = field(default_factory=list)
    """The choices that were made without doubt."""
    time: Column | None = None
    """The column of times, with the format that was found for it."""

    def state(self, **keys: Any) -> None:
        self.description = self.description.model_copy(update=keys)

    def state_columns(self, **columns: str | None) -> None:
        self.description = self.description.with_columns(**columns)

    def refusal(self) -> "DescriptionNeeded":
        doubts = self.doubts[:_MOST_DOUBTS]
        if len(self.doubts) > _MOST_DOUBTS:
            doubts.append(f"There are {len(self.doubts) - _MOST_DOUBTS} more such doubts.")
        return DescriptionNeeded("\n".join(doubts), self.description.stated_keys())


class DescriptionNeeded(InputError):  # noqa: N818
    """A log leaves doubt about how to read it. `keys` are those of the likeliest description."""

    def __init__(self, reason: str, keys: Mapping[str, Any]) -> None:
        self.reason = reason
        self.keys = keys
        use = "save it as a .yaml file, and give that in place of the log"
        if not isinstance(keys["log"], str):
            use = "and give it as keywords"
        super().__init__(
            f"{reason}\nThis description is a guess. Check it, {use}:\n\n{description_text(keys)}"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.reason, self.keys)
