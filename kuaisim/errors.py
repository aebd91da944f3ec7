"""The one exception for bad input."""

import traceback
from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Something the user gave is wrong. The message names the cause and the cure."""


def unknown(what: str, name: object, choices: Iterable[str]) -> InputError:
    """The error for a name that is not among `choices`, with the nearest one."""
    valid = list(choices)
    nearest = get_close_matches(str(name).strip().lower(), valid, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    listed = f"Choose from: {', '.join(valid)}." if valid else "There are none to give here."
    return InputError(f"unknown {what} {name!r}.{hint} {listed}")


def first_line(error: BaseException) -> str:
    """Of a library's error, to quote in one of ours."""
    return str(error).strip().partition("\n")[0][:200].rstrip(".") or type(error).__name__


def with_place(error: BaseException) -> str:
    """Of an error in a user's code, with where it was raised."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {first_line(error)} ({place.filename}, line {place.lineno})"
