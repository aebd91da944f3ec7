"""What a module's source imports, opens and assigns, found by parsing it and running none of it."""

import ast
from collections.abc import Iterator
from functools import lru_cache
from importlib.util import resolve_name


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
