"""Loading plug-ins: a user's classes and functions, named as `package.module:name`."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from kuaisim.core.errors import InputError, unknown
from kuaisim.core.plugins.user_modules import OutdatedModuleError, refresh

NAME = re.compile(r"(\w+(?:\.\w+)*):(\w+)")


def is_plugin(name: object) -> bool:
    return isinstance(name, str) and ":" in name and not name.startswith("rllib:")


def load_class(name: str, base: type) -> Any:
    cls = load(name, "class", lambda value: _extends(value, base))
    if not _extends(cls, base):
        raise InputError(f"{name} must be a subclass of kuaisim.extend.{base.__name__}.")
    if inspect.isabstract(cls):
        raise InputError(f"{name} must define {' and '.join(sorted(cls.__abstractmethods__))}.")
    return cls


def load(name: str, what: str, suits: Callable[[object], bool]) -> Any:
    """Import the named object from its module's latest source.

    If it is missing, the error suggests the members that pass `suits`.
    """
    if not (match := NAME.fullmatch(name)) or match[1].endswith(".py"):
        form = f"package.module:{'Class' if what == 'class' else 'name'}"
        raise InputError(f"{name!r} does not name a {what}. Write {form}, with dots and no .py.")
    with importing(match[1]):
        refresh(match[1])
        module = import_module(match[1])
    if not hasattr(module, match[2]):
        candidates = [key for key, value in vars(module).items() if suits(value)]
        raise unknown(f"{what} in {match[1]}", match[2], candidates)
    return getattr(module, match[2])


@contextmanager
def importing(module: str) -> Iterator[None]:
    """Report whatever the block raises as a fault of the user's module."""
    try:
        yield
    except OutdatedModuleError:
        raise
    except Exception as error:  # noqa: BLE001 - a user's module can raise anything.
        raise InputError(
            f"cannot import {module} ({type(error).__name__}: {error}). Correct the module, "
            "install it, or run from the folder that holds it."
        ) from None


def _extends(value: object, base: type) -> bool:
    return isinstance(value, type) and issubclass(value, base) and value is not base
