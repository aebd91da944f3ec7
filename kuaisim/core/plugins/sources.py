"""Finding the plug-ins that settings name, digesting their code, and sending them to a worker."""

import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from socket import gethostname
from typing import Any

from kuaisim.core.errors import InputError
from kuaisim.core.native.library import follow, path_name
from kuaisim.core.plugins import interactive
from kuaisim.core.plugins.data_files import files_read
from kuaisim.core.plugins.loading import NAME
from kuaisim.core.plugins.reloading import refresh
from kuaisim.core.plugins.user_modules import (
    adopt_pin,
    current_pin,
    find,
    is_known_library,
    module_digest,
    sources,
)


def plugins_in(value: object, key: str = "") -> dict[str, str]:
    """Find the plug-ins that a value names at any depth, and return them by dotted key."""
    if isinstance(value, str):
        return {key: value} if _names_a_plugin(value) else {}
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    found: dict[str, str] = {}
    if isinstance(value, Mapping):
        for name, part in value.items():
            found |= plugins_in(part, f"{key}.{name}" if key else str(name))
    return found


def _names_a_plugin(text: str) -> bool:
    module, _, member = text.partition(":")
    if not (NAME.fullmatch(text) and member.isidentifier()):
        return False
    if module == "__main__":
        return interactive.member_named(text) is not None
    # A setting may name a library's class, such as `torch.nn:ReLU`. That is not a plug-in.
    if is_known_library(module) or module.partition(".")[0] in sys.stdlib_module_names:
        return False
    spec = find(module)
    return bool(spec and spec.origin)


def source_digest(name: str) -> str:
    """Digest a plug-in's code and that of the user's modules that it imports. Run none of it."""
    if name.startswith(interactive.PREFIX):
        return interactive.digest(name)
    return module_digest(name.partition(":")[0])


def running_digest(name: str) -> str:
    """Bring this process up to date with a plug-in's source, and return its `source_digest`."""
    for module in _modules_of([name]):
        refresh(module)
    return source_digest(name)


def files_read_by(value: object) -> dict[str, str]:
    """Digest each data file that the plug-ins named in a value have read in this process."""
    names = plugins_in(value).values()
    has_interactive = any(name.startswith(interactive.PREFIX) for name in names)
    return _files_read(_modules_of(names), has_interactive)


def plugins_to_send(value: object) -> "SentPlugins":
    """Pack the plug-ins that a value names, as this process runs them."""
    names = plugins_in(value).values()
    for module in _modules_of(names):
        refresh(module)
    pickles = {
        name: interactive.pack(name) for name in names if name.startswith(interactive.PREFIX)
    }
    digests = {module: module_digest(module) for module in _modules_of(names)}
    pin = current_pin()
    return SentPlugins(pickles, digests, pin.key if pin else None, path_name())


@dataclass(frozen=True)
class SentPlugins:
    """The plug-ins of some work for another process, which calls `install` before it begins."""

    pickles: Mapping[str, interactive.Packed]
    """The interactive plug-ins by name. They are sent whole, since a worker cannot import them."""
    modules: Mapping[str, str]
    """The digest of each module that holds a plug-in, or that an interactive one uses."""
    pin_key: str | None
    kernels: str
    """The sender's path through the kernels, which decides the numbers as its plug-ins do."""

    def install(self) -> None:
        """Make this process run the sender's plug-ins and kernels, or raise an InputError."""
        follow(self.kernels)
        self._refresh()
        for module, expected in self.modules.items():
            if module_digest(module) != expected:
                raise InputError(
                    f"the source of {module} on {gethostname()} is not what the command began "
                    "with. If you edited it meanwhile, run the command again. Otherwise give every "
                    "node the same files, as `ray job submit --working-dir .` does."
                )
        for name, packed in self.pickles.items():
            interactive.unpack(name, packed)

    def files_read(self) -> dict[str, str]:
        """Digest each data file that the plug-ins have read in this process."""
        return _files_read(self.modules, has_interactive=bool(self.pickles))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Ray keeps workers between commands. Whatever is unpickled after this gets fresh code."""
        vars(self).update(state)
        with suppress(InputError):  # `install` raises it where it can be reported.
            self._refresh()

    def _refresh(self) -> None:
        if self.modules or self.pickles:
            adopt_pin(self.pin_key)
            for module in self.modules:
                refresh(module)


def _modules_of(names: Iterable[str]) -> list[str]:
    """List the modules that hold these plug-ins, or that the interactive ones use."""
    modules = []
    for name in names:
        if name.startswith(interactive.PREFIX):
            modules += interactive.modules_used(name)
        else:
            modules.append(name.partition(":")[0])
    return modules


def _files_read(roots: Iterable[str], has_interactive: bool) -> dict[str, str]:
    modules = [module for root in roots for module in sources(root)]
    if has_interactive:
        modules.append("__main__")
    return files_read(modules)
