"""A user's own modules: their source, and whether this process still runs that source.

Python imports a module once, and never notices an edit. So kuaisim records the source from which
each of the user's modules is imported, and `refresh` runs again those that are out of date. Inside
`pinned`, each file is read once, so that a command has one version of the code from start to end.
"""

import marshal
import os
import sys
import sysconfig
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, spec_from_file_location
from inspect import getattr_static
from itertools import count
from pathlib import Path
from traceback import walk_stack
from types import FunctionType, ModuleType
from typing import Any, NamedTuple
from uuid import uuid4
from warnings import warn_explicit
from weakref import WeakSet

from kuaisim.core.errors import InputError
from kuaisim.core.plugins.data_files import assume_read, has_read_changed_file, watch_reads
from kuaisim.core.plugins.source_text import files_named, global_names, imported_names

LIBRARIES = {"gymnasium", "kuaisim", "numpy", "pandas", "ray", "scipy", "sklearn", "torch"}
"""These are never the user's, wherever they are installed."""
_INSTALLED = tuple(sysconfig.get_path(part) + os.sep for part in ("stdlib", "purelib", "platlib"))
_SET_BY_IMPORT = {"__name__", "__package__", "__loader__", "__spec__", "__file__", "__path__"}


class OutdatedModuleError(InputError):
    """A module is out of date, and only the user may run it again."""


class Source(NamedTuple):
    file: str
    text: bytes
    imports: tuple[str, ...]


class _Import(NamedTuple):
    text: bytes | None
    """The source that was run, or None if that is unknown or did not run to its end."""
    order: int
    is_repeat: bool
    """Whether it replaced an earlier import, from which other modules may still hold values."""
    members: Mapping[str, object] | None = None
    """What the source left in the module, or None if kuaisim did not see it run."""


@dataclass
class _Pin:
    key: str
    is_adopted: bool
    texts: dict[str, bytes] = field(default_factory=dict)
    refreshed: set[str] = field(default_factory=set)


_imports: dict[tuple[str, str], _Import] = {}
"""The latest import of each module, by its name and its file."""
_earlier: dict[str, bytes] = {}
"""The text of each module's file that was imported before kuaisim, as kuaisim first found it."""
_STARTED_AT = time.time()
_running_again: set[str] = set()
_order = count(1)
_pin: _Pin | None = None
replaced: WeakSet[Any] = WeakSet()
"""The classes and functions that `refresh` has replaced in their modules."""


def record_imports() -> None:
    """Record from now on the source from which each of the user's modules is imported."""
    for module in list(sys.modules.values()):
        # An ordinary lookup would make a lazy module load itself.
        spec = getattr_static(module, "__spec__", None)
        if isinstance(spec, ModuleSpec) and is_users(spec):
            with suppress(OSError):
                _earlier[str(spec.origin)] = _read(str(spec.origin))
            watch_reads(spec.name)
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
            found[module] = Source(str(spec.origin), text, imported_names(text, spec.parent or ""))
            pending += found[module].imports
    return found


def refresh(root: str) -> None:
    """Run again whichever of a module and its helpers are out of date in this process.

    A module is out of date if its source has changed, or a file that it has read, or a module that
    it imports. The others keep their state, and so does one that is still being imported.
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
    frames = (frame for frame, _ in walk_stack(sys._getframe()))
    running = {
        frame.f_globals.get("__name__") for frame in frames if frame.f_code.co_name == "<module>"
    }
    for name, source in modules.items():
        watch_reads(name)
        if name in sys.modules and (name, source.file) not in _imports:
            _record_unseen(name, source)
    skipped = done | running | _running_again
    stale = _stale({name: source for name, source in modules.items() if name not in skipped})
    _refuse_unseen(stale)
    _running_again.update(stale)
    try:
        _run_again(stale)
    finally:
        _running_again.difference_update(stale)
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
        outside = _set_from_outside(module, self.path)
        _imports[key] = _Import(None, next(_order), is_repeat, {})
        watch_reads(self.name, afresh=True)
        finished = None
        try:
            super().exec_module(module)
            finished = text
        finally:
            _imports[key] = _Import(finished, next(_order), is_repeat, _new_in(module, outside))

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


def _record_unseen(name: str, source: Source) -> None:
    """Record a module whose import kuaisim did not see, as far as that can be told afterwards."""
    text = _earlier.get(source.file, source.text)
    is_edited = _differs_from_bytecode(sys.modules[name], source.file, text)
    _imports[name, source.file] = _Import(None if is_edited else text, 0, False)
    if source.file in _earlier:
        assume_read(name, files_named(text), _STARTED_AT)


def _differs_from_bytecode(module: ModuleType, file: str, text: bytes) -> bool:
    """Whether the bytecode that Python cached shows an edit between the import and `text`."""
    import psutil  # Every import of kuaisim loads this module, and few get here.

    if Path(file).stat().st_ctime < psutil.Process().create_time():
        return False
    try:
        cached = Path(getattr(module.__spec__, "cached", None) or "").read_bytes()
        return bool(marshal.loads(cached[16:]) != compile(text, file, "exec", dont_inherit=True))
    except (OSError, EOFError, ValueError):
        return False
    except SyntaxError:
        return True


def _refuse_unseen(stale: Mapping[str, Source]) -> None:
    """In a module that kuaisim did not see run, it cannot tell which values the user has set."""
    loaded = [name for name in list(sys.modules) if name in stale]  # Helpers come first.
    if any(_imports[name, stale[name].file].members is None for name in loaded):
        calls = "; ".join(f"importlib.reload(sys.modules[{name!r}])" for name in loaded)
        raise OutdatedModuleError(
            f"the source or the data of {', '.join(loaded)} has changed. kuaisim does not run "
            "again a module that was imported before it, since that could discard values that you "
            f"have set. Restart Python, or run `{calls}`."
        )


def _stale(modules: Mapping[str, Source]) -> dict[str, Source]:
    keys = ((name, source.file) for name, source in modules.items())
    last = {name: _imports[name, file] for name, file in keys if (name, file) in _imports}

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
    of a fresh import, and no name survives from the old source. What the user has assigned to a
    module is kept, unless its functions assign that name too, as they do to fill a cache.
    """
    waiting = {name: sys.modules[name] for name in stale if name in sys.modules}
    kept: dict[str, dict[str, object]] = {}

    def run(name: str) -> None:
        module = waiting.pop(name)
        del vars(module)["__getattr__"]
        try:
            _Loader(name, stale[name].file).exec_module(module)
        finally:
            vars(module).update(kept[name])

    def member(name: str, attribute: str) -> object:
        module = waiting[name]
        run(name)
        return getattr(module, attribute)

    for name, module in waiting.items():
        kept[name] = _set_from_outside(module, stale[name].file)
        _announce(name, stale[name].file, kept[name])
    for name, module in waiting.items():
        _imports[name, stale[name].file] = _Import(None, next(_order), True, {})
        _empty(module)
        vars(module).update(kept[name], __getattr__=partial(member, name))
    while waiting:
        run(next(iter(waiting)))
    order = next(_order)  # It is shared, or modules that import each other would never be fresh.
    for name, source in stale.items():
        members = _imports[name, source.file].members
        _imports[name, source.file] = _Import(source.text, order, True, members)
        if name not in sys.modules:
            watch_reads(name, afresh=True)


def _announce(module: str, file: str, kept: Mapping[str, object]) -> None:
    text = f"kuaisim runs {module} again, because its source, its data or a helper has changed. "
    if kept:
        text += f"It keeps what you assigned to {', '.join(kept)}. Its other values are reset."
    else:
        text += "Its values are reset."
    # `warn` would show this only at the first edit, and callers hide a ResultWarning.
    warn_explicit(text, UserWarning, file, 0)


def _set_from_outside(module: ModuleType, file: str) -> dict[str, object]:
    last = _imports.get((module.__name__, file))
    if last is None or last.members is None:
        return {}
    own = global_names(last.text or b"")
    return {
        name: value
        for name, value in _new_in(module, last.members).items()
        if not (name in own or name.startswith("__") or _is_submodule(module, name))
    }


def _new_in(module: ModuleType, known: Mapping[str, object]) -> dict[str, object]:
    members = vars(module).copy().items()
    return {name: value for name, value in members if name not in known or known[name] is not value}


def _is_submodule(module: ModuleType, name: str) -> bool:
    return vars(module)[name] is sys.modules.get(f"{module.__name__}.{name}", module)


def _empty(module: ModuleType) -> None:
    for name, value in list(vars(module).items()):
        if name not in _SET_BY_IMPORT and not _is_submodule(module, name):
            del vars(module)[name]
            if isinstance(value, type | FunctionType) and value.__module__ == module.__name__:
                replaced.add(value)
