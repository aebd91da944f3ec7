"""The exception for bad input, the warning for doubtful results, and their messages."""

import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Self

from kuaisim.core.credentials import uri_with_credentials, without_credentials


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

    def __init__(self, *message: object) -> None:
        super().__init__(*map(without_credentials, message))


class ResultWarning(UserWarning):
    """A result may not mean what the user expects. The commands print these as notes."""


@dataclass(frozen=True)
class Fault:
    """An error from a trial or another Ray task, as text that can be sent between processes."""

    summary: str
    """The error's type and its whole message, on one line."""
    traceback: str
    diverged: bool = False
    """Whether training reached a number that is not finite, which another attempt would repeat."""

    @classmethod
    def of(cls, error: BaseException) -> Self:
        text = "".join(traceback.format_exception(error))
        cause = getattr(error, "cause", None)  # Ray wraps what another process raised.
        original = cause if isinstance(cause, BaseException) else error
        summary = without_credentials(f"{type(original).__name__}: {original}")
        one_line = " ".join(summary.split())[:1000]
        return cls(one_line, without_credentials(text), isinstance(original, FloatingPointError))


def unknown(what: str, name: object, choices: Iterable[str]) -> InputError:
    """Return the error for a name that is not among the choices, with the nearest as a hint."""
    valid = list(choices)
    nearest = get_close_matches(str(name).strip().lower(), valid, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    listed = f"Choose from: {', '.join(valid)}." if valid else "There are none to give here."
    return InputError(f"unknown {what} {name!r}.{hint} {listed}")


def refuse_credentials(given: object) -> None:
    """Refuse a URI that holds a password or a token, in a text or in nested lists and mappings."""
    uri = uri_with_credentials(given)
    if uri:
        raise InputError(
            f"{uri} was given with a password or a token in it, which shells, Ray and the results "
            "would record. Give the URI as it is shown here, and put the credentials in the "
            "environment: AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY for S3, or the whole URI "
            "as MLFLOW_TRACKING_URI for MLflow."
        )


def first_line(error: BaseException) -> str:
    """Shorten a library's error to one line, so that one of our messages can quote it."""
    text: str = without_credentials(str(error))
    return text.strip().partition("\n")[0][:200].rstrip(".") or type(error).__name__


def with_source_line(error: BaseException) -> str:
    """Summarise an error from a user's code, with the file and line that raised it."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{Fault.of(error).summary} ({frame.filename}, line {frame.lineno})"
