"""Running a user's module again when this process no longer runs its latest source.

Python imports a module once, and never notices an edit. So an import hook records the source from
which each of the user's modules is run, and `refresh` runs again those that are out of date. A
module that was imported before kuaisim, or by another hook, is called unseen here. It is refused
once it is out of date, because we cannot tell which of its values the user has assigned.
"""

import marshal
import sys
import time
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from inspect import getattr_static
from itertools import count
from pathlib import Path
from traceback import walk_stack
from types import FunctionType, ModuleType
from typing import Any, NamedTuple
from warnings import warn_explicit
from weakref import WeakSet

from kuaisim.core.errors import InputError
from kuaisim.core.plugins.data_files import (
    assume_read,
    forget_reads,
    has_read_changed_file,
    watch_reads,
)
from kuaisim.core.plugins.user_modules import (
    Source,
    current_pin,
    files_named,
    global_names,
    is_known_library,
    is_users,
    read_source,
    sources,
)

_SET_BY_IMPORT = {"__name__", "__package__", "__loader__", "__spec__", "__file__", "__path__"}
IMPORTED_AT = time.time()


class _Import(NamedTuple):
    """The record of one run of a module's source."""

    text: bytes | None
    """The source that was run, or None if that is unknown or did not run to its end."""
    order: int
    """An import that ended later has a higher number."""
    is_repeat: bool
    """Whether it replaced an earlier import, from which other modules may still hold values."""
    members: Mapping[str, object] | None
    """What the source left in the module, or None if the module is unseen."""


_imports: dict[tuple[str, str], _Import] = {}
"""The latest import of each module, by its name and its file."""
_order = count(1)
_texts_at_start: dict[str, bytes] = {}
"""The files of the modules that were imported before kuaisim, as kuaisim first found them."""
_running_again: set[str] = set()
replaced: WeakSet[Any] = WeakSet()
"""The classes and functions that `refresh` has replaced in their modules."""


def refresh(root: str) -> None:
    """Run again whichever of a module and the user's modules that it imports are out of date.

    The others keep their state, and so does one that is still being imported. A command refreshes
    each module only once.
    """
    pin = current_pin()
    refreshed = pin.refreshed if pin else set()
    if root in refreshed or is_known_library(root):
        return
    if root == "__main__":  # A script or a notebook is never run again.
        forget_reads(root)
        refreshed.add(root)
        return
    with importing(root):
        try:
            modules = sources(root)
        except OSError:  # A module in an archive, or one whose file is gone, has no newer source.
            return
        modules.pop("__main__", None)
        for name, source in modules.items():
            watch_reads(name)
            if name in sys.modules and (name, source.file) not in _imports:
                _record_unseen(name, source)
    stale = _out_of_date(modules, skipped=refreshed | _being_imported() | _running_again)
    _refuse_unseen(stale)
    _running_again.update(stale)
    try:
        with importing(root):
            _run_again(stale)
    finally:
        _running_again.difference_update(stale)
    refreshed.update(modules)


@contextmanager
def importing(module: str) -> Iterator[None]:
    """Report whatever the block raises as a fault of the user's module."""
    try:
        yield
    except Exception as error:  # noqa: BLE001 - a user's module can raise anything.
        raise InputError(
            f"cannot import {module} ({type(error).__name__}: {error}). Correct the module, "
            "install it, or run from the folder that holds it."
        ) from None


def _being_imported() -> set[str]:
    frames = [frame for frame, _ in walk_stack(sys._getframe())]
    top_level = [frame for frame in frames if frame.f_code.co_name == "<module>"]
    return {frame.f_globals.get("__name__", "") for frame in top_level}


def _out_of_date(modules: Mapping[str, Source], skipped: Collection[str]) -> dict[str, Source]:
    """Find the modules whose source or data has changed, and those that hold their old values."""
    last = {
        name: _imports[name, source.file]
        for name, source in modules.items()
        if name not in skipped and (name, source.file) in _imports
    }
    stale: dict[str, Source] = {}

    def is_stale(name: str) -> bool:
        if last[name].text != modules[name].text or has_read_changed_file(name):
            return True
        for helper in modules[name].imports:
            if helper in stale:
                return True
            if helper in last and last[helper].is_repeat and last[helper].order > last[name].order:
                return True  # The helper has run again since this module imported it.
        return False

    while True:
        more = {name: modules[name] for name in last if name not in stale and is_stale(name)}
        if not more:
            return stale
        stale |= more


# Running modules again


def _run_again(stale: Mapping[str, Source]) -> None:
    """Run the modules in place, as `importlib.reload` does, so the user's references stay valid.

    All are emptied first, and each runs when a name is first taken from it. That gives the order
    of a fresh import, and no name survives from the old source.
    """
    waiting = {name: sys.modules[name] for name in stale if name in sys.modules}
    kept = {name: _assigned_by_user(module, stale[name].file) for name, module in waiting.items()}

    def run(name: str) -> ModuleType:
        module = waiting.pop(name)
        del vars(module)["__getattr__"]
        try:
            _Loader(name, stale[name].file).exec_module(module)
        finally:
            vars(module).update(kept[name])
        return module

    def run_and_get(name: str, attribute: str) -> object:
        return getattr(run(name), attribute)

    for name in waiting:  # If warnings are errors, this raises before any module is emptied.
        _announce(name, stale[name].file, kept[name])
    for name, module in waiting.items():
        _imports[name, stale[name].file] = _Import(None, next(_order), is_repeat=True, members={})
        _empty(module)
        vars(module).update(kept[name], __getattr__=partial(run_and_get, name))
    while waiting:
        run(next(iter(waiting)))

    order = next(_order)  # It is shared, or modules that import each other would never be fresh.
    for name, source in stale.items():
        members = _imports[name, source.file].members
        _imports[name, source.file] = _Import(source.text, order, is_repeat=True, members=members)
        if name not in sys.modules:
            forget_reads(name)


def _announce(module: str, file: str, kept: Mapping[str, object]) -> None:
    text = f"kuaisim runs {module} again, because its source, its data or a helper has changed. "
    if kept:
        text += f"It keeps what you assigned to {', '.join(kept)}. Its other values are reset."
    else:
        text += "Its values are reset."
    # `warn` would show this only at the first edit, and callers hide a ResultWarning.
    warn_explicit(text, UserWarning, file, 0)


def _empty(module: ModuleType) -> None:
    for name, value in list(vars(module).items()):
        if name not in _SET_BY_IMPORT and not _is_submodule(module, name):
            del vars(module)[name]
            if isinstance(value, type | FunctionType) and value.__module__ == module.__name__:
                replaced.add(value)


def _assigned_by_user(module: ModuleType, file: str) -> dict[str, object]:
    """Return the values that were assigned to a module since it ran, as in `ranker.MODEL = model`.

    A name that the module's own functions assign is left out, since it may be a stale cache.
    """
    last = _imports.get((module.__name__, file))
    if last is None or last.members is None:
        return {}
    assigned_by_module = global_names(last.text or b"")
    return {
        name: value
        for name, value in _members_except(module, last.members).items()
        if not (name in assigned_by_module or name.startswith("__") or _is_submodule(module, name))
    }


def _members_except(module: ModuleType, known: Mapping[str, object]) -> dict[str, object]:
    members = vars(module).copy().items()
    return {name: value for name, value in members if name not in known or known[name] is not value}


def _is_submodule(module: ModuleType, name: str) -> bool:
    submodule = sys.modules.get(f"{module.__name__}.{name}")
    return submodule is not None and vars(module)[name] is submodule


# The import hook


def record_imports() -> None:
    """Record from now on the source from which each of the user's modules is imported."""
    for module in list(sys.modules.values()):
        # An ordinary lookup would make a lazy module load itself.
        spec = getattr_static(module, "__spec__", None)
        if isinstance(spec, ModuleSpec) and is_users(spec):
            with suppress(OSError):
                _texts_at_start[str(spec.origin)] = read_source(str(spec.origin))
            watch_reads(spec.name)
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder())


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
    """Runs a module from its pinned source, and records that in `_imports`."""

    def exec_module(self, module: ModuleType) -> None:
        key = (self.name, self.path)
        text = read_source(self.path)
        # Python adds `__builtins__` to a module when it runs, which reveals an unseen import.
        is_repeat = key in _imports or "__builtins__" in vars(module)
        assigned = _assigned_by_user(module, self.path)
        _imports[key] = _Import(None, next(_order), is_repeat, members={})
        forget_reads(self.name)
        finished_text = None
        try:
            super().exec_module(module)
            finished_text = text
        finally:
            members = _members_except(module, assigned)
            _imports[key] = _Import(finished_text, next(_order), is_repeat, members)

    def get_data(self, path: str) -> bytes:
        return read_source(path) if path == self.path else super().get_data(path)

    def path_stats(self, path: str) -> Mapping[str, Any]:
        """Key the cached bytecode by content. Python's key misses an edit in the same second."""
        text = read_source(path)
        return {"mtime": zlib.crc32(text), "size": len(text)}


# Unseen modules


def _record_unseen(name: str, source: Source) -> None:
    """Record an unseen module's import, as far as that can be told afterwards."""
    text = _texts_at_start.get(source.file, source.text)
    known_text = None if _differs_from_bytecode(sys.modules[name], source.file, text) else text
    _imports[name, source.file] = _Import(known_text, order=0, is_repeat=False, members=None)
    if source.file in _texts_at_start:
        assume_read(name, files_named(text), before=IMPORTED_AT)


def _differs_from_bytecode(module: ModuleType, file: str, text: bytes) -> bool:
    """Whether the bytecode that Python cached shows an edit between the import and `text`."""
    import psutil  # Every import of kuaisim loads this module, and few get here.

    if Path(file).stat().st_ctime < psutil.Process().create_time():
        return False
    try:
        cached = Path(getattr(module.__spec__, "cached", None) or "").read_bytes()
        code = marshal.loads(cached[16:])  # A .pyc file starts with a header of 16 bytes.
        return bool(code != compile(text, file, "exec", dont_inherit=True))
    except (OSError, EOFError, ValueError):
        return False
    except SyntaxError:
        return True


def _refuse_unseen(stale: Mapping[str, Source]) -> None:
    loaded = [name for name in list(sys.modules) if name in stale]  # Helpers come first.
    if any(_imports[name, stale[name].file].members is None for name in loaded):
        calls = "; ".join(f"importlib.reload(sys.modules[{name!r}])" for name in loaded)
        raise InputError(
            f"the source or the data of {', '.join(loaded)} has changed. kuaisim does not run "
            "again a module that was imported before it, since that could discard values that you "
            f"have set. Restart Python, or run `{calls}`."
        )
