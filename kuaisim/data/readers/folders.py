"""Finding an official data set's files."""

from pathlib import Path

from kuaisim.core.errors import InputError


def csv_files(folder: Path, pattern: str) -> list[Path]:
    """Those named `pattern`.csv, gzipped or not."""
    return unzipped_first([*folder.glob(f"{pattern}.csv"), *folder.glob(f"{pattern}.csv.gz")])


def unzipped_first(paths: list[Path]) -> list[Path]:
    """`gunzip --keep` leaves both forms, and reading both would count each row twice."""
    return sorted({*paths} - {Path(f"{path}.gz") for path in paths})


def the_file(folder: Path, pattern: str) -> Path:
    paths = csv_files(folder, pattern)
    if not paths:
        raise InputError(f"{folder} has no {pattern}.csv. Unpack the whole archive there.")
    if len(paths) > 1:
        raise InputError(
            f"{folder} has both {paths[0].name} and {paths[1].name}. "
            "Keep each release in a folder of its own."
        )
    return paths[0]


def is_hidden(inside: Path) -> bool:
    """As macOS's `._log.csv` and `__MACOSX/`, Spark's `_temporary/` and Excel's `~$log.csv`."""
    return any(part.startswith((".", "_", "~$")) for part in inside.parts)
