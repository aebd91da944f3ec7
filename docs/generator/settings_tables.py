"""Tables of a settings class's keys, with their defaults, limits and meanings."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from generator.docstrings import member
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
        rows.append([f"`{prefix}{name}`", default, _allowed(field), member(cls, name)])
    return table(["Key", "Default", "Allowed", "Meaning"], rows)


def own_keys(cls: type[BaseModel], *shared: type[BaseModel]) -> list[str]:
    """List the keys that no `shared` base class has with the same default and meaning."""

    def entry(owner: type[BaseModel], name: str) -> tuple[object, str]:
        return owner.model_fields[name].default, member(owner, name)

    bases = [it for it in shared if issubclass(cls, it)]
    return [
        name
        for name in cls.model_fields
        if not any(name in it.model_fields and entry(it, name) == entry(cls, name) for it in bases)
    ]


def _default_text(field: FieldInfo, by_task: Mapping[str, Mapping[str, Any]], name: str) -> str:
    if field.is_required():
        return "required"
    default = field.get_default(call_default_factory=True)
    if isinstance(default, BaseModel):
        return ""
    values = {task: f"`{_yaml(it.get(name, default))}`" for task, it in by_task.items()}
    if len(distinct := dict.fromkeys(values.values())) < 2:
        return next(iter(distinct), f"`{_yaml(default)}`")
    return "; ".join(
        f"{value} for {' and '.join(task for task in values if values[task] == value)}"
        for value in distinct
    )


def _yaml(value: object) -> str:
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {_yaml(it)}" for key, it in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_yaml, value))}]"
    return str(value)


def _allowed(field: FieldInfo) -> str:
    kinds = [field.annotation, *get_args(field.annotation)]
    choices = [value for it in kinds if get_origin(it) is Literal for value in get_args(it)]
    if choices and float not in kinds:
        return listed(choices, "or")
    limits = {
        name: f"{limit:,}".removesuffix(".0")
        for name in ("ge", "gt", "le", "lt")
        for mark in field.metadata
        # The upper limit of a seed is that of a 64-bit integer, which nobody needs to read.
        if (limit := getattr(mark, name, None)) is not None and limit < 2**62
    }
    if limits.keys() == {"ge", "le"}:
        return f"{limits['ge']} to {limits['le']}"
    words = {"ge": "at least", "gt": "above", "le": "up to", "lt": "below"}
    return ", ".join(f"{words[name]} {limit}" for name, limit in limits.items())
