"""The page of commands, from the Typer app."""

import inspect
from collections.abc import Iterator
from typing import Any

from typer.main import get_command

from generator.markdown import prose, table
from kuaisim.cli.app import app


def page() -> Iterator[str]:
    commands = dict(_commands(get_command(app)))
    yield "# Commands"
    yield (
        "`kuaisim COMMAND --help` prints the same text. The keys that a command takes as "
        "`KEY=VALUE` are listed in [Experiment keys](experiment-keys.md)."
    )
    rows = (
        [f"[`{name}`](#kuaisim-{name.replace(' ', '-')})", _help(it).partition("\n\n")[0]]
        for name, it in commands.items()
    )
    yield table(["Command", "What it does"], rows)
    for name, command in commands.items():
        shown = [it for it in command.params if not getattr(it, "hidden", False)]
        usage = [_usage(it) for it in shown if it.required or not _is_option(it)]
        yield f"## kuaisim {name}"
        yield prose(_help(command))
        yield f"```text\n{' '.join(['kuaisim', name, *usage, '[OPTIONS]'])}\n```"
        rows = ([f"`{_name(it)}`", _default(it), it.help or ""] for it in shown)
        yield table(["Argument or option", "Default", "Meaning"], rows)


def _commands(group: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from _commands(command, f"{prefix}{name} ")
        elif not command.hidden:
            yield f"{prefix}{name}", command


def _help(command: Any) -> str:
    return inspect.cleandoc(command.help or "")


def _is_option(parameter: Any) -> bool:
    return bool(parameter.opts[0].startswith("-"))


def _name(parameter: Any) -> str:
    if _is_option(parameter):
        value = "" if parameter.is_flag else f" {parameter.metavar or parameter.name.upper()}"
        return " / ".join([*parameter.opts, *parameter.secondary_opts]) + value
    return str(parameter.metavar or parameter.name.upper() + "..." * (parameter.nargs == -1))


def _usage(parameter: Any) -> str:
    name = _name(parameter)
    return name if parameter.required or name.startswith("[") else f"[{name}]"


def _default(parameter: Any) -> str:
    if parameter.required:
        return "required"
    default = getattr(parameter.default, "value", parameter.default)  # It may be an enum's member.
    if isinstance(default, bool):
        return "on" if default else "off"
    return "" if default is None else f"`{default}`"
