"""Reading a YAML file that a user wrote."""

import io

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from kuaisim.core.errors import InputError, first_line
from kuaisim.core.paths import Location

_MAX_BYTES = 1_000_000


def read_yaml(path: Location, what: str) -> DictConfig:
    """Read a YAML mapping. `what` names the kind of file in error messages."""
    if (content := path.read(_MAX_BYTES + 1)) is None:
        raise InputError(f"there is no {what} {path}. Check the path.")
    if len(content) > _MAX_BYTES:
        raise InputError(f"{path} is over 1 MB, too large for any {what}. Check the path.")
    try:
        config = OmegaConf.load(io.BytesIO(content))  # The YAML parser detects the encoding.
    except (yaml.YAMLError, OmegaConfBaseException, OSError) as error:
        raise InputError(f"{path} is not valid YAML: {cause(error)}. Correct it there.") from None
    if not isinstance(config, DictConfig):
        raise InputError(f"{path} holds a list. Write the {what} as `key: value` lines.")
    return config


def cause(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        is_stray = "cannot start any token" in str(error.problem)
        examples = ", such as a tab, or an unquoted `, @ or %" * is_stray
        return f"line {error.problem_mark.line + 1}: {error.problem}{examples}"
    return first_line(error)
