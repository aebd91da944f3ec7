"""Telling which reader a log needs."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from kuaisim.data.dataset import RawLog
from kuaisim.data.files.archive import is_archive, unpack
from kuaisim.data.files.download import ARCHIVES, download
from kuaisim.data.files.sources import is_table
from kuaisim.data.readers.description import Description
from kuaisim.data.readers.folders import is_hidden
from kuaisim.data.readers.kuairand import read_kuairand
from kuaisim.data.readers.kuairec import read_kuairec
from kuaisim.data.readers.movielens import read_movielens
from kuaisim.data.readers.own import read_own
from kuaisim.data.readers.rows import Cut
from kuaisim.errors import InputError
from kuaisim.location import PathLike, local_path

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
        return read_own(Description.parse({**(described or {}), "log": data}), cut)
    path = local_path(data)
    if not path.exists():
        if str(data).lower() not in ARCHIVES:
            raise InputError(
                f"{path} does not exist. Give a log's file, folder or archive, or a data set to "
                f"download: {', '.join(ARCHIVES)}."
            )
        path = download(str(data))
    if path.suffix.lower() in (".yaml", ".yml") and path.is_file():
        return read_own(Description.read(path), cut)
    if is_archive(path):
        return _read_archive(path, cut)
    if not (official := _official(path)):
        return read_own(Description(log=path), cut)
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


def _read_archive(archive: Path, cut: Cut) -> RawLog:
    def wanted(inside: Path) -> bool:
        readable = is_table(inside) or inside.suffix == ".dat"
        return readable and not is_hidden(inside) and not inside.name.startswith(_NEVER_READ)

    with TemporaryDirectory(prefix="kuaisim-") as scratch:
        (folder := Path(scratch).resolve() / archive.name.partition(".")[0]).mkdir(exist_ok=True)
        unpack(archive, folder, wanted)
        try:
            return read_log(folder, cut)
        except InputError as error:
            raise InputError(str(error).replace(str(folder), str(archive))) from None
