"""The public Python interface and the commands, as names that a later release must still have."""

import inspect

import typer.main

import kuaisim
import kuaisim.extend
from kuaisim.cli.app import app


def interface():
    """Lines such as `evaluate(2 task)`, `Batch.reward` and `kuaisim run --rerun`."""
    public = {name: getattr(it, name) for it in (kuaisim, kuaisim.extend) for name in it.__all__}
    # What these functions return is public too.
    for name in (
        "collect",
        "compare",
        "estimate",
        "evaluate",
        "load_policy",
        "load_simulator",
        "make",
    ):
        kind = inspect.signature(public[name]).return_annotation
        public[f"{name}()"] = kind
    public["make().step()"] = inspect.signature(public["make()"].step).return_annotation
    lines = {line for name, value in public.items() for line in _lines(name, value)}
    return sorted(lines | {*_commands("kuaisim", typer.main.get_command(app))})


def _lines(name, value):
    yield name
    if getattr(value, "__isabstractmethod__", False):  # A subclass names its own parameters.
        return
    if inspect.isfunction(value) or inspect.ismethod(value):
        for place, parameter in enumerate(inspect.signature(value).parameters.values()):
            if parameter.kind == parameter.POSITIONAL_OR_KEYWORD:
                yield f"{name}({place} {parameter.name})"
            elif parameter.kind == parameter.KEYWORD_ONLY:
                yield f"{name}({parameter.name})"
    elif inspect.isclass(value):
        own = [kind for kind in value.__mro__ if kind.__module__.startswith("kuaisim")]
        members = {key for kind in own for key in (*vars(kind), *inspect.get_annotations(kind))}
        for key in members:
            if not key.startswith(("_", "model_")):
                member = getattr(value, key, None)
                yield from _lines(f"{name}.{key}", None if inspect.isclass(member) else member)


def _commands(name, command):
    yield name
    yield from (f"{name} {flag}" for it in command.params for flag in it.opts if flag[0] == "-")
    for word, below in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {word}", below)
