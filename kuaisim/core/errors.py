"""The exception for bad input, the warning for doubtful results, and their messages."""

import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Self


class InputError(ValueError):
    """The user's input is wrong. The message names the cause and says how to correct it.

    It is a `ValueError`, and its one argument is that message.

    Example:
        ```python
        try:
            kuaisim.make("sesion", "sims/kuairand")
        except kuaisim.InputError as error:
            print(error)
        ```
    """


class ResultWarning(UserWarning):
    """A result may not mean what the user expects. The commands print these as notes."""


@dataclass(frozen=True)
class Fault:
    """An error from a trial or another Ray task, as text that can be sent between processes."""

    summary: str
    """The error's type and its whole message, on one line."""
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> Self:
        text = "".join(traceback.format_exception(error))
        cause = getattr(error, "cause", None)  # Ray wraps what another process raised.
        original = cause if isinstance(cause, BaseException) else error
        return cls(" ".join(f"{type(original).__name__}: {original}".split())[:1000], text)


def unknown(what: str, name: object, choices: Iterable[str]) -> InputError:
    valid = list(choices)
    nearest = get_close_matches(str(name).strip().lower(), valid, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    listed = f"Choose from: {', '.join(valid)}." if valid else "There are none to give here."
    return InputError(f"unknown {what} {name!r}.{hint} {listed}")


def first_line(error: BaseException) -> str:
    """Shorten a library's error to one line, so that one of our messages can quote it."""
    return str(error).strip().partition("\n")[0][:200].rstrip(".") or type(error).__name__


def with_source_line(error: BaseException) -> str:
    """Summarise an error from a user's code, with the file and line that raised it."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{Fault.of(error).summary} ({frame.filename}, line {frame.lineno})"
