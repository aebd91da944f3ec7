"""Reads docstrings from the source, where Python also keeps those under fields and constants."""

import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any, Self


@dataclass(frozen=True)
class Docstring:
    """A docstring in Google's style."""

    text: str
    sections: dict[str, str]

    @classmethod
    def parse(cls, docstring: str) -> Self:
        text, *parts = re.split(r"^(Args|Returns|Raises|Example):\n", docstring, flags=re.MULTILINE)
        bodies = (textwrap.dedent(it).strip() for it in parts[1::2])
        return cls(text.strip(), dict(zip(parts[::2], bodies, strict=True)))

    @classmethod
    def of(cls, value: Any) -> Self:
        """A class does not inherit a docstring here, and a dataclass gets no automatic one."""
        return cls.parse(ast.get_docstring(_definition(value)) or "")

    @property
    def arguments(self) -> dict[str, str]:
        """Each argument's description. A line may describe several, as in `a, b: ...`."""
        parts = re.split(r"^([*\w][*\w, ]*): ", self.sections.get("Args", ""), flags=re.MULTILINE)
        return dict(zip(parts[1::2], parts[2::2], strict=True))

    @property
    def example(self) -> str:
        fences = re.findall(r"```python\n(.*?)```", self.sections.get("Example", ""), re.DOTALL)
        return "\n".join(fences)


def module_docstring(value: Any) -> str:
    return ast.get_docstring(_tree(value.__module__)) or ""


def assigned_in_module(module: str) -> dict[tuple[str, ...], str]:
    """Return the string under each of a module's assignments, by the names that it assigns."""
    return dict(_assignments(_tree(module).body))


def imported_from(module: str) -> dict[str, str]:
    """Return the module from which this one imports each name."""
    imports = (it for it in _tree(module).body if isinstance(it, ast.ImportFrom))
    return {alias.name: it.module or "" for it in imports for alias in it.names}


def own_members(cls: type) -> dict[str, str]:
    """Return the docstring of each public attribute and method that a class itself defines."""
    body, members = _definition(cls).body, {}
    methods = [it for it in body if isinstance(it, ast.FunctionDef)]
    in_init = [line for it in methods if it.name == "__init__" for line in it.body]
    for names, text in [*_assignments(body), *_assignments(in_init)]:
        members |= {name: text or members.get(name, "") for name in names}
    for method in methods:
        members.setdefault(method.name, ast.get_docstring(method) or "")
    return {name: text for name, text in members.items() if not name.startswith("_")}


def member(cls: type, name: str) -> str:
    """Return a member's docstring from the nearest of kuaisim's classes that has one."""
    owners = (it for it in cls.__mro__ if it.__module__.startswith("kuaisim."))
    return next(filter(None, (own_members(it).get(name) for it in owners)), "")


@cache
def _tree(module: str) -> ast.Module:
    return ast.parse(inspect.getsource(sys.modules[module]))


def _definition(value: Any) -> Any:
    node: Any = _tree(value.__module__)
    for name in value.__qualname__.split("."):
        node = next(it for it in node.body if getattr(it, "name", None) == name)
    return node


def _assignments(body: list[ast.stmt]) -> Iterator[tuple[tuple[str, ...], str]]:
    for line, following in pairwise([*body, ast.Pass()]):
        if isinstance(line, ast.Assign | ast.AnnAssign):
            target = line.targets[0] if isinstance(line, ast.Assign) else line.target
            targets = target.elts if isinstance(target, ast.Tuple) else [target]
            value = following.value if isinstance(following, ast.Expr) else None
            text = value.value if isinstance(value, ast.Constant) else ""
            names = tuple(ast.unparse(it).removeprefix("self.") for it in targets)
            yield names, inspect.cleandoc(str(text))
