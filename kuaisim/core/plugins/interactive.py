"""Plug-ins that no other process can import: those of a notebook, a script or a function's body.

Each is named as a member of `__main__`, and is sent to the workers by value. It has no file of its
own to digest, so its digest is of its code and of the global values that the code uses.
"""

import dis
import inspect
import pickle
import sys
from collections.abc import Iterator
from functools import cache, cached_property, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import joblib
from pydantic import BaseModel

from kuaisim.core.errors import InputError
from kuaisim.core.plugins.reloading import replaced
from kuaisim.core.plugins.user_modules import find, is_users, module_digest

PREFIX = "__main__:"
_CACHED_FUNCTION: Any = type(cache(len))
_BOOKKEEPING = {"_abc_impl", "model_config", "__annotate__", "__annotate_func__"}
"""Members that Python and pydantic add to a class. The last two are new in Python 3.14."""


class Packed(NamedTuple):
    pickled: bytes
    digest: str


class _Received(NamedTuple):
    value: object
    digest: str


_received: dict[str, _Received] = {}
"""The plug-ins that another process sent, with the digests that they had there."""


def is_interactive(value: Any) -> bool:
    """Whether a class or a function cannot be imported by its module and name."""
    module = sys.modules.get(value.__module__)
    return value.__module__ == "__main__" or getattr(module, value.__name__, None) is not value


def name_of(value: Any) -> str:
    """Return the `package.module:name` by which a class or a function can be loaded."""
    # A class from before an edit keeps its name, which then stands for the new version.
    if value in replaced or not is_interactive(value):
        return f"{value.__module__}:{value.__name__}"
    main = sys.modules["__main__"]
    member = value.__name__.strip("<>")
    if getattr(main, member, None) is not value:
        # Two classes from one factory function have the same name, and must stay distinct.
        member += f"_{_digest_of(value, follows_modules=False)[:8]}"
        setattr(main, member, value)
    return f"{PREFIX}{member}"


def member_named(name: str) -> object:
    return getattr(sys.modules["__main__"], name.removeprefix(PREFIX), None)


def digest(name: str) -> str:
    """Digest a plug-in's code, the global values that it uses, and the user's modules."""
    return _senders_digest(name) or _digest_of(member_named(name), follows_modules=True)


def modules_used(name: str) -> list[str]:
    """Return the user's modules that a plug-in's code uses."""
    outline = _Outline(follows_modules=True)
    outline.of(member_named(name))
    return sorted(outline.module_digests)


def pack(name: str) -> Packed:
    own_digest = digest(name)  # It comes first, since it explains a value that cannot be pickled.
    return Packed(cloudpickle.dumps(member_named(name)), own_digest)


def unpack(name: str, packed: Packed) -> None:
    """Define a plug-in that another process sent, unless this process already has it."""
    # One that was defined here stays. Unpickling it would cut it off from its global values.
    is_outdated_copy = _senders_digest(name) not in (None, packed.digest)
    if member_named(name) is None or is_outdated_copy:
        value = cloudpickle.loads(packed.pickled)
        _received[name] = _Received(value, packed.digest)
        setattr(sys.modules["__main__"], name.removeprefix(PREFIX), value)


def _senders_digest(name: str) -> str | None:
    """Return the digest that a plug-in came with, or None if it was defined in this process."""
    received = _received.get(name)
    return received.digest if received and received.value is member_named(name) else None


def _digest_of(value: object, follows_modules: bool) -> str:
    try:
        return str(joblib.hash(_Outline(follows_modules).of(value)))[:16]
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(
            f"{getattr(value, '__name__', value)} uses a global value that cannot be sent to a "
            f"worker ({error.args[-1]}). Create that value inside the plug-in."
        ) from None


class _Outline:
    """Turns code into plain data that can be hashed, leaving out file names and line numbers.

    With `follows_modules`, that data holds the digest of each of the user's modules that it uses.
    """

    def __init__(self, follows_modules: bool) -> None:
        self._follows_modules = follows_modules
        self._visited: set[int] = set()
        self.module_digests: dict[str, str] = {}

    def of(self, value: Any) -> object:
        if isinstance(value, ModuleType):
            return value.__name__, self._of_module(value.__name__)
        if isinstance(value, type | FunctionType | _CACHED_FUNCTION):
            return self._of_definition(value)
        if isinstance(value, partial):
            return self.of([value.func, value.args, value.keywords])
        if isinstance(value, MethodType):
            return value.__name__, self.of(value.__self__)
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, self.of(value.co_consts)
        if isinstance(value, staticmethod | classmethod | property | cached_property):
            # Each of these types keeps its function under one of the three names.
            return self.of([getattr(value, name, None) for name in ("__func__", "fget", "func")])
        if isinstance(value, dict):
            return [self.of(pair) for pair in value.items()]
        if isinstance(value, list | tuple):
            return [self.of(part) for part in value]
        if isinstance(value, set | frozenset):
            return sorted(joblib.hash(self.of(part)) for part in value)
        if type(value).__name__ == "Tensor":  # A tensor's pickle holds its address in memory.
            return value.detach().cpu().numpy()
        module = type(value).__module__
        if hasattr(value, "__dict__") and (module == "__main__" or self._of_module(module)):
            return self.of(type(value)), value  # An instance's pickle lacks its class's code.
        return value

    def _of_definition(self, value: Any) -> object:
        """Outline a class or a function. One that can be imported stands for its whole module."""
        if not is_interactive(value):
            return value.__module__, value.__name__, self._of_module(value.__module__)
        if isinstance(value, _CACHED_FUNCTION):
            value = value.__wrapped__
        if id(value) in self._visited:
            return value.__name__
        self._visited.add(id(value))
        if isinstance(value, type):
            return value.__name__, self.of(_class_parts(value))
        digests = set(filter(None, map(self._of_module, _modules(value))))
        return value.__name__, self.of(_function_parts(value)), sorted(digests)

    def _of_module(self, module: str) -> str | None:
        """Return the digest of a user's module, or None for a library's."""
        if not self._follows_modules or module == "__main__":
            return None
        if module not in self.module_digests:
            spec = find(module)
            if spec and is_users(spec):
                self.module_digests[module] = module_digest(module)
        return self.module_digests.get(module)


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
    enclosed = [variable.cell_contents for variable in function.__closure__ or ()]
    used = _globals_used(function)
    return [function.__code__, function.__defaults__, function.__kwdefaults__, enclosed, used]


def _globals_used(function: FunctionType) -> dict[str, object]:
    scope = function.__globals__
    return {name: scope[name] for name in _names(function.__code__, "LOAD_GLOBAL") if name in scope}


def _modules(function: FunctionType) -> Iterator[str]:
    """Yield the modules that a function imports or reads, and any that may be its submodules."""
    code = function.__code__
    used = _globals_used(function).values()
    roots = {value.__name__ for value in used if isinstance(value, ModuleType)}
    roots.update(filter(None, _names(code, "IMPORT_NAME")))
    attributes = set(_names(code, "LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"))
    pending = list(roots)
    while pending:
        module = pending.pop()
        yield module
        if module in roots or module in sys.modules:
            pending += [f"{module}.{attribute}" for attribute in attributes]


def _names(code: CodeType, *operations: str) -> Iterator[str]:
    """Yield the names that these operations use, also in the functions that the code defines."""
    for instruction in dis.get_instructions(code):
        if instruction.opname in operations:
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant, *operations)
