"""Reading an experiment file, with `key=value` overrides."""

from collections.abc import Mapping, Sequence
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from kuaisim.core.errors import InputError
from kuaisim.core.paths import Location, PathLike
from kuaisim.core.yaml_file import cause, read_yaml
from kuaisim.envs.registry import task_named
from kuaisim.platform.config.experiment import Experiment

_TEXT_KEYS = ("name", "simulator", "data", "storage", "tracking", "user")
_OTHER_SOURCE = {"simulator": "data", "data": "simulator"}


def load_experiment(path: PathLike, overrides: Sequence[str] = ()) -> Experiment:
    """Load and validate the file. There is no interpolation: `${name}` stays as it is."""
    config = read_yaml(Location.of(path), "experiment file")
    for override in overrides:
        key = _apply(override, config)
        if key in _OTHER_SOURCE and not override.endswith("=null"):
            config[_OTHER_SOURCE[key]] = None
    try:
        return Experiment.parse(OmegaConf.to_container(config))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def changed_experiment(path: PathLike | None, changes: Mapping[str, Any]) -> Experiment:
    """Validate a file, or nothing, with new values at these dotted keys."""
    config = OmegaConf.create() if path is None else read_yaml(Location.of(path), "experiment file")
    for key, value in changes.items():
        try:
            _replace(config, key, value)
        except OmegaConfBaseException as error:
            raise InputError(
                f"{key}: {cause(error)}. An experiment holds numbers, text, lists, dicts and "
                "plug-ins. Save a table as a file, and give its path."
            ) from None
        if key in _OTHER_SOURCE and value is not None and _OTHER_SOURCE[key] not in changes:
            config[_OTHER_SOURCE[key]] = None
    return Experiment.parse(OmegaConf.to_container(config))


def as_yaml(document: dict[str, Any]) -> str:
    """Write YAML that `load_experiment` reads back as the same document."""
    return OmegaConf.to_yaml(OmegaConf.create(document))


def env_overrides(task: str, overrides: Sequence[str]) -> dict[str, Any]:
    """The env settings that overrides such as `env.rho=0` give."""
    given = as_mapping([f"env.{it.removeprefix('env.')}" for it in overrides]).get("env", {})
    return task_named(task).settings_type.parse(given, "env").model_dump(exclude_unset=True)


def as_mapping(overrides: Sequence[str]) -> Any:
    config = OmegaConf.create()
    for override in overrides:
        _apply(override, config)
    return OmegaConf.to_container(config)


def _apply(override: str, config: DictConfig) -> str:
    """Replace what is at the override's key, and return the key."""
    key, equals, text = override.partition("=")
    if not (key and equals):
        raise InputError(f"{override!r} is not an override. Write key=value, with no spaces.")
    try:
        _replace(config, key, _value(key, text))
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, TypeError) as error:
        raise InputError(
            f"the override {override!r} cannot be used: {cause(error)}. Write the value as YAML, "
            "with a space after each colon, as in 'algorithms={ddpg: {gamma: 0}}'."
        ) from None
    return key


def _replace(config: DictConfig, key: str, value: object) -> None:
    """Set a dotted key. A plug-in that is given by its name alone keeps it beside a new option."""
    parent = key.rpartition(".")[0]
    if "." in parent and isinstance(name := OmegaConf.select(config, parent), str):
        OmegaConf.update(config, parent, {"name": name}, merge=False)
    OmegaConf.update(config, key, value, merge=False)


def _value(key: str, text: str) -> object:
    if key in _TEXT_KEYS and text != "null":
        return text  # As YAML, 007 would be 7.
    parsed = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
    assert isinstance(parsed, dict)
    return parsed["value"]
