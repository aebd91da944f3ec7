"""What a module's source says, found by parsing it and running none of it."""

import ast
from collections.abc import Iterator
from functools import lru_cache
from importlib.util import resolve_name
from itertools import accumulate


@lru_cache(maxsize=4096)
def imported_names(text: bytes, package: str) -> tuple[str, ...]:
    """Return every name that it imports, also inside functions. Not all are modules."""
    return tuple(name for node in _nodes(text) for name in _imported_by(node, package))


def files_named(text: bytes) -> Iterator[str]:
    """Yield the paths that are written out in calls such as `open("a")` and `read_csv("a")`."""
    for node in _nodes(text):
        function, path = _call_with_text(node)
        if isinstance(node, ast.Call) and function == "open":
            modes = [*node.args[1:2], *(key.value for key in node.keywords if key.arg == "mode")]
            if all(_text_of(mode).startswith("r") for mode in modes):
                yield path
        elif function.startswith(("read_", "load")):
            yield path
        elif isinstance(node, ast.Attribute) and node.attr in ("read_text", "read_bytes"):
            function, path = _call_with_text(node.value)
            if function == "Path":
                yield path


def global_names(text: bytes) -> set[str]:
    """Return the names that its functions assign with a `global` statement."""
    return {name for node in _nodes(text) if isinstance(node, ast.Global) for name in node.names}


def _nodes(text: bytes) -> Iterator[ast.AST]:
    try:
        return ast.walk(ast.parse(text))
    except SyntaxError:  # Python reports it if the module is ever imported.
        return iter(())


def _imported_by(node: ast.AST, package: str) -> Iterator[str]:
    function, given = _call_with_text(node)
    if isinstance(node, ast.Import):
        for alias in node.names:  # `import a.b` also gives access to `a`.
            yield from accumulate(alias.name.split("."), "{}.{}".format)
    elif isinstance(node, ast.ImportFrom):
        for origin in _absolute("." * node.level + (node.module or ""), package):
            yield from (origin, *(f"{origin}.{alias.name}" for alias in node.names))
    elif function in ("import_module", "__import__"):
        yield from _absolute(given, package)


def _absolute(name: str, package: str) -> list[str]:
    try:
        return [resolve_name(name, package)]
    except ImportError:  # It reaches above the top of the package.
        return []


def _call_with_text(node: ast.AST) -> tuple[str, str]:
    """Return a call's function and first argument if that is a string, or two empty strings."""
    if isinstance(node, ast.Call) and node.args and _text_of(node.args[0]):
        return ast.unparse(node.func).rpartition(".")[2], _text_of(node.args[0])
    return "", ""


def _text_of(node: ast.AST) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""
