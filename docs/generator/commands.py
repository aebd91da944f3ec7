"""The page of commands, from the Typer app."""

import inspect
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin, get_type_hints

from typer.main import get_command

from generator.markdown import prose, table
from kuaisim.cli.app import COMMANDS, app

_LONG = 150
"""A meaning with fewer characters is quicker to read again than to look up."""


def page() -> Iterator[str]:
    yield "# Commands"
    yield (
        "`kuaisim COMMAND --help` prints the same text. The keys that a command takes as "
        "`KEY=VALUE` are listed in [Experiment keys](experiment-keys.md). Every command also takes "
        "`--json`, which prints [one JSON document](formats.md#json-output-and-exit-codes)."
    )
    yield table(["Group", "Command", "What it is for"], _contents())
    built = get_command(app).commands
    first_uses: dict[str, str] = {}
    for heading, commands in COMMANDS.items():
        yield f"## {heading}"
        for name, _, _ in commands:
            yield from _command(f"kuaisim {name}", built[name], first_uses)


def _contents() -> Iterator[list[str]]:
    for heading, commands in COMMANDS.items():
        for position, (name, _, line) in enumerate(commands):
            yield [heading if position == 0 else "", f"[`{name}`](#kuaisim-{name})", line]


def _command(name: str, command: Any, first_uses: dict[str, str]) -> Iterator[str]:
    yield f"### {name}"
    yield prose(inspect.cleandoc(command.help))
    if hasattr(command, "commands"):
        for word, subcommand in command.commands.items():
            yield from _command(f"{name} {word}", subcommand, first_uses)
        return
    types = get_type_hints(inspect.unwrap(command.callback))
    usage, rows = [name], []
    for parameter in command.params:
        if parameter.hidden or parameter.opts == ["--json"]:
            continue
        spelling = _spelling(parameter, types[parameter.name])
        meaning = _once(parameter.help or "", name, first_uses)
        rows.append([f"`{spelling}`", _default(parameter), meaning])
        if parameter.required:
            usage.append(spelling)
        elif not _is_option(parameter):
            usage.append(spelling if spelling.startswith("[") else f"[{spelling}]")
    yield f"```text\n{' '.join(usage)} [OPTIONS]\n```"
    yield table(["Argument or option", "Default", "Meaning"], rows)


def _once(meaning: str, command: str, first_uses: dict[str, str]) -> str:
    """Replace a long meaning with a link, if an earlier command has the same."""
    first = first_uses.setdefault(meaning, command)
    if first == command or len(meaning) < _LONG:
        return meaning
    return f"As for [`{first}`](#{first.replace(' ', '-')})."


def _is_option(parameter: Any) -> bool:
    return bool(parameter.opts[0].startswith("-"))


def _spelling(parameter: Any, annotation: Any) -> str:
    """Show how a parameter is typed, as in `FILE`, `--out OUT` or `--band se|range|bootstrap`."""
    if parameter.metavar:
        value = parameter.metavar
    elif get_origin(annotation) is Literal:
        value = "|".join(get_args(annotation))
    elif parameter.nargs == -1:
        value = f"{parameter.name.upper()}..."
    else:
        value = parameter.name.upper()
    if not _is_option(parameter):
        return value
    flags = " / ".join([*parameter.opts, *parameter.secondary_opts])
    return flags if parameter.is_flag else f"{flags} {value}"


def _default(parameter: Any) -> str:
    if parameter.required:
        return "required"
    default = getattr(parameter.default, "value", parameter.default)  # It may be an enum's member.
    if isinstance(default, bool):
        return "on" if default else "off"
    return "" if default is None else f"`{default}`"
