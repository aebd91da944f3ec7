"""Finding, reading and digesting the source of a user's own modules, without running any of it.

Inside `pinned`, each file is read once, so that a command has one version of the code from start
to end.
"""

import ast
import hashlib
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name, spec_from_file_location
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4


@lru_cache(maxsize=4096)
def imported_names(text: bytes, package: str) -> tuple[str, ...]:
    """Return every name that the source imports, also inside functions. Not all are modules."""
    return tuple(name for node in _nodes(text) for name in _imported_by(node, package))


def files_named(text: bytes) -> Iterator[str]:
    """Yield the paths that are written out in calls such as `open("a")` and `read_csv("a")`."""
    for node in _nodes(text):
        function, path = _call_with_text(node)
        if isinstance(node, ast.Call) and function == "open":
            if _opens_for_reading(node):
                yield path
        elif function.startswith(("read_", "load")):
            yield path
        elif isinstance(node, ast.Attribute) and node.attr in ("read_text", "read_bytes"):
            function, path = _call_with_text(node.value)
            if function == "Path":
                yield path


def global_names(text: bytes) -> set[str]:
    """Return the names that the source's functions assign with a `global` statement."""
    return {name for node in _nodes(text) if isinstance(node, ast.Global) for name in node.names}


def _nodes(text: bytes) -> Iterator[ast.AST]:
    try:
        return ast.walk(ast.parse(text))
    except SyntaxError:  # Python reports it if the module is ever imported.
        return iter(())


def _imported_by(node: ast.AST, package: str) -> Iterator[str]:
    if isinstance(node, ast.Import):
        for alias in node.names:
            parts = alias.name.split(".")
            for count in range(1, len(parts) + 1):  # `import a.b` also gives access to `a`.
                yield ".".join(parts[:count])
    elif isinstance(node, ast.ImportFrom):
        module = _absolute("." * node.level + (node.module or ""), package)
        if module:
            yield module
            yield from (f"{module}.{alias.name}" for alias in node.names)
    else:
        function, given = _call_with_text(node)
        if function in ("import_module", "__import__"):
            module = _absolute(given, package)
            if module:
                yield module


def _absolute(name: str, package: str) -> str | None:
    try:
        return resolve_name(name, package)
    except ImportError:  # The name reaches above the top of the package.
        return None


def _opens_for_reading(call: ast.Call) -> bool:
    modes = call.args[1:2] + [keyword.value for keyword in call.keywords if keyword.arg == "mode"]
    return all(_text_of(mode).startswith("r") for mode in modes)


def _call_with_text(node: ast.AST) -> tuple[str, str]:
    """Return a call's function and first argument if that is a string, or two empty strings."""
    if isinstance(node, ast.Call) and node.args and _text_of(node.args[0]):
        function = ast.unparse(node.func).rpartition(".")[2]
        return function, _text_of(node.args[0])
    return "", ""


def _text_of(node: ast.AST) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


_LIBRARIES = {"gymnasium", "kuaisim", "numpy", "pandas", "ray", "scipy", "sklearn", "torch"}
_INSTALLED = tuple(sysconfig.get_path(part) + os.sep for part in ("stdlib", "purelib", "platlib"))


class Source(NamedTuple):
    file: str
    text: bytes
    imports: tuple[str, ...]


def sources(root: str) -> dict[str, Source]:
    """Return the source of a module and of the user's modules that it imports, by their names."""
    found = {}
    visited = set()
    pending = [root]
    while pending:
        module = pending.pop()
        if module in visited:
            continue
        visited.add(module)
        spec = _followed_spec(module, root)
        if spec:
            text = read_source(str(spec.origin))
            found[module] = Source(str(spec.origin), text, imported_names(text, spec.parent or ""))
            pending += found[module].imports
    return found


def module_digest(root: str) -> str:
    """Digest the source of a module and of the user's modules that it imports."""
    from kuaisim.core.seeding import digest  # It imports torch, which `import kuaisim` must not.

    found = sources(root)
    digests = {module: hashlib.sha256(source.text).hexdigest() for module, source in found.items()}
    return digest(digests)[:16]


def _followed_spec(module: str, root: str) -> ModuleSpec | None:
    """Return a module's spec if its source counts as part of the plug-ins in `root`."""
    if _package(module) == _package(root):  # A plug-in's own package counts even if installed.
        spec = find(module)
        return spec if spec and str(spec.origin).endswith(".py") else None
    if is_known_library(module):
        return None
    spec = find(module)
    return spec if spec and is_users(spec) else None


def find(module: str) -> ModuleSpec | None:
    """Find a module. Unlike `importlib.util.find_spec`, this does not import its packages."""
    loaded = sys.modules.get(module)
    if loaded:
        spec: ModuleSpec | None = getattr(loaded, "__spec__", None)
        file = getattr(loaded, "__file__", None)
        if spec is None and file:  # A script has a file, but no spec.
            return spec_from_file_location(module, file)
        return spec
    package, _, last = module.rpartition(".")
    if not package:
        return find_spec(module)
    parent = find(package)
    if parent is None or parent.submodule_search_locations is None:
        return None
    # Given the full name of a folder without an `__init__`, the finder needs its parent imported.
    found = PathFinder.find_spec(last, list(parent.submodule_search_locations))
    if found is not None:
        found.name = module
    return found


def is_users(spec: ModuleSpec) -> bool:
    """Whether the module is Python source outside site-packages and kuaisim."""
    file = spec.origin or ""
    # A venv may also use the system's packages, the user's own, or those of a cluster's modules.
    in_other_site = "/site-packages/" in file or "/dist-packages/" in file
    is_installed = in_other_site or file.startswith(_INSTALLED)
    return file.endswith(".py") and not is_installed and not is_known_library(spec.name)


def is_known_library(module: str) -> bool:
    """Whether the module is in a package that is never the user's, wherever it is installed."""
    return _package(module) in _LIBRARIES


def _package(module: str) -> str:
    return module.partition(".")[0]


@dataclass
class Pin:
    """The one version of the user's code to which a command keeps."""

    key: str
    """It identifies the command, whose workers use the same key."""
    is_adopted: bool
    """Whether this process is one of those workers."""
    texts: dict[str, bytes] = field(default_factory=dict)
    """Each file's source, as it was first read."""
    refreshed: set[str] = field(default_factory=set)
    """The modules that are known to run that source."""


_pin: Pin | None = None


@contextmanager
def pinned() -> Iterator[None]:
    """Keep to the version of each module that the block first uses, whatever is edited later."""
    global _pin
    outer = _pin
    if _pin is None:
        _pin = Pin(uuid4().hex, is_adopted=False)
    try:
        yield
    finally:
        _pin = outer


def current_pin() -> Pin | None:
    return _pin


def adopt_pin(key: str | None) -> None:
    """In a worker, keep to one version of the code until another command sends it work."""
    global _pin
    if _pin is None or (_pin.is_adopted and _pin.key != key):
        _pin = Pin(key, is_adopted=True) if key else None


def read_source(file: str) -> bytes:
    if _pin is None:
        return Path(file).read_bytes()
    if file not in _pin.texts:
        _pin.texts[file] = Path(file).read_bytes()
    return _pin.texts[file]
