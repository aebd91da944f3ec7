"""Settings that choose a plug-in and give its options.

A choice is a built-in name, `package.module:Class`, or a mapping with one of those under `name`
and the options beside it. In Python it may also be a class or an instance. A parsed choice is
plain data: the name alone if the class has no options, and otherwise the mapping with all of them.
"""

import inspect
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import field_validator
from pydantic.alias_generators import to_snake

from kuaisim.core.errors import InputError, unknown
from kuaisim.core.plugins.interactive import name_of
from kuaisim.core.plugins.loading import is_plugin, load_class
from kuaisim.core.settings import Settings

Choice = str | dict[str, Any]
Choices = dict[str, Choice]
"""Several choices, by label."""


class Configurable:
    """A plug-in that declares typed options in a nested class, and reads them as `self.options`."""

    class Options(Settings):
        pass

    options: Options


def as_data(value: Any) -> Any:
    """Replace each class, function and plug-in instance by its name, and each path by its text."""
    if isinstance(value, Configurable):
        if not type(value).__init__.__module__.startswith("kuaisim."):  # Its arguments are lost.
            raise InputError(_own_constructor(type(value)))
        given = value.options.model_dump(exclude_unset=True)
        return {"name": name_of(type(value)), **given}
    if inspect.isclass(value) or inspect.isfunction(value):
        return name_of(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {key: as_data(part) for key, part in value.items()}
    return [as_data(part) for part in value] if isinstance(value, list | tuple | range) else value


@dataclass(frozen=True)
class PluginKind:
    """One kind of plug-in, such as the scenarios."""

    noun: str
    base: type[Any]
    built_in: Mapping[str, type[Any]]

    def one(self, key: str) -> Any:
        """Return the validator of a setting that holds a `Choice`."""
        return field_validator(key, mode="before")(lambda it: it and self.parse(it))

    def several(self, key: str) -> Any:
        """Return the validator of a setting that holds `Choices`, or None for none."""
        return field_validator(key, mode="before")(lambda it: self.parse_all(it) or None)

    def parse(self, given: object, where: str = "") -> Choice:
        name, options = self._parts(as_data(given))
        cls = self.class_of(name)
        name = next((key for key, it in self.built_in.items() if it is cls), name)
        if not issubclass(cls.Options, self.base.Options) or "name" in cls.Options.model_fields:
            raise InputError(
                f"{cls.__name__}.Options must be a subclass of {self.base.__name__}.Options, and "
                "have no option called `name`."
            )
        values = cls.Options.parse(options, where).model_dump(mode="json")
        return {"name": name, **values} if values else name

    def parse_all(self, given: object) -> Choices:
        """Take one choice, a list of them, or a mapping from labels to their options."""
        given, labelled = as_data(given), {}
        if isinstance(given, dict) and "name" not in given:
            for label, options in given.items():
                options = {} if options is None else options
                named = options if isinstance(options, dict) else {"name": options}
                labelled[label] = {"name": label, **named}
        elif given is not None:
            for choice in given if isinstance(given, list) else [given]:
                name = self._parts(choice)[0]
                label = to_snake(self.class_of(name).__name__) if is_plugin(name) else name
                if label in labelled:
                    raise InputError(
                        f"{label} is listed twice. Give each a label of its own, as in "
                        f"{{first: {{name: {name}}}, second: {{name: {name}}}}}."
                    )
                labelled[label] = choice
        for label in labelled:
            if not str(label).isidentifier() or label == "name":
                raise InputError(
                    f"{label!r} cannot be a label. Use letters, digits and underscores, and put "
                    f"the {self.noun} under it, as in {{mine: {{name: package.module:Class}}}}."
                )
        return {label: self.parse(labelled[label], label) for label in sorted(labelled)}

    def class_of(self, choice: Choice) -> Any:
        name = self._parts(choice)[0]
        if is_plugin(name) or "." in name or not self.built_in:
            return load_class(name, self.base)
        if name not in self.built_in:
            problem = unknown(self.noun, name, self.built_in)
            raise InputError(f"{problem} Name your own as package.module:Class.")
        return self.built_in[name]

    def build(self, choice: Choice, *arguments: object) -> Any:
        cls, options = self.class_of(choice), self._parts(choice)[1]
        try:
            inspect.signature(cls).bind(*arguments, **options)
        except TypeError:
            raise InputError(_own_constructor(cls)) from None
        return cls(*arguments, **options)

    def build_all(self, choices: Choices | None, *arguments: object) -> dict[str, Any]:
        built = {}
        for label, choice in (choices or {}).items():
            try:
                built[label] = self.build(choice, *arguments)
            except InputError as error:
                raise InputError(f"the {self.noun} {label}: {error}") from None
        return built

    def _parts(self, choice: object) -> tuple[str, dict[str, Any]]:
        options = dict(choice) if isinstance(choice, dict) else {"name": choice}
        if not isinstance(name := options.pop("name", None), str):
            raise InputError(
                f"expected the name of a {self.noun}, or a mapping with it under `name`, not "
                f"{choice!r}."
            )
        return name, options


def _own_constructor(cls: type) -> str:
    return (
        f"{cls.__name__} defines its own __init__. Declare its arguments in a nested Options "
        "class, and do any other work in `setup`."
    )
