"""The folder that `kuaisim collect` writes.

It holds Parquet files of whole episodes. The names of its other entries begin with `_`, so pandas
and Spark skip them: a manifest, which is written last, the simulator, and any candidates.
"""

import hashlib
import io
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from kuaisim.algorithms.offline.logged_requests import LoggedRequests
from kuaisim.core.errors import InputError
from kuaisim.core.paths import Location, PathLike
from kuaisim.core.seeding import digest, tensor_digest
from kuaisim.core.serialization import MANIFEST, Format
from kuaisim.envs.id_tables import table_content
from kuaisim.simulator.simulator import Simulator, load_simulator

FORMAT = Format("trajectories", version=1, remake="kuaisim collect")
_ABOUT, _SIMULATOR = "_about", "_simulator"
_UNFINISHED = "_unfinished"
"""This file marks a folder that is being written, or whose writing was interrupted."""


class Collected:
    """An opened folder of trajectories. Its files are read one at a time."""

    def __init__(self, folder: PathLike | Location) -> None:
        self.folder = Location.of(folder)
        if not is_collected(self.folder):
            raise InputError(
                f"{self.folder} is not a finished folder of trajectories. Check the path, or make "
                "one with `kuaisim collect`."
            )
        bundle = FORMAT.read(self.folder / _ABOUT)
        self.about, self.checksum = bundle.about, bundle.checksum[:16]

    def __len__(self) -> int:
        """Count the files."""
        return len(self.about["files"])

    @property
    def env(self) -> dict[str, Any]:
        """The env's settings, in which a table of candidates is the copy in this folder."""
        env = dict(self.about["env"])
        if isinstance(env["candidates"], str):
            env["candidates"] = str(self.folder / "_candidates" / Path(env["candidates"]).name)
        return env

    def simulator(self) -> Simulator:
        return load_simulator(self.folder / _SIMULATOR)

    def part(self, number: int, simulator: Simulator) -> LoggedRequests:
        file = self.folder / _part_name(number)
        content = file.read() or b""
        if hashlib.sha256(content).hexdigest() != self.about["files"][number]:
            raise InputError(f"{file} is missing or has changed. Copy it again, or collect anew.")
        frame = pd.read_parquet(io.BytesIO(content))
        return LoggedRequests.of_frame(frame, self.about["outcomes"], simulator)

    def parts(self, simulator: Simulator) -> Iterator[LoggedRequests]:
        return (self.part(number, simulator) for number in range(len(self)))


def is_collected(folder: Location) -> bool:
    return not folder.is_file() and (folder / _ABOUT / MANIFEST).is_file()


def log_digest(simulator: Simulator) -> str:
    """Digest what a request's observation is made from. Every fit of one log has the same."""
    rows, catalogue = simulator.histories, simulator.catalogue
    ids = [it.astype(str).tolist() for it in (catalogue.user_ids, catalogue.item_ids)]
    names = [simulator.behaviours, simulator.amounts]
    return digest([ids, names, tensor_digest(rows.users, rows.items, rows.feedback)])[:16]


def check_free(folder: Location) -> None:
    """Refuse a folder that holds anything but the remains of an interrupted `collect`."""
    folder.check_persistent("Give --out an absolute path or a URI.")
    if is_collected(folder):
        raise InputError(f"{folder} already holds trajectories. Choose another, or delete it.")
    names = [] if folder.is_file() else [it for it in folder.names() if not it.startswith(".")]
    if folder.is_file() or (names and _UNFINISHED not in names):
        raise InputError(f"{folder} holds something else. Choose a new or empty folder.")


def write_collected(
    folder: Location, simulator: Simulator, about: Mapping[str, Any], files: Iterable[bytes]
) -> None:
    files = iter(files)
    first = next(files)  # Most errors show here, before anything is written.
    (folder / _UNFINISHED).write(b"")
    for name in folder.names():
        if re.fullmatch(r"trajectories-\d{5}\.parquet", name):
            (folder / name).delete()
    env, sums = dict(about["env"]), []
    if isinstance(given := env["candidates"], pd.DataFrame):
        env["candidates"] = "candidates.parquet"
        (folder / "_candidates" / env["candidates"]).write(given.to_parquet())
    elif isinstance(given, str):
        env["candidates"] = Path(Location.of(given).path).name
        (folder / "_candidates" / env["candidates"]).write(table_content(given, "candidates"))
    for number, content in enumerate(chain([first], files)):
        (folder / _part_name(number)).write(content)
        sums.append(hashlib.sha256(content).hexdigest())
    simulator.save(folder / _SIMULATOR)
    origin = {"simulator": simulator.checksum, "log": log_digest(simulator)}
    FORMAT.write(folder / _ABOUT, FORMAT.pack({**about, **origin, "env": env, "files": sums}, {}))
    (folder / _UNFINISHED).delete()


def _part_name(number: int) -> str:
    return f"trajectories-{number:05}.parquet"
