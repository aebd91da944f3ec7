"""A user's own modules: their source, and whether this process still runs that source.

Python imports a module once, and never notices an edit. So kuaisim records the source from which
each of the user's modules is imported, and `refresh` runs again those that are out of date. Inside
`pinned`, each file is read once, so that a command has one version of the code from start to end.
"""

import ast
import os
import sys
import sysconfig
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, resolve_name, spec_from_file_location
from itertools import accumulate, count
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple
from uuid import uuid4
from weakref import WeakSet

from kuaisim.core.data_files import has_read_changed_file, watch_reads

LIBRARIES = {"gymnasium", "kuaisim", "numpy", "pandas", "ray", "scipy", "sklearn", "torch"}
"""These are never the user's, wherever they are installed."""
_INSTALLED = tuple(sysconfig.get_path(part) + os.sep for part in ("stdlib", "purelib", "platlib"))
_SET_BY_IMPORT = {"__name__", "__package__", "__loader__", "__spec__", "__file__", "__path__"}


class Source(NamedTuple):
    file: str
    text: bytes
    imports: tuple[str, ...]
    """Every name that it imports, also inside functions. Not all are modules."""


class _Import(NamedTuple):
    text: bytes | None
    """The source that was run, or None if that is unknown or did not run to its end."""
    order: int
    is_repeat: bool
    """Whether it replaced an earlier import, from which other modules may still hold values."""


@dataclass
class _Pin:
    key: str
    is_adopted: bool
    texts: dict[str, bytes] = field(default_factory=dict)
    refreshed: set[str] = field(default_factory=set)


_imports: dict[tuple[str, str], _Import] = {}
"""The latest import of each module, by its name and its file."""
_order = count(1)
_pin: _Pin | None = None
replaced: WeakSet[Any] = WeakSet()
"""The classes and functions that `refresh` has replaced in their modules."""


def record_imports() -> None:
    """Record from now on the source from which each of the user's modules is imported."""
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder())


@contextmanager
def pinned() -> Iterator[None]:
    """Keep to the version of each module that the block first uses, whatever is edited later."""
    global _pin
    outer, _pin = _pin, _pin or _Pin(uuid4().hex, is_adopted=False)
    try:
        yield
    finally:
        _pin = outer


def pin_key() -> str | None:
    return _pin.key if _pin else None


def adopt_pin(key: str | None) -> None:
    """In a worker, keep to one version of the code until another command sends it work."""
    global _pin
    if _pin is None or (_pin.is_adopted and _pin.key != key):
        _pin = _Pin(key, is_adopted=True) if key else None


def sources(root: str) -> dict[str, Source]:
    """Return the source of a module and of the user's modules that it imports, by their names.

    The files are found and parsed without being imported, so this runs none of the user's code.
    """
    found, pending, visited = {}, [root], set()
    while pending:
        module = pending.pop()
        if module in visited:
            continue
        visited.add(module)
        package = module.partition(".")[0]
        is_own_package = package == root.partition(".")[0]
        spec = find(module) if is_own_package or package not in LIBRARIES else None
        if spec and (is_users(spec) or (is_own_package and str(spec.origin).endswith(".py"))):
            text = _read(str(spec.origin))
            found[module] = Source(str(spec.origin), text, _imported(text, spec.parent or ""))
            pending += found[module].imports
    return found


def refresh(root: str) -> None:
    """Run again whichever of a module and its helpers are out of date in this process.

    A module is out of date if its source has changed, or a file that it has read, or a module that
    it imports. The others keep their state.
    """
    done = _pin.refreshed if _pin else set()
    if root in done or root.partition(".")[0] in LIBRARIES:
        return
    if root == "__main__":  # A script or a notebook is never run again.
        watch_reads(root, afresh=True)
        done.add(root)
        return
    try:
        modules = {name: source for name, source in sources(root).items() if name != "__main__"}
    except OSError:  # A module in an archive, or one whose file is gone, has no newer source.
        return
    for name in modules:
        watch_reads(name)
    stale = _stale({name: source for name, source in modules.items() if name not in done})
    _run_again(stale)
    done.update(modules)


def find(module: str) -> ModuleSpec | None:
    loaded = sys.modules.get(module)
    if loaded:
        file = getattr(loaded, "__file__", None)  # A script has a file, but no spec.
        spec: ModuleSpec | None = getattr(loaded, "__spec__", None)
        return spec or (spec_from_file_location(module, file) if file else None)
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
    is_library = in_other_site or file.startswith(_INSTALLED)
    return file.endswith(".py") and not is_library and spec.name.partition(".")[0] not in LIBRARIES


class _Finder:
    """Finds a module as the finders after it would, and gives a user's module our loader."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if type(spec.loader) is SourceFileLoader and is_users(spec):
                    spec.loader = _Loader(name, str(spec.origin))
                return spec
        return None


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        key, text = (self.name, self.path), _read(self.path)
        is_repeat = key in _imports or "__builtins__" in vars(module)
        _imports[key] = _Import(None, next(_order), is_repeat)
        watch_reads(self.name, afresh=True)
        super().exec_module(module)
        _imports[key] = _Import(text, next(_order), is_repeat)

    def get_data(self, path: str) -> bytes:
        return _read(path) if path == self.path else super().get_data(path)

    def path_stats(self, path: str) -> Mapping[str, Any]:
        """Key the cached bytecode by content. Python's key misses an edit in the same second."""
        text = _read(path)
        return {"mtime": zlib.crc32(text), "size": len(text)}


def _read(file: str) -> bytes:
    texts = _pin.texts if _pin else {}
    if file not in texts:
        texts[file] = Path(file).read_bytes()
    return texts[file]


def _stale(modules: Mapping[str, Source]) -> dict[str, Source]:
    last = {}
    for name, source in modules.items():
        if (name, source.file) not in _imports and name in sys.modules:
            # It was imported unobserved, so only a file older than the process is surely the same.
            is_older = Path(source.file).stat().st_ctime < _process_start()
            _imports[name, source.file] = _Import(source.text if is_older else None, 0, False)
        if (name, source.file) in _imports:
            last[name] = _imports[name, source.file]

    def is_stale(name: str) -> bool:
        helpers = [helper for helper in modules[name].imports if helper in last]
        return (
            last[name].text != modules[name].text
            or has_read_changed_file(name)
            or any(helper in stale for helper in helpers)
            or any(last[each].is_repeat and last[each].order > last[name].order for each in helpers)
        )

    stale: dict[str, Source] = {}
    while True:
        more = {name: modules[name] for name in last if name not in stale and is_stale(name)}
        if not more:
            return stale
        stale |= more


def _run_again(stale: Mapping[str, Source]) -> None:
    """Run the modules in place, as `importlib.reload` does, so the user's references stay valid.

    All are emptied first, and each runs when a name is first taken from it. That gives the order
    of a fresh import, and no name survives from the old source.
    """
    waiting = {name: sys.modules[name] for name in stale if name in sys.modules}

    def run(name: str) -> None:
        module = waiting.pop(name)
        del vars(module)["__getattr__"]
        _Loader(name, stale[name].file).exec_module(module)

    def member(name: str, attribute: str) -> object:
        module = waiting[name]
        run(name)
        return getattr(module, attribute)

    for name, module in waiting.items():
        _imports[name, stale[name].file] = _Import(None, next(_order), True)
        _empty(module)
        vars(module)["__getattr__"] = partial(member, name)
    while waiting:
        run(next(iter(waiting)))
    order = next(_order)  # It is shared, or modules that import each other would never be fresh.
    for name, source in stale.items():
        _imports[name, source.file] = _Import(source.text, order, True)
        if name not in sys.modules:
            watch_reads(name, afresh=True)


def _empty(module: ModuleType) -> None:
    for name, value in list(vars(module).items()):
        is_submodule = value is sys.modules.get(f"{module.__name__}.{name}", module)
        if name not in _SET_BY_IMPORT and not is_submodule:
            del vars(module)[name]
            if isinstance(value, type | FunctionType) and value.__module__ == module.__name__:
                replaced.add(value)


@cache
def _process_start() -> float:
    import psutil  # Every import of kuaisim loads this module, and few get here.

    return float(psutil.Process().create_time())


@lru_cache(maxsize=4096)
def _imported(text: bytes, package: str) -> tuple[str, ...]:
    try:
        nodes = ast.walk(ast.parse(text))
    except SyntaxError:  # Python reports it if the module is ever imported.
        return ()
    return tuple(name for node in nodes for name in _imported_by(node, package))


def _imported_by(node: ast.AST, package: str) -> Iterable[str]:
    if isinstance(node, ast.Import):
        for alias in node.names:  # `import a.b` also gives access to `a`.
            yield from accumulate(alias.name.split("."), "{}.{}".format)
    elif isinstance(node, ast.ImportFrom) and node.level <= package.count(".") + bool(package):
        origin = resolve_name("." * node.level + (node.module or ""), package)
        yield from (origin, *(f"{origin}.{alias.name}" for alias in node.names))
