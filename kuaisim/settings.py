"""Frozen, typed settings that refuse unknown keys."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from kuaisim.errors import InputError, unknown

Seed = Annotated[int, Field(ge=0, lt=2**63)]


class Settings(BaseModel):
    """The base of every group of settings."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, validate_default=True
    )

    @classmethod
    def parse(cls, values: object, where: str = "") -> Self:
        """Validate a user's values. `where` is the dotted key under which they were given."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(str(part) for part in (where, *first["loc"]) if part != "")
            if first["type"] == "missing":
                problem = "this key is required. Add it."
            elif first["type"] == "value_error":
                problem = str(first["ctx"]["error"])
            elif first["type"] in ("model_type", "dict_type"):
                problem = f"expected `key: value` pairs, not {first['input']!r}."
            elif first["input"] is None:
                problem = "this key has no value. Give one, or remove the key."
            elif first["type"] == "string_type":
                problem = f"expected text, and this reads as {first['input']!r}. Put it in quotes."
            else:
                problem = f"{first['msg']}, not {first['input']!r}."
            raise InputError(f"{key}: {problem}" if key else problem) from None

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        if values is None:  # A YAML key with nothing under it.
            return {}
        if isinstance(values, Mapping):
            for key in values:
                if key not in cls.model_fields:
                    raise unknown("key", key, cls.model_fields)
        return values
