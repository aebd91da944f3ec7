"""Search spaces: values in an experiment file that are written like `{uniform: [0, 1]}`."""

import copy
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any, Self

from kuaisim.core.errors import InputError, unknown

MAX_GRID_POINTS = 1000
_LISTS = ("choice", "grid")
_RANGES = ("uniform", "log_uniform", "integer")

Key = tuple[str, ...]
"""The path to a setting in the file, such as ("algorithms", "ddpg", "gamma")."""
Values = dict[Key, Any]


@dataclass(frozen=True)
class Space:
    kind: str
    given: tuple[Any, ...]
    """The options, or the two ends of a range."""

    @classmethod
    def parse(cls, kind: str, given: object) -> Self:
        if kind not in (*_LISTS, *_RANGES):
            raise unknown("search space", kind, (*_LISTS, *_RANGES))
        if not isinstance(given, list) or not 0 < len(given) <= MAX_GRID_POINTS:
            raise InputError(
                f"{kind} takes a list of 1 to {MAX_GRID_POINTS} values, in [brackets]."
            )
        if kind in _LISTS and any(given.count(value) > 1 for value in given):
            raise InputError(f"{kind} repeats a value. Remove it.")
        if kind in _RANGES and not _is_range(kind, given):
            which = {"integer": "whole ", "log_uniform": "positive "}.get(kind, "")
            raise InputError(f"{kind} takes two {which}numbers, the lower first, not {given}.")
        return cls(kind, tuple(given))

    @property
    def options(self) -> tuple[Any, ...] | range | None:
        """Every value in the space, or None if the space is continuous."""
        if self.kind == "integer":
            return range(self.given[0], self.given[1] + 1)
        return self.given if self.kind in _LISTS else None

    @property
    def test_values(self) -> tuple[Any, ...]:
        """The values to validate. A setting that accepts these accepts the whole space."""
        if self.kind in _LISTS:
            return self.given
        low, high = self.given
        if self.kind == "integer":
            return low, high, low + 1
        # This value is not whole, so a setting that takes only whole numbers refuses the range.
        return low, high, low + (high - low) / math.pi


def _is_range(kind: str, ends: list[Any]) -> bool:
    types = (int,) if kind == "integer" else (int, float)
    if len(ends) != 2 or any(type(end) not in types for end in ends):
        return False
    floor = 0 if kind == "log_uniform" else -math.inf
    return bool(floor < ends[0] < ends[1] < math.inf)


def spaces_in(values: object, key: Key) -> Iterator[tuple[Key, Space]]:
    """Find the search spaces under `key`. No setting is a list, so a list marks a space."""
    if not isinstance(values, Mapping):
        return
    for name, value in values.items():
        if not isinstance(value, Mapping):
            continue
        place = (*key, name)
        kind, given = next(iter(value.items()), ("", None))
        if len(value) == 1 and (kind in (*_LISTS, *_RANGES) or isinstance(given, list)):
            try:
                yield place, Space.parse(kind, given)
            except InputError as error:
                raise InputError(f"{'.'.join(map(str, place))}: {error}") from None
        else:
            yield from spaces_in(value, place)


def grid_points(spaces: Mapping[Key, Space]) -> list[Values]:
    """Every combination of the spaces' options. No spaces make one empty grid point."""
    options = [space.options or () for space in spaces.values()]
    if math.prod(len(values[: MAX_GRID_POINTS + 1]) for values in options) > MAX_GRID_POINTS:
        raise InputError(
            f"the grid over {', '.join(map(short_name, spaces))} has over {MAX_GRID_POINTS} "
            "points. List fewer values, or search it at random with `kuaisim sweep`."
        )
    return [dict(zip(spaces, point, strict=True)) for point in product(*options)]


def filled(document: Mapping[str, Any], values: Values) -> dict[str, Any]:
    """Copy a file's content, with these values in place of its search spaces."""
    result = copy.deepcopy(dict(document))
    for (*parents, name), value in values.items():
        place = result
        for parent in parents:
            place = place[parent]
        place[name] = value
    return result


def short_name(key: Key) -> str:
    """`gamma` for an algorithm's setting, and `env.rho` for the env's."""
    return ".".join(map(str, key[2:] if key[0] == "algorithms" else key))


def named(values: Values) -> dict[str, Any]:
    return {short_name(key): value for key, value in values.items()}


def describe(values: Mapping[str, Any]) -> list[str]:
    """Format each value as an override, such as `gamma=0.9`."""
    return [
        f"{name}={value if isinstance(value, str) else json.dumps(value)}"
        for name, value in values.items()
    ]
