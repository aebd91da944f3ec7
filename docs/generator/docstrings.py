"""Reads docstrings with griffe, which also finds those under fields, attributes and constants.

Griffe does not see a tuple assignment, so each documented name needs an assignment of its own.
"""

from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import griffe

import kuaisim


@dataclass
class Docstring:
    """The parts of a docstring in Google's style. The example is Python in a Markdown fence."""

    text: str = ""
    arguments: dict[str, str] = field(default_factory=dict)
    returns: str = ""
    raises: str = ""
    example: str = ""


def of(value: Any) -> Docstring:
    """Return the docstring of a function or a class. A class does not inherit one."""
    return _parse(_definition(value))


def of_module(name: str) -> Docstring:
    return _parse(_find(name))


def of_constants(module: str, names: list[str]) -> dict[str, Docstring]:
    """Return the docstrings of constants that a module imports, in the order of their source."""
    found = [_find(module)[name] for name in names]
    files = [constant.filepath for constant in found]
    found.sort(key=lambda constant: (files.index(constant.filepath), constant.lineno))
    return {constant.name: _parse(constant) for constant in found}


def of_member(cls: type, name: str) -> Docstring:
    """Return a member's docstring from the nearest of kuaisim's classes that has one."""
    owners = [owner for owner in cls.__mro__ if owner.__module__.startswith("kuaisim.")]
    definitions = [_definition(owner).members.get(name) for owner in owners]
    if not any(definition is not None for definition in definitions):
        raise ValueError(f"{cls.__name__} has no member {name}, or assigns it in a tuple.")
    for definition in definitions:
        if definition is not None and definition.docstring:
            return _parse(definition)
    return Docstring()


def documented_members(cls: type) -> list[str]:
    """List the public attributes and methods that a class itself defines with a docstring."""
    return [
        name
        for name, member in _definition(cls).members.items()
        if member.docstring and not member.is_class and not name.startswith("_")
    ]


@cache
def _package() -> Any:
    return griffe.load(Path(kuaisim.__file__).parent)


def _find(path: str) -> Any:
    return _package().modules_collection[path]


def _definition(value: Any) -> Any:
    return _find(f"{value.__module__}.{value.__qualname__}")


def _parse(definition: Any) -> Docstring:
    result = Docstring()
    if not definition.docstring:
        return result
    options = {"returns_multiple_items": False, "returns_named_value": False, "warnings": False}
    for section in definition.docstring.parse("google", **options):
        kind = section.kind.value
        if kind == "text":
            result.text = f"{result.text}\n\n{section.value}".strip()
        elif kind == "parameters":
            result.arguments = {argument.name: argument.description for argument in section.value}
        elif kind == "returns":
            result.returns = section.value[0].description
        elif kind == "raises":
            errors = [f"{error.annotation}: {error.description}" for error in section.value]
            result.raises = " ".join(errors)
        elif section.title == "Example":
            result.example = section.value.description
        else:
            raise ValueError(
                f"The docstring of {definition.path} has a section that the reference cannot show. "
                "Use only Args, Returns, Raises and Example."
            )
    return result
