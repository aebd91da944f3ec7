"""Loading a log: `read_log` chooses its reader, and `LoadSettings.load` also prepares it."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
from pydantic import Field

from kuaisim.core.errors import InputError
from kuaisim.core.paths import PathLike, local_path
from kuaisim.core.settings import Neutral
from kuaisim.core.temporary import temporary_folder
from kuaisim.data.custom.description import Description
from kuaisim.data.custom.reader import read_custom
from kuaisim.data.dataset import Dataset, RawLog, SplitKind
from kuaisim.data.files.archive import is_archive, unpack
from kuaisim.data.files.download import ARCHIVES, download
from kuaisim.data.files.folders import is_hidden
from kuaisim.data.files.sources import is_table
from kuaisim.data.guessing.draft import DescriptionNeeded
from kuaisim.data.prepare import MIN_INTERACTIONS, prepare
from kuaisim.data.readers.jester import SHEETS, read_jester
from kuaisim.data.readers.kuairand import read_kuairand
from kuaisim.data.readers.kuairec import read_kuairec
from kuaisim.data.readers.movielens import read_movielens
from kuaisim.data.readers.rows import SizeLimits
from kuaisim.data.subsets import SUBSETS, Reader, SubsetName

Data = PathLike | pd.DataFrame

READERS: dict[Reader, list[tuple[str, ...]]] = {
    read_kuairand: [("log_standard_*.csv*",)],
    read_kuairec: [("big_matrix.csv*",), ("small_matrix.csv*",)],
    read_movielens: [("ratings.dat",)],
    read_jester: [(SHEETS,), ("jokes.csv", "ratings.csv")],
}
"""Each reader's layouts. A folder has a layout if it has a file for each of its patterns."""
_NO_LIMITS = SizeLimits()
_NEVER_READ = ("video_features_statistic", "item_daily_features")
"""No reader opens these files of the official archives, and they are large, so they stay packed."""


class LoadSettings(SizeLimits):
    min_interactions: int = Field(MIN_INTERACTIONS, ge=1)
    """Users and items with fewer rows are dropped, repeatedly, until none is left to drop."""
    split: SplitKind | None = None
    """Which rows are held out for testing: the last 15% of the `days`, each user's 5 `last_rows`,
    or each user's `last_share` of 15%. As many before them are for validation. By default, it
    is `days`, unless the log has no times or most of the last days' users are new."""
    subset: Annotated[SubsetName | None, Neutral(None)] = None
    """Read only the benchmark's rows of an official data set, and warn if the fit differs from the
    benchmark's: `kuairand-v1` or `jester-v1`."""

    def load(self, data: Data, keys: Mapping[str, Any] | None = None) -> tuple[RawLog, Dataset]:
        """Return the log as it was read, and prepared. `keys` are those of its description."""
        log = read_log(data, self, keys, self.subset)
        return log, prepare(log, self.min_interactions, self.split)

    def dataset(self, data: Data, keys: Mapping[str, Any] | None = None) -> Dataset:
        return self.load(data, keys)[1]


def read_log(
    data: Data,
    limits: SizeLimits = _NO_LIMITS,
    described: Mapping[str, Any] | None = None,
    subset: SubsetName | None = None,
) -> RawLog:
    """Read an official data set by name, archive or folder, or a custom log or its description."""
    if described or not isinstance(data, str | os.PathLike):
        if subset:
            raise InputError(f"subset: {subset} is of an official data set. Give only its path.")
        return _read_described(Description.parse({**(described or {}), "log": data}), limits)
    path = local_path(data)
    if not path.exists():
        if str(data).lower() not in ARCHIVES:
            raise InputError(
                f"{path} does not exist. Give a log's file, folder or archive, or a data set to "
                f"download: {', '.join(ARCHIVES)}."
            )
        path = download(str(data))
    if is_archive(path):
        return _read_archive(path, lambda folder: read_log(folder, limits, None, subset))
    official = _official(path)
    if subset:
        return _read_subset(subset, path, official, limits)
    if _is_description(path):
        return _read_described(Description.read(path), limits)
    if not official:
        return read_custom(Description(log=path), limits)
    (reader, folder), *others = official
    if others:
        raise InputError(f"{path} holds both {folder} and {others[0][1]}. Give one of them.")
    resolved = folder.resolve()
    name = resolved.parent.name if resolved.name == "data" else resolved.name
    return replace(reader(folder, limits), name=name)


def _read_subset(
    name: SubsetName, path: Path, official: list[tuple[Reader, Path]], limits: SizeLimits
) -> RawLog:
    subset = SUBSETS[name]
    folders = [folder for reader, folder in official if reader is subset.reader]
    if len(folders) != 1:
        raise InputError(
            f"the subset {name} is of {subset.data_set}, and {path} holds {len(folders)} such "
            "data sets. Give its archive, its unpacked folder, or its name."
        )
    # The name is part of a simulator's checksum, which must not depend on where the files are.
    return replace(subset.read(folders[0], limits), name=subset.data_set)


def _official(path: Path) -> list[tuple[Reader, Path]]:
    """Find the official data sets in a folder, or up to two levels below it."""
    found = []
    for reader, layouts in READERS.items():
        for (first, *others), above in product(layouts, ("", "*/", "*/*/")):
            for file in sorted(path.glob(above + first)):
                if not all(any(file.parent.glob(pattern)) for pattern in others):
                    continue
                if not is_hidden(file.relative_to(path)) and (reader, file.parent) not in found:
                    found.append((reader, file.parent))
    return found


def _is_description(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml") and path.is_file()


def _read_described(description: Description, limits: SizeLimits) -> RawLog:
    if isinstance(description.log, Path) and _is_description(description.log):
        raise InputError(
            f"{description.log} is a description. Put the other keys in it, and give it alone."
        )
    if isinstance(description.log, Path) and is_archive(description.log):
        return _read_archive(
            description.log,
            lambda folder: read_custom(description.model_copy(update={"log": folder}), limits),
        )
    return read_custom(description, limits)


def _read_archive(archive: Path, read: Callable[[Path], RawLog]) -> RawLog:
    """Read from a temporary folder. Messages and descriptions name the archive in its place."""
    log_key = {"log": str(archive.absolute())}

    def wanted(inside: Path) -> bool:
        readable = is_table(inside) or inside.suffix == ".dat" or inside.match(SHEETS)
        return readable and not is_hidden(inside) and not inside.name.startswith(_NEVER_READ)

    with temporary_folder() as scratch:
        folder = scratch.resolve() / archive.name.partition(".")[0]
        folder.mkdir(exist_ok=True)
        unpack(archive, folder, wanted)
        try:
            log = read(folder)
        except DescriptionNeeded as error:
            cause = error.reason.replace(str(folder), str(archive))
            raise DescriptionNeeded(cause, {**error.keys, **log_key}) from None
        except InputError as error:
            raise InputError(str(error).replace(str(folder), str(archive))) from None
    if log.guessed_keys:
        return replace(log, guessed_keys=log.guessed_keys | log_key)
    return log
