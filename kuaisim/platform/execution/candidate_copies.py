"""Copying an env's table of candidates into storage."""

from pathlib import Path

from kuaisim.core.errors import InputError
from kuaisim.core.paths import Location
from kuaisim.envs.id_tables import content_digest, table_content
from kuaisim.platform.storage.layout import Storage


def copy_candidates(name: str, digest: str, storage: Storage, experiment: str) -> Location:
    """Copy the table to where every node can read it, and no edit can change it."""
    copy = storage.candidates(experiment, digest) / Path(Location.of(name).path).name
    if content_digest(copy.read() or b"") != digest:
        if content_digest(content := table_content(name, "candidates")) != digest:
            raise InputError(f"{name} has changed since the command began. Run the command again.")
        copy.write(content)
    return copy
