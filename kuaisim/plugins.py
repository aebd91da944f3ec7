"""Users' own classes and functions, named as `package.module:name`."""

import ast
import hashlib
import inspect
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any

from kuaisim.determinism import digest
from kuaisim.errors import InputError, unknown

_NAME = re.compile(r"(\w+(?:\.\w+)*):(\w+)")


def is_plugin(name: object) -> bool:
    return isinstance(name, str) and ":" in name


def load_class(name: str, base: type) -> Any:
    """The named subclass of `base`, from a module that Python can import."""
    kind = load(name, "class", lambda value: _extends(value, base))
    if not _extends(kind, base):
        raise InputError(f"{name} must be a subclass of kuaisim.extend.{base.__name__}.")
    if inspect.isabstract(kind):
        raise InputError(f"{name} must define {' and '.join(sorted(kind.__abstractmethods__))}.")
    return kind


def load(name: str, what: str, suits: Callable[[object], bool]) -> Any:
    """Whatever has the name. If nothing has, the error lists the module's members that suit."""
    if not (match := _NAME.fullmatch(name)) or match[1].endswith(".py"):
        form = f"package.module:{'Class' if what == 'class' else 'name'}"
        raise InputError(f"{name!r} does not name a {what}. Write {form}, with dots and no .py.")
    try:
        module = import_module(match[1])
    except Exception as error:  # noqa: BLE001 - a user's module can raise anything.
        raise InputError(
            f"cannot import {match[1]} ({type(error).__name__}: {error}). Correct the module, "
            "install it, or run from the folder that holds it."
        ) from None
    if not hasattr(module, match[2]):
        own = [key for key, value in vars(module).items() if suits(value)]
        raise unknown(f"{what} in {match[1]}", match[2], own)
    return getattr(module, match[2])


def source_digest(name: str) -> str:
    """Of a plug-in's module, and of the user's own modules that it imports, however deeply."""
    first = import_module(name.partition(":")[0])
    sources, waiting = {}, [first]
    while waiting:
        module = waiting.pop()
        if module.__name__ not in sources and _is_own(module, first):
            source = Path(str(module.__file__)).read_bytes()
            sources[module.__name__] = hashlib.sha256(source).hexdigest()
            waiting += _imports(module, source)
    return digest(sources)[:16]


def _extends(value: object, base: type) -> bool:
    return isinstance(value, type) and issubclass(value, base) and value is not base


def _is_own(module: ModuleType, plugin: ModuleType) -> bool:
    """Source in the plug-in's package, or outside Python's libraries and kuaisim."""
    file, package = getattr(module, "__file__", None) or "", module.__name__.partition(".")[0]
    libraries = (sysconfig.get_path(part) for part in ("stdlib", "purelib", "platlib"))
    installed = any(Path(file).is_relative_to(folder) for folder in libraries)
    return file.endswith(".py") and (
        package == plugin.__name__.partition(".")[0] or not (installed or package == "kuaisim")
    )


def _imports(module: ModuleType, source: bytes) -> Iterator[ModuleType]:
    """The loaded modules that its import statements name."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and (module.__package__ or not node.level):
            origin = resolve_name("." * node.level + (node.module or ""), module.__package__)
            names += [origin, *(f"{origin}.{alias.name}" for alias in node.names)]
    return (sys.modules[name] for name in names if name in sys.modules)
