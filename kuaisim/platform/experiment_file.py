"""Reading an experiment file, with `key=value` overrides."""

import io
from collections.abc import Sequence
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from kuaisim.envs.registry import task_named
from kuaisim.errors import InputError, first_line
from kuaisim.location import Location, PathLike
from kuaisim.platform.experiment import Experiment

_MAX_BYTES = 1_000_000
_TEXT_KEYS = ("name", "simulator", "data", "storage", "tracking", "user")
_OTHER_SOURCE = {"simulator": "data", "data": "simulator"}


def load_experiment(path: PathLike, overrides: Sequence[str] = ()) -> Experiment:
    """Text such as `${name}` stays as it is."""
    config = _read(Location.of(path))
    for override in overrides:
        key = _apply(override, config)
        if key in _OTHER_SOURCE and not override.endswith("=null"):
            config[_OTHER_SOURCE[key]] = None
    try:
        return Experiment.parse(OmegaConf.to_container(config))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def as_yaml(document: dict[str, Any]) -> str:
    """Text that `load_experiment` reads as this content."""
    return OmegaConf.to_yaml(OmegaConf.create(document))


def env_overrides(task: str, overrides: Sequence[str]) -> dict[str, Any]:
    """The env settings that overrides such as `env.rho=0` give."""
    config = OmegaConf.create()
    for override in overrides:
        _apply(override.removeprefix("env."), config)
    settings = task_named(task).settings_type.parse(OmegaConf.to_container(config), "env")
    return settings.model_dump(exclude_unset=True)


def _apply(override: str, config: DictConfig) -> str:
    """Replace what is at the override's key, and return the key."""
    key, equals, text = override.partition("=")
    if not (key and equals):
        raise InputError(f"{override!r} is not an override. Write key=value, with no spaces.")
    try:
        OmegaConf.update(config, key, _value(key, text), merge=False)
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, TypeError) as error:
        raise InputError(
            f"the override {override!r} cannot be used: {_cause(error)}. Write the value as YAML, "
            "with a space after each colon, as in 'algorithms={ddpg: {gamma: 0}}'."
        ) from None
    return key


def _value(key: str, text: str) -> object:
    if key in _TEXT_KEYS and text != "null":
        return text  # As YAML, 007 would be 7.
    parsed = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
    assert isinstance(parsed, dict)
    return parsed["value"]


def _read(path: Location) -> DictConfig:
    if (content := path.read(_MAX_BYTES + 1)) is None:
        raise InputError(f"there is no experiment file {path}. Check the path.")
    if len(content) > _MAX_BYTES:
        raise InputError(f"{path} is over 1 MB, too large for an experiment file. Check the path.")
    try:
        config = OmegaConf.load(io.BytesIO(content))  # YAML's own rules pick the encoding.
    except (yaml.YAMLError, OmegaConfBaseException, OSError) as error:
        raise InputError(f"{path} is not valid YAML: {_cause(error)}. Correct it there.") from None
    if not isinstance(config, DictConfig):
        raise InputError(f"{path} holds a list. An experiment file is `key: value` lines.")
    return config


def _cause(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return f"line {error.problem_mark.line + 1}: {error.problem}"
    return first_line(error)
