"""Finding the files that a description names, where it names a folder."""

from dataclasses import dataclass
from pathlib import Path

from kuaisim.core.errors import InputError
from kuaisim.data.custom.description import Description, FeatureTable
from kuaisim.data.files.folders import is_hidden, without_gzip_copies
from kuaisim.data.files.sources import RECBOLE_SUFFIXES, SUFFIXES, Source, is_table, plain_name
from kuaisim.data.readers.random_log import SAME_AS_LOG

_NAMED_FILES = 10


@dataclass(frozen=True)
class LogFiles:
    parts: list[Source]
    """The files, or the one DataFrame, that hold the log's rows."""
    random_parts: list[Source]
    """The same for the random log. The list is empty if there is none."""
    user_features: FeatureTable | None
    item_features: FeatureTable | None

    @property
    def paths(self) -> list[Path]:
        """All the files that are read."""
        tables = [table.file for table in (self.user_features, self.item_features) if table]
        sources = [*self.parts, *self.random_parts, *tables]
        return [source for source in sources if isinstance(source, Path)]


def find_files(description: Description) -> LogFiles:
    """List a log's files.

    In a folder, `users.*` or `user_features.*` is the table of user features, and likewise for
    items. The other tables are the parts of the log.
    """
    random_parts = _random_parts(description)
    features = {"user": description.user_features, "item": description.item_features}
    named = [description.log, *(table.file for table in features.values() if table)]
    for path in named:
        if isinstance(path, Path) and not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
    folder = description.folder
    if folder is None:
        return LogFiles([description.log], random_parts, features["user"], features["item"])

    taken = {path.resolve() for path in named if isinstance(path, Path)}
    random = {_ungzipped(path) for path in random_parts if isinstance(path, Path)}
    found = [path for path in _tables_in(folder) if path.resolve() not in taken]
    parts: list[Source] = []
    for path in without_gzip_copies([path for path in found if _ungzipped(path) not in random]):
        entity = _entity(path)
        if entity in features and not features[entity]:
            features[entity] = FeatureTable(file=path)
        else:
            parts.append(path)
    if not parts and any(_ungzipped(path) in random for path in found):
        raise InputError(SAME_AS_LOG)
    if not parts:
        raise InputError(
            f"{folder} holds no log. Give a folder of KuaiRand, KuaiRec or MovieLens-1M, or of "
            "CSV, Parquet or JSON Lines files."
        )
    return LogFiles(parts, random_parts, features["user"], features["item"])


def folder_notes(folder: Path, files: LogFiles) -> list[str]:
    """Point out the files in a log's folder that are not read, and uneven partition folders."""
    notes = []
    read = {path.resolve() for path in files.paths}
    unread = [
        str(path.relative_to(folder))
        for path in sorted(folder.rglob("[!.]*"))
        if (path.is_file() or path.is_symlink()) and path.resolve() not in read
    ]
    if unread:
        listed = ", ".join(unread[:_NAMED_FILES])
        if len(unread) > _NAMED_FILES:
            listed += f" and {len(unread) - _NAMED_FILES:,} more"
        notes.append(f"These are in the folder, and are not read: {listed}.")

    keys = [
        {name.partition("=")[0] for name in path.relative_to(folder).parent.parts if "=" in name}
        for path in files.parts
        if isinstance(path, Path)
    ]
    unshared = set.union(*keys) - set.intersection(*keys)
    if unshared:
        notes.append(f"Only some files are under {min(unshared)}=..., so that is not a column.")
    return notes


def _random_parts(description: Description) -> list[Source]:
    log, random_log = description.log, description.random_log
    if random_log is None:
        return []
    if not isinstance(random_log, Path):
        return [random_log]
    if not random_log.exists():
        raise InputError(f"random_log: {random_log} does not exist. Check the path.")
    if isinstance(log, Path) and log.resolve().is_relative_to(random_log.resolve()):
        raise InputError(SAME_AS_LOG)
    if not random_log.is_dir():
        return [random_log]
    parts = without_gzip_copies(_tables_in(random_log))
    if not parts:
        raise InputError(
            f"random_log: {random_log} holds no CSV, Parquet or JSON file. Check the path."
        )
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
