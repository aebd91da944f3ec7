"""Plug-ins that no other process can import: those of a notebook, a script or a function's body.

Each is named as a member of `__main__`, and is sent to the workers by value. It has no file of its
own to digest, so its digest is of its code and of the global values that the code uses.
"""

import dis
import inspect
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle
import joblib
from pydantic import BaseModel

from kuaisim.core.errors import InputError
from kuaisim.core.plugins.user_modules import replaced

PREFIX = "__main__:"
_received: dict[str, tuple[object, str]] = {}
"""The plug-ins that another process sent, with the digests that they had there."""
_CACHED_FUNCTION: Any = type(cache(len))
_BOOKKEEPING = {"_abc_impl", "model_config", "__annotate__", "__annotate_func__"}
"""Members that Python and pydantic add to a class. The last two are new in Python 3.14."""

ModuleDigest = Callable[[str], str | None]
"""Returns the digest of a module's source, or None if the module is a library's."""


def is_interactive(value: Any) -> bool:
    """Whether a class or a function cannot be imported by its module and name."""
    module = sys.modules.get(value.__module__)
    return value.__module__ == "__main__" or getattr(module, value.__name__, None) is not value


def name_of(value: Any) -> str:
    """Return the `package.module:name` by which a class or a function can be loaded."""
    if value in replaced or not is_interactive(
        value
    ):  # The name stands for the module's latest source.
        return f"{value.__module__}:{value.__name__}"
    main, member = sys.modules["__main__"], value.__name__.strip("<>")
    if getattr(main, member, None) is not value:
        # Two classes from one factory function have the same name, and must stay distinct.
        member += f"_{_digest(value, lambda module: None)[:8]}"
        setattr(main, member, value)
    return f"{PREFIX}{member}"


def interactive_digest(name: str, module_digest: ModuleDigest) -> str:
    value = member_named(name)
    sent, digest = _received.get(name, (None, ""))
    return digest if digest and sent is value else _digest(value, module_digest)


def modules_used(name: str, is_users: Callable[[str], bool]) -> list[str]:
    """Return the user's modules that a live plug-in's code uses."""
    used = set()

    def note(module: str) -> str | None:
        if not is_users(module):
            return None
        used.add(module)
        return module

    _Description(note).of(member_named(name))
    return sorted(used)


def member_named(name: str) -> object:
    return getattr(sys.modules["__main__"], name.removeprefix(PREFIX), None)


@dataclass(frozen=True)
class InteractivePlugins:
    """Pickled plug-ins with their digests, by name. A worker calls `install` before using them."""

    pickles: Mapping[str, tuple[bytes, str]]

    def install(self) -> None:
        for name, (pickled, digest) in self.pickles.items():
            present = member_named(name)
            sent, known = _received.get(name, (None, ""))
            # Unpickling a class where it was defined would cut it off from its global values.
            if present is None or (present is sent and known != digest):
                _received[name] = cloudpickle.loads(pickled), digest
                setattr(sys.modules["__main__"], name.removeprefix(PREFIX), _received[name][0])


def _digest(value: object, module_digest: ModuleDigest) -> str:
    try:
        return str(joblib.hash(_Description(module_digest).of(value)))[:16]
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(
            f"{getattr(value, '__name__', value)} uses a global value that cannot be sent to a "
            f"worker ({error.args[-1]}). Create that value inside the plug-in."
        ) from None


class _Description:
    """Turns code into plain data, leaving out the file names and line numbers."""

    def __init__(self, module_digest: ModuleDigest) -> None:
        self._module_digest = module_digest
        self._visited: set[int] = set()

    def of(self, value: Any) -> object:
        if isinstance(value, ModuleType):
            return value.__name__, self._module_digest(value.__name__)
        if isinstance(value, type | FunctionType | _CACHED_FUNCTION):
            if not is_interactive(value):
                return value.__module__, value.__name__, self._module_digest(value.__module__)
            value = value.__wrapped__ if isinstance(value, _CACHED_FUNCTION) else value
            if id(value) in self._visited:
                return value.__name__
            self._visited.add(id(value))
            if isinstance(value, type):
                return value.__name__, self.of(_class_parts(value))
            sources = filter(None, map(self._module_digest, _modules(value)))
            return value.__name__, self.of(_function_parts(value)), sorted({*sources})
        if isinstance(value, partial):
            return self.of([value.func, value.args, value.keywords])
        if isinstance(value, MethodType):
            return value.__name__, self.of(value.__self__)
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, self.of(value.co_consts)
        if isinstance(value, staticmethod | classmethod | property | cached_property):
            return self.of([getattr(value, it, None) for it in ("__func__", "fget", "func")])
        if isinstance(value, dict):
            return [self.of(pair) for pair in value.items()]
        if isinstance(value, list | tuple):
            return [self.of(part) for part in value]
        if isinstance(value, set | frozenset):
            return sorted(joblib.hash(self.of(part)) for part in value)
        if type(value).__name__ == "Tensor":  # A tensor's pickle holds its address in memory.
            return value.detach().cpu().numpy()
        home = type(value).__module__
        if hasattr(value, "__dict__") and (home == "__main__" or self._module_digest(home)):
            return self.of(type(value)), value
        return value


def _class_parts(cls: type) -> list[object]:
    members = {
        name: member
        for name, member in vars(cls).items()
        if name not in _BOOKKEEPING and (inspect.isfunction(member) or not name.startswith("__"))
    }
    if issubclass(cls, BaseModel):
        return [cls.__bases__, repr(cls.model_fields), members]
    return [cls.__bases__, members]


def _function_parts(function: FunctionType) -> list[object]:
    scope = function.__globals__
    used = {name: scope[name] for name in _names(function.__code__, "LOAD_GLOBAL") if name in scope}
    enclosed = [cell.cell_contents for cell in function.__closure__ or ()]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, enclosed, used]


def _modules(function: FunctionType) -> Iterator[str]:
    """Yield the modules that a function imports or reads, and any that may be its submodules."""
    code, scope = function.__code__, function.__globals__
    used = (scope.get(name) for name in _names(code, "LOAD_GLOBAL"))
    pending = [it.__name__ for it in used if isinstance(it, ModuleType)]
    pending += filter(None, _names(code, "IMPORT_NAME"))
    members = {*_names(code, "LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")}
    roots = {*pending}
    while pending:
        yield (module := pending.pop())
        if module in roots or module in sys.modules:
            pending += (f"{module}.{member}" for member in members)


def _names(code: CodeType, *operations: str) -> Iterator[str]:
    """Yield the names that these operations use, also in the functions that the code defines."""
    yield from (it.argval for it in dis.get_instructions(code) if it.opname in operations)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant, *operations)
