"""A trial's state between two iterations. It is a pickle, so load only checkpoints you trust."""

from pickle import UnpicklingError
from types import SimpleNamespace
from typing import Any

import cloudpickle

from kuaisim.core.paths import Location
from kuaisim.platform.storage.provenance import code_version


def save(file: Location, state: dict[str, Any]) -> None:
    # Pickle hands a large array over as a view, so a replay buffer is written without a copy.
    parts = [_header()]
    cloudpickle.dump(state, SimpleNamespace(write=parts.append), protocol=5)
    file.write(*parts)


def load(file: Location) -> dict[str, Any] | None:
    """Return None if the file is missing, damaged or from other code. The trial then restarts."""
    content = file.read()
    header = _header()
    if content is None or not content.startswith(header):
        return None
    try:
        state: dict[str, Any] = cloudpickle.loads(memoryview(content)[len(header) :])
    except (UnpicklingError, EOFError):  # The file was truncated, for example by a copy.
        return None
    return state


def _header() -> bytes:
    return f"{code_version()}\n".encode()
