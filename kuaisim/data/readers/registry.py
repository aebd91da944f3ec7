"""Telling which reader a log needs."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from kuaisim.core.errors import InputError
from kuaisim.core.paths import PathLike, local_path
from kuaisim.data.dataset import RawLog
from kuaisim.data.files.archive import is_archive, unpack
from kuaisim.data.files.download import ARCHIVES, download
from kuaisim.data.files.sources import is_table
from kuaisim.data.readers.custom import read_custom
from kuaisim.data.readers.folders import is_hidden
from kuaisim.data.readers.kuairand import read_kuairand
from kuaisim.data.readers.kuairec import read_kuairec
from kuaisim.data.readers.movielens import read_movielens
from kuaisim.data.readers.rows import Cut
from kuaisim.data.readers.schema import Description

Data = PathLike | pd.DataFrame
Reader = Callable[[Path, Cut], RawLog]

READERS: dict[Reader, tuple[str, ...]] = {
    read_kuairand: ("log_standard_*.csv*",),
    read_kuairec: ("big_matrix.csv*", "small_matrix.csv*"),
    read_movielens: ("ratings.dat",),
}
"""With the files by which each one's folder is known."""
_WHOLE = Cut()
_NEVER_READ = ("video_features_statistic", "item_daily_features")


def read_log(data: Data, cut: Cut = _WHOLE, described: Mapping[str, Any] | None = None) -> RawLog:
    """An official data set's name, archive or folder; or one's own log, or its description."""
    if described or not isinstance(data, str | os.PathLike):
        return _read_described(Description.parse({**(described or {}), "log": data}), cut)
    path = local_path(data)
    if not path.exists():
        if str(data).lower() not in ARCHIVES:
            raise InputError(
                f"{path} does not exist. Give a log's file, folder or archive, or a data set to "
                f"download: {', '.join(ARCHIVES)}."
            )
        path = download(str(data))
    if _is_description(path):
        return _read_described(Description.read(path), cut)
    if is_archive(path):
        with _unpacked(path) as folder:
            return read_log(folder, cut)
    if not (official := _official(path)):
        return read_custom(Description(log=path), cut)
    (reader, folder), *others = official
    if others:
        raise InputError(f"{path} holds both {folder} and {others[0][1]}. Give one of them.")
    whole = folder.resolve().parent if folder.resolve().name == "data" else folder.resolve()
    return replace(reader(folder, cut), name=whole.name)


def _official(path: Path) -> list[tuple[Reader, Path]]:
    """The data sets in a folder, or up to two levels down."""
    found = {
        (reader, file.parent): None
        for reader, patterns in READERS.items()
        for pattern in patterns
        for above in ("", "*/", "*/*/")
        for file in sorted(path.glob(above + pattern))
        if not is_hidden(file.relative_to(path))
    }
    return list(found)


def _is_description(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml") and path.is_file()


def _read_described(given: Description, cut: Cut) -> RawLog:
    if isinstance(given.log, Path) and _is_description(given.log):
        raise InputError(
            f"{given.log} is a description. Put the other keys in it, and give it alone."
        )
    if isinstance(given.log, Path) and is_archive(given.log):
        with _unpacked(given.log) as folder:
            return read_custom(given.model_copy(update={"log": folder}), cut)
    return read_custom(given, cut)


@contextmanager
def _unpacked(archive: Path) -> Iterator[Path]:
    """A message about a file in the folder names it as in the archive."""

    def wanted(inside: Path) -> bool:
        readable = is_table(inside) or inside.suffix == ".dat"
        return readable and not is_hidden(inside) and not inside.name.startswith(_NEVER_READ)

    with TemporaryDirectory(prefix="kuaisim-") as scratch:
        (folder := Path(scratch).resolve() / archive.name.partition(".")[0]).mkdir(exist_ok=True)
        unpack(archive, folder, wanted)
        try:
            yield folder
        except InputError as error:
            raise InputError(str(error).replace(str(folder), str(archive))) from None
