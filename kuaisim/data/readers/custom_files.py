"""Finding the files of a custom log, its random log and its feature tables."""

from pathlib import Path

from kuaisim.core.errors import InputError
from kuaisim.data.files.sources import RECBOLE_SUFFIXES, SUFFIXES, Source, is_table, plain_name
from kuaisim.data.readers.folders import is_hidden, without_gzip_copies
from kuaisim.data.readers.random_log import SAME_AS_LOG
from kuaisim.data.readers.schema import Description, FeatureTable


def random_sources_of(spec: Description) -> list[Source]:
    if not isinstance(path := spec.random_log, Path):
        return [] if path is None else [path]
    if not path.exists():
        raise InputError(f"random_log: {path} does not exist. Check the path.")
    if isinstance(spec.log, Path) and spec.log.resolve().is_relative_to(path.resolve()):
        raise InputError(SAME_AS_LOG)
    if not path.is_dir():
        return [path]
    if not (parts := without_gzip_copies(_tables_in(path))):
        raise InputError(f"random_log: {path} holds no CSV, Parquet or JSON file. Check the path.")
    return [*parts]


def _tables_in(folder: Path) -> list[Path]:
    files = (path for path in folder.rglob("*") if path.is_file() and is_table(path))
    visible = [path for path in files if not is_hidden(path.relative_to(folder))]
    plain = [path for path in visible if path.name.lower().endswith(SUFFIXES)]
    if any(_entity(path) not in ("user", "item") for path in plain):
        return plain  # Beside a CSV or Parquet log, a JSON file is usually its metadata.
    return [path for path in visible if path.stat().st_size]  # Spark writes empty parts.


def _entity(path: Path) -> str:
    """Return `user` or `item` for a file that is named as a table of their features."""
    if path.suffix in RECBOLE_SUFFIXES:
        return path.suffix[1:]
    return plain_name(path.name.partition(".")[0]).removesuffix("_features").removesuffix("s")


def _ungzipped(path: Path) -> str:
    """Return a key that is the same for a file and for its gzipped copy."""
    return str(path.resolve()).removesuffix(".gz")


def sources_of(
    spec: Description, random_sources: list[Source]
) -> tuple[list[Source], FeatureTable | None, FeatureTable | None]:
    """Return the log's sources, and the user and item feature tables.

    In a folder, `users.*` or `user_features.*` is taken as a feature table, and likewise for items.
    """
    tables = {"user": spec.user_features, "item": spec.item_features}
    named = [spec.log, *(table.file for table in tables.values() if table)]
    for path in named:
        if isinstance(path, Path) and not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
    if not (isinstance(folder := spec.log, Path) and folder.is_dir()):
        return [spec.log], tables["user"], tables["item"]

    taken = {path.resolve() for path in named if isinstance(path, Path)}
    random = {_ungzipped(path) for path in random_sources if isinstance(path, Path)}
    found = [path for path in _tables_in(folder) if path.resolve() not in taken]
    parts: list[Source] = []
    for path in without_gzip_copies([path for path in found if _ungzipped(path) not in random]):
        entity = _entity(path)
        if entity in tables and not tables[entity]:
            tables[entity] = FeatureTable(file=path)
        else:
            parts.append(path)
    if not parts and any(_ungzipped(path) in random for path in found):
        raise InputError(SAME_AS_LOG)
    if not parts:
        raise InputError(
            f"{folder} holds no log. Give a folder of KuaiRand, KuaiRec or MovieLens-1M, or of "
            "CSV, Parquet or JSON Lines files."
        )
    return parts, tables["user"], tables["item"]


def unread_file_notes(log: Source, files: list[Path], parts: list[Source]) -> list[str]:
    if not (isinstance(log, Path) and log.is_dir()):
        return []
    entries = [it for it in sorted(log.rglob("[!.]*")) if it.is_file() or it.is_symlink()]
    read, notes = {file.resolve() for file in files}, []
    if others := [str(it.relative_to(log)) for it in entries if it.resolve() not in read]:
        more = f" and {len(others) - 10:,} more" * (len(others) > 10)
        notes.append(f"These are in the folder, and are not read: {', '.join(others[:10])}{more}.")
    folders = [it.relative_to(log).parent.parts for it in parts if isinstance(it, Path)]
    keys = [{name.partition("=")[0] for name in it if "=" in name} for it in folders]
    if unshared := set.union(*keys) - set.intersection(*keys):
        notes.append(f"Only some files are under {min(unshared)}=..., so that is not a column.")
    return notes
