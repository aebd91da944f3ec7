"""Finding the files of a log or a data set in a folder."""

from pathlib import Path

from kuaisim.core.errors import InputError


def csv_files(folder: Path, pattern: str) -> list[Path]:
    return without_gzip_copies([*folder.glob(f"{pattern}.csv"), *folder.glob(f"{pattern}.csv.gz")])


def single_file(folder: Path, pattern: str) -> Path:
    paths = csv_files(folder, pattern)
    if not paths:
        raise InputError(f"{folder} has no {pattern}.csv. Unpack the whole archive there.")
    if len(paths) > 1:
        raise InputError(
            f"{folder} has both {paths[0].name} and {paths[1].name}. "
            "Keep each release in a folder of its own."
        )
    return paths[0]


def without_gzip_copies(paths: list[Path]) -> list[Path]:
    """Drop x.gz if x is there too. `gunzip --keep` leaves both, which would double the rows."""
    return sorted({*paths} - {Path(f"{path}.gz") for path in paths})


def is_hidden(inside: Path) -> bool:
    """Match macOS's `._log.csv` and `__MACOSX/`, Spark's `_temporary/` and Excel's `~$log.csv`."""
    return any(part.startswith((".", "_", "~$")) for part in inside.parts)
