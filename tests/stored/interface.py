"""What the reference shows, as names that a later release must still have."""

import inspect
import sys
from importlib import import_module
from pathlib import Path

import typer.main

from kuaisim.cli.app import app

sys.path.append(str(Path(__file__).parents[2] / "docs"))
python_api = import_module("generator.python_api")


def interface():
    """Return lines such as `evaluate(2 task)`, `Batch.reward` and `kuaisim run --rerun`."""
    lines = set(_command_lines("kuaisim", typer.main.get_command(app)))
    for name, (value, members) in python_api.shown().items():
        lines.update(_name_lines(name, value))
        for member in members:
            lines.update(_name_lines(f"{name}.{member}", getattr(value, member, None)))
    return sorted(lines)


def _name_lines(name, value):
    """Yield the name, and each parameter of a function with its position if it has one."""
    yield name
    is_function = inspect.isfunction(value) or inspect.ismethod(value)
    # A subclass names the parameters of an abstract method itself.
    if not is_function or getattr(value, "__isabstractmethod__", False):
        return
    for position, parameter in enumerate(python_api.parameters(value)):
        if parameter.kind == parameter.POSITIONAL_OR_KEYWORD:
            yield f"{name}({position} {parameter.name})"
        elif parameter.kind == parameter.KEYWORD_ONLY:
            yield f"{name}({parameter.name})"


def _command_lines(name, command):
    yield name
    for parameter in command.params:
        yield from (f"{name} {flag}" for flag in parameter.opts if flag.startswith("-"))
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from _command_lines(f"{name} {word}", subcommand)
