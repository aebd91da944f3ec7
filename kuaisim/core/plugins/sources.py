"""Digests of plug-ins' source code, and the check that a worker runs the same code."""

import hashlib
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from socket import gethostname
from typing import Any

import cloudpickle

from kuaisim.core.errors import InputError
from kuaisim.core.plugins.data_files import files_read
from kuaisim.core.plugins.interactive import (
    PREFIX,
    InteractivePlugins,
    interactive_digest,
    member_named,
    modules_used,
)
from kuaisim.core.plugins.loading import NAME, importing
from kuaisim.core.plugins.user_modules import (
    LIBRARIES,
    adopt_pin,
    find,
    is_users,
    pin_key,
    refresh,
    sources,
)
from kuaisim.core.seeding import digest


def plugins_in(value: object, key: str = "") -> dict[str, str]:
    """Find the plug-ins that a value names at any depth, and return them by dotted key."""
    if isinstance(value, Mapping | list | tuple):
        parts = value.items() if isinstance(value, Mapping) else enumerate(value)
        nested = (plugins_in(part, f"{key}.{name}" if key else str(name)) for name, part in parts)
        return {path: name for found in nested for path, name in found.items()}
    match = NAME.fullmatch(value) if isinstance(value, str) else None
    if match is None or not match[2].isidentifier():
        return {}
    if match[0].startswith(PREFIX):
        return {} if member_named(match[0]) is None else {key: match[0]}
    # A setting may name a library's class, such as `torch.nn:ReLU`. That is not a plug-in.
    if match[1].partition(".")[0] in LIBRARIES | sys.stdlib_module_names:
        return {}
    spec = find(match[1])
    return {key: match[0]} if spec and spec.origin else {}


def source_digest(name: str) -> str:
    """Digest a plug-in's source and that of the user's modules that it imports. Run none of it."""
    if name.startswith(PREFIX):
        return interactive_digest(name, _user_module_digest)
    found = sources(name.partition(":")[0])
    texts = {module: hashlib.sha256(source.text).hexdigest() for module, source in found.items()}
    return digest(texts)[:16]


def running_digest(name: str) -> str:
    """Like `source_digest`, but first bring this process up to date with that source."""
    for module in _modules_of(name):
        _refresh(module)
    return source_digest(name)


@dataclass(frozen=True)
class SentPlugins(InteractivePlugins):
    """The plug-ins of some work for another process, which calls `install` before it begins."""

    modules: Mapping[str, str]
    """The digest of each module that holds a plug-in, or that one of those in `pickles` uses."""
    pin: str | None

    def install(self) -> None:
        """Make this process run the sender's version of the plug-ins, or raise an InputError."""
        self._refresh()
        for module, expected in self.modules.items():
            if source_digest(module) != expected:
                raise InputError(
                    f"the source of {module} on {gethostname()} is not what the command began "
                    "with. If you edited it meanwhile, run the command again. Otherwise give every "
                    "node the same files, as `ray job submit --working-dir .` does."
                )
        super().install()

    def files_read(self) -> dict[str, str]:
        """Return a digest of each data file that the plug-ins have read in this process."""
        return _files_read(self.modules, has_live=bool(self.pickles))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Ray keeps workers between commands. Whatever is unpickled after this gets fresh code."""
        vars(self).update(state)
        with suppress(InputError):  # `install` raises it where it can be reported.
            self._refresh()

    def _refresh(self) -> None:
        if self.modules or self.pickles:
            adopt_pin(self.pin)
            for module in self.modules:
                _refresh(module)


def plugins_to_send(value: object) -> SentPlugins:
    """Pack the plug-ins that a value names, as this process runs them."""
    digests = {name: running_digest(name) for name in plugins_in(value).values()}
    live = (name for name in digests if name.startswith(PREFIX))
    pickles = {name: (cloudpickle.dumps(member_named(name)), digests[name]) for name in live}
    modules = {module: source_digest(module) for name in digests for module in _modules_of(name)}
    return SentPlugins(pickles, modules, pin_key())


def files_read_by(value: object) -> dict[str, str]:
    """Like `SentPlugins.files_read`, for the plug-ins that a value names."""
    names = plugins_in(value).values()
    roots = [module for name in names for module in _modules_of(name)]
    return _files_read(roots, has_live=any(name.startswith(PREFIX) for name in names))


def _files_read(roots: Iterable[str], has_live: bool) -> dict[str, str]:
    modules = [module for root in roots for module in sources(root)]
    return files_read([*modules, "__main__"] if has_live else modules)


def _refresh(module: str) -> None:
    with importing(module):
        refresh(module)


def _modules_of(name: str) -> list[str]:
    if name.startswith(PREFIX):
        return modules_used(name, _is_user_module)
    return [name.partition(":")[0]]


def _is_user_module(module: str) -> bool:
    spec = None if module == "__main__" else find(module)
    return spec is not None and is_users(spec)


def _user_module_digest(module: str) -> str | None:
    return source_digest(module) if _is_user_module(module) else None
