"""Tables of a settings class's keys, with their defaults, limits and meanings."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from generator import docstrings
from generator.markdown import listed, table


def settings_table(
    cls: type[BaseModel],
    names: Iterable[str] | None = None,
    prefix: str = "",
    by_task: Mapping[str, Mapping[str, Any]] | None = None,
) -> str:
    """`by_task` holds the defaults that differ from the class's, for each task that it runs on."""
    rows = []
    for name in cls.model_fields if names is None else names:
        field = cls.model_fields[name]
        default = _default_text(field, by_task or {}, name)
        meaning = docstrings.of_member(cls, name).text
        rows.append([f"`{prefix}{name}`", default, _allowed(field), meaning])
    return table(["Key", "Default", "Allowed", "Meaning"], rows)


def defaults_sentence(
    cls: type[BaseModel], names: Iterable[str], by_task: Mapping[str, Mapping[str, Any]]
) -> str:
    """Give only the defaults of keys that another table explains."""
    defaults = [
        f"`{name}` is {_default_text(cls.model_fields[name], by_task, name).replace(';', ' and')}"
        for name in names
    ]
    return f"By default, {'; '.join(defaults)}." if defaults else ""


def own_keys(cls: type[BaseModel], *shared: type[BaseModel]) -> list[str]:
    """List the keys that no `shared` base class has with the same default and meaning."""

    def entry(owner: type[BaseModel], name: str) -> tuple[object, str]:
        return owner.model_fields[name].default, docstrings.of_member(owner, name).text

    def is_shared(name: str) -> bool:
        bases = [base for base in shared if issubclass(cls, base) and name in base.model_fields]
        return any(entry(base, name) == entry(cls, name) for base in bases)

    return [name for name in cls.model_fields if not is_shared(name)]


def _default_text(field: FieldInfo, by_task: Mapping[str, Mapping[str, Any]], name: str) -> str:
    if field.is_required():
        return "required"
    default = field.get_default(call_default_factory=True)
    if isinstance(default, BaseModel):
        return ""
    tasks_by_value: dict[str, list[str]] = {}
    for task, defaults in by_task.items():
        tasks_by_value.setdefault(_yaml(defaults.get(name, default)), []).append(task)
    if len(tasks_by_value) < 2:
        return f"`{next(iter(tasks_by_value), _yaml(default))}`"
    return "; ".join(
        f"`{value}` for {' and '.join(tasks)}" for value, tasks in tasks_by_value.items()
    )


def _yaml(value: object) -> str:
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {_yaml(entry)}" for key, entry in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_yaml, value))}]"
    return str(value)


def _allowed(field: FieldInfo) -> str:
    kinds = [field.annotation, *get_args(field.annotation)]
    choices = [value for kind in kinds if get_origin(kind) is Literal for value in get_args(kind)]
    if choices and float not in kinds:
        return listed(choices, "or")
    words = {"ge": "at least", "gt": "above", "le": "up to", "lt": "below"}
    limits = {}
    for name in words:
        for mark in field.metadata:
            limit = getattr(mark, name, None)
            # The upper limit of a seed is that of a 64-bit integer, which nobody needs to read.
            if limit is not None and limit < 2**62:
                limits[name] = f"{limit:,}".removesuffix(".0")
    if limits.keys() == {"ge", "le"}:
        return f"{limits['ge']} to {limits['le']}"
    return ", ".join(f"{words[name]} {limit}" for name, limit in limits.items())
