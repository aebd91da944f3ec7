"""Digests of plug-ins' source code, which tell whether a plug-in has been edited.

The files are found and parsed without being imported. So a digest runs none of the user's code, and
does not depend on which modules this process has loaded.
"""

import ast
import hashlib
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name, spec_from_file_location
from itertools import accumulate
from pathlib import Path

from kuaisim.core.live_plugins import PREFIX, LivePlugins, live_digest, member_named
from kuaisim.core.plugins import NAME
from kuaisim.core.seeding import digest

_LIBRARIES = {"gymnasium", "kuaisim", "numpy", "pandas", "ray", "scipy", "sklearn", "torch"}
"""A setting may name a library's class, such as `torch.nn:ReLU`. That is not a plug-in."""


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
    if match[1].partition(".")[0] in _LIBRARIES | sys.stdlib_module_names:
        return {}
    spec = _find(match[1])
    return {key: match[0]} if spec and spec.origin else {}


def live_plugins_in(value: object) -> LivePlugins:
    """Pack those of the plug-ins that a value names which a worker could not import."""
    return LivePlugins.of(plugins_in(value).values(), source_digest)


def source_digest(name: str) -> str:
    """Digest a plug-in's module and the user's modules that it imports."""
    if name.startswith(PREFIX):
        return live_digest(name, _user_module_digest)
    root = name.partition(":")[0]
    sources, pending, visited = {}, [root], set()
    while pending:
        if (module := pending.pop()) in visited:
            continue
        visited.add(module)
        if (spec := _find(module)) and _is_user_source(module, spec, root):
            source = Path(str(spec.origin)).read_bytes()
            sources[module] = hashlib.sha256(source).hexdigest()
            pending += _imports(source, spec.parent or "")
    return digest(sources)[:16]


def _user_module_digest(module: str) -> str | None:
    spec = None if module == "__main__" else _find(module)
    return source_digest(module) if spec and _is_user_source(module, spec, "") else None


def _find(module: str) -> ModuleSpec | None:
    if loaded := sys.modules.get(module):
        file = getattr(loaded, "__file__", None)  # A script has a file, but no spec.
        spec: ModuleSpec | None = getattr(loaded, "__spec__", None)
        return spec or (spec_from_file_location(module, file) if file else None)
    package, _, last = module.rpartition(".")
    if not package:
        return find_spec(module)
    parent = _find(package)
    if parent is None or parent.submodule_search_locations is None:
        return None
    # Given the full name of a folder without an `__init__`, the finder needs its parent imported.
    found = PathFinder.find_spec(last, list(parent.submodule_search_locations))
    if found is not None:
        found.name = module
    return found


def _is_user_source(module: str, spec: ModuleSpec, plugin: str) -> bool:
    """Whether the module is in the plug-in's package, or outside site-packages and kuaisim."""
    file, package = spec.origin or "", module.partition(".")[0]
    libraries = (sysconfig.get_path(part) for part in ("stdlib", "purelib", "platlib"))
    installed = any(Path(file).is_relative_to(folder) for folder in libraries)
    # A venv may also use the system's packages, the user's own, or those of a cluster's modules.
    installed |= bool({"site-packages", "dist-packages"} & {*Path(file).parts})
    return file.endswith(".py") and (
        package == plugin.partition(".")[0] or not (installed or package in _LIBRARIES)
    )


def _imports(source: bytes, package: str) -> Iterator[str]:
    """Yield every name that the source imports, also inside functions. Not all are modules."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # Python reports it if the module is ever imported.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:  # `import a.b` also gives access to `a`.
                yield from accumulate(alias.name.split("."), "{}.{}".format)
        elif isinstance(node, ast.ImportFrom) and node.level <= package.count(".") + bool(package):
            origin = resolve_name("." * node.level + (node.module or ""), package)
            yield from (origin, *(f"{origin}.{alias.name}" for alias in node.names))
