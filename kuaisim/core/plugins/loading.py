"""Loading plug-ins: a user's classes and functions, named as `package.module:name`."""

import inspect
import re
from collections.abc import Callable
from importlib import import_module
from typing import Any

from kuaisim.core.errors import InputError, unknown
from kuaisim.core.plugins.reloading import importing, refresh

NAME = re.compile(r"(\w+(?:\.\w+)*):(\w+)")
"""It matches `package.module:name`. Its groups are the module and the name."""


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

    `what` is the kind of object, such as "class". If the object is missing, the error suggests the
    module's members that pass `suits`.
    """
    module_name, _, member = name.partition(":")
    if not NAME.fullmatch(name) or module_name.endswith(".py"):
        form = "package.module:Class" if what == "class" else "package.module:name"
        raise InputError(f"{name!r} does not name a {what}. Write {form}, with dots and no .py.")
    refresh(module_name)
    with importing(module_name):
        module = import_module(module_name)
    if not hasattr(module, member):
        suitable = [key for key, value in vars(module).items() if suits(value)]
        raise unknown(f"{what} in {module_name}", member, suitable)
    return getattr(module, member)


def _extends(value: object, base: type) -> bool:
    return isinstance(value, type) and issubclass(value, base) and value is not base
