"""Frozen, typed settings that refuse unknown keys, and the YAML files that hold them."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Self

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    SerializationInfo,
    SerializerFunctionWrapHandler,
    ValidationError,
    model_serializer,
    model_validator,
)

from kuaisim.core.errors import InputError, first_line, unknown
from kuaisim.core.paths import Location

_MAX_YAML_BYTES = 1_000_000

Seed = Annotated[int, Field(ge=0, lt=2**63)]


def _distinct(seeds: list[int]) -> list[int]:
    if len(set(seeds)) < len(seeds):
        raise InputError(f"{seeds} repeats a seed, which would narrow the intervals. Remove it.")
    return seeds


Seeds = Annotated[list[Seed], Field(min_length=1, max_length=1000), AfterValidator(_distinct)]


def _check_reward_scale(weights: dict[str, float] | None) -> dict[str, float] | None:
    if weights is not None and not 1e-6 <= max(map(abs, weights.values()), default=0) <= 1e6:
        raise InputError("the largest weight must be between 1e-6 and 1e6 in size. Rescale them.")
    return weights


RewardWeights = Annotated[dict[str, float] | None, AfterValidator(_check_reward_scale)]


@dataclass(frozen=True)
class Neutral:
    """Marks a setting that was added after release 0.1.0, as in `Annotated[float, Neutral(0)]`.

    `value` gives the behaviour from before the setting existed. It need not be the default.
    """

    value: object


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, validate_default=True
    )

    @classmethod
    def parse(cls, values: object, where: str = "") -> Self:
        """Validate a user's values. Errors start with `where`, the dotted key that held them."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(str(part) for part in (where, *first["loc"]) if part != "")
            problem = _problem(first, key)
            raise InputError(f"{key}: {problem}" if key else problem) from None

    @classmethod
    def neutral_values(cls) -> dict[str, Any]:
        """Return the value to assume for each setting that a file from an older release lacks."""
        return {
            name: mark.value
            for name, field in cls.model_fields.items()
            for mark in field.metadata
            if isinstance(mark, Neutral)
        }

    def identifying_values(self) -> dict[str, Any]:
        """Return the values that identify stored work, leaving out neutral ones at any depth."""
        return self.model_dump(context=Neutral)

    @model_serializer(mode="wrap")
    def _without_neutral_values(
        self, dump: SerializerFunctionWrapHandler, info: SerializationInfo
    ) -> Any:
        neutral = self.neutral_values() if info.context is Neutral else {}
        return {
            name: value
            for name, value in dump(self).items()
            if name not in neutral or value != neutral[name]
        }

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


def _problem(error: Mapping[str, Any], key: str) -> str:
    """Reword one of pydantic's errors for someone who is editing a YAML file."""
    given = error["input"]
    if error["type"] == "missing":
        return "this key is required. Add it."
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    if error["type"] in ("model_type", "dict_type"):
        return f"expected `key: value` pairs, not {given!r}."
    if given is None:
        return "this key has no value. Give one, or remove the key."
    if isinstance(given, list) and key.startswith(("env.", "algorithms.")):
        return f"expected one value. To try each, write {{grid: {given}}}."
    if error["type"] == "string_type":
        return f"expected text, and this reads as {given!r}. Put it in quotes."
    return f"{error['msg']}, not {given!r}."


def read_yaml(path: Location, what: str) -> DictConfig:
    """Read a YAML mapping. `what` names the kind of file in error messages."""
    content = path.read(_MAX_YAML_BYTES + 1)
    if content is None:
        raise InputError(f"there is no {what} {path}. Check the path.")
    if len(content) > _MAX_YAML_BYTES:
        raise InputError(f"{path} is over 1 MB, too large for any {what}. Check the path.")
    try:
        config = OmegaConf.load(io.BytesIO(content))  # The YAML parser detects the encoding.
    except (yaml.YAMLError, OmegaConfBaseException, OSError) as error:
        raise InputError(f"{path} is not valid YAML: {cause(error)}. Correct it there.") from None
    if not isinstance(config, DictConfig):
        raise InputError(f"{path} holds a list. Write the {what} as `key: value` lines.")
    return config


def cause(error: Exception) -> str:
    """Say in one line why a text could not be read as YAML."""
    if not (isinstance(error, yaml.MarkedYAMLError) and error.problem_mark):
        return first_line(error)
    text = f"line {error.problem_mark.line + 1}: {error.problem}"
    # PyYAML has no type or field for a stray character, so only its text tells us of one.
    if "cannot start any token" in str(error.problem):
        text += ", such as a tab, or an unquoted `, @ or %"
    return text
