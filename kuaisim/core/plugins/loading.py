"""Finding a plug-in of any kind by its name, and the settings that choose one with its options.

A choice is a built-in name, `package.module:Class`, or a mapping with one of those under `name`
and the options beside it. In Python it may also be a class or an instance. A parsed choice is
plain data: the name alone if the class has no options, and otherwise the mapping with all of them.
"""

import inspect
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from pydantic import field_validator
from pydantic.alias_generators import to_snake

from kuaisim.core.errors import InputError, unknown
from kuaisim.core.plugins.interactive import name_of
from kuaisim.core.plugins.reloading import importing, refresh
from kuaisim.core.settings import Settings

NAME = re.compile(r"(\w+(?:\.\w+)*):(\w+)")
"""It matches `package.module:name`. Its groups are the module and the name."""


def is_plugin(name: object) -> bool:
    return isinstance(name, str) and ":" in name and not name.startswith("rllib:")


def _load_class(name: str, base: type) -> Any:
    cls = load(name, "class", lambda value: _extends(value, base))
    if not _extends(cls, base):
        raise InputError(f"{name} must be a subclass of kuaisim.extend.{base.__name__}.")
    if inspect.isabstract(cls):
        raise InputError(f"{name} must define {' and '.join(sorted(cls.__abstractmethods__))}.")
    return cls


def load(name: str, what: str, suits: Callable[[object], bool]) -> Any:
    """Import the named object from its module's latest source.

    `what` is the kind of object, such as "class". If the object is missing, the error suggests the
    module's members that pass `suits`.
    """
    module_name, _, member = name.partition(":")
    if not NAME.fullmatch(name) or module_name.endswith(".py"):
        form = "package.module:Class" if what == "class" else "package.module:name"
        raise InputError(f"{name!r} does not name a {what}. Write {form}, with dots and no .py.")
    refresh(module_name)
    with importing(module_name):
        module = import_module(module_name)
    if not hasattr(module, member):
        suitable = [key for key, value in vars(module).items() if suits(value)]
        raise unknown(f"{what} in {module_name}", member, suitable)
    return getattr(module, member)


def _extends(value: object, base: type) -> bool:
    return isinstance(value, type) and issubclass(value, base) and value is not base


Choice = str | dict[str, Any]
Choices = dict[str, Choice]
"""Several choices, by label."""


class Configurable:
    """A plug-in that declares typed options in a nested class, and reads them as `self.options`."""

    class Options(Settings):
        pass

    options: Options


@dataclass(frozen=True)
class PluginKind:
    """One kind of plug-in, such as the scenarios.

    `class_of` finds a class of any kind. The other methods are for the kinds that take options,
    whose `base` is a `Configurable`.
    """

    noun: str
    base: type[Any]
    built_in: Mapping[str, type[Any]]

    def class_of(self, choice: Choice) -> Any:
        """Return the built-in class that a choice names, or load the user's own."""
        name, _ = self._name_and_options(choice)
        if name in self.built_in:
            return self.built_in[name]
        if is_plugin(name) or "." in name:  # With only dots, the error shows the right form.
            return _load_class(name, self.base)
        problem = unknown(self.noun, name, self.built_in)
        raise InputError(f"{problem} Name your own as package.module:Class.")

    def build(self, choice: Choice, *arguments: object) -> Any:
        """Construct the chosen class from these arguments and the choice's options."""
        cls = self.class_of(choice)
        _, options = self._name_and_options(choice)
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

    def one(self, key: str) -> Any:
        """Return the validator of a setting that holds a `Choice`, or None for the default."""

        def parse_if_given(given: object) -> object:
            return self.parse(given) if given else given

        return field_validator(key, mode="before")(parse_if_given)

    def several(self, key: str) -> Any:
        """Return the validator of a setting that holds `Choices`, or None for none."""
        return field_validator(key, mode="before")(lambda given: self.parse_all(given) or None)

    def parse(self, given: object, where: str = "") -> Choice:
        """Check a choice in any form, and return it as plain data with all its options."""
        name, options = self._name_and_options(as_data(given))
        cls = self.class_of(name)
        for built_in_name, built_in_class in self.built_in.items():
            if built_in_class is cls:
                name = built_in_name
                break
        is_subclass = isinstance(cls.Options, type) and issubclass(cls.Options, self.base.Options)
        if not is_subclass or "name" in cls.Options.model_fields:
            raise InputError(
                f"{cls.__name__}.Options must be a subclass of {self.base.__name__}.Options, and "
                "have no option called `name`."
            )
        values = cls.Options.parse(options, where).model_dump(mode="json")
        return {"name": name, **values} if values else name

    def parse_all(self, given: object) -> Choices:
        """Take one choice, a list of them, or a mapping from labels to their options."""
        if given is None:
            return {}
        given = as_data(given)
        if isinstance(given, dict) and "name" not in given:
            labelled = {label: _named(label, options) for label, options in given.items()}
        else:
            labelled = self._with_default_labels(given if isinstance(given, list) else [given])
        for label in labelled:
            if not str(label).isidentifier() or label == "name":
                raise InputError(
                    f"{label!r} cannot be a label. Use letters, digits and underscores, and put "
                    f"the {self.noun} under it, as in {{mine: {{name: package.module:Class}}}}."
                )
        return {label: self.parse(labelled[label], label) for label in sorted(labelled)}

    def _with_default_labels(self, choices: list[Any]) -> dict[str, Any]:
        """Label a built-in plug-in by its name, and a user's by its class in snake case."""
        labelled = {}
        for choice in choices:
            name, _ = self._name_and_options(choice)
            label = to_snake(self.class_of(name).__name__) if is_plugin(name) else name
            if label in labelled:
                raise InputError(
                    f"{label} is listed twice. Give each a label of its own, as in "
                    f"{{first: {{name: {name}}}, second: {{name: {name}}}}}."
                )
            labelled[label] = choice
        return labelled

    def _name_and_options(self, choice: object) -> tuple[str, dict[str, Any]]:
        options = dict(choice) if isinstance(choice, dict) else {"name": choice}
        name = options.pop("name", None)
        if not isinstance(name, str):
            raise InputError(
                f"expected the name of a {self.noun}, or a mapping with it under `name`, not "
                f"{choice!r}."
            )
        return name, options


def _named(label: str, value: object) -> dict[str, Any]:
    """Turn what stands under a label into a choice. The label is its name, unless it has one."""
    if value is None:
        return {"name": label}
    if isinstance(value, dict):
        return {"name": label, **value}
    return {"name": value}


def as_data(value: Any) -> Any:
    """Replace each class, function and plug-in instance by its name, and each path by its text."""
    if isinstance(value, Configurable):
        # Only the options are kept, so the arguments of another constructor would be lost.
        if not type(value).__init__.__module__.startswith("kuaisim."):
            raise InputError(_own_constructor(type(value)))
        given = value.options.model_dump(exclude_unset=True)
        return {"name": name_of(type(value)), **given}
    if inspect.isclass(value) or inspect.isfunction(value):
        return name_of(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {key: as_data(part) for key, part in value.items()}
    if isinstance(value, list | tuple | range):
        return [as_data(part) for part in value]
    return value


def _own_constructor(cls: type) -> str:
    return (
        f"{cls.__name__} defines its own __init__. Declare its arguments in a nested Options "
        "class, and do any other work in `setup`."
    )
