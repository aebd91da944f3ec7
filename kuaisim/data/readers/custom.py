"""The reader for anyone's log: CSV, Parquet or a DataFrame."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from kuaisim.core.errors import InputError, unknown
from kuaisim.data.behaviours import Behaviours, check_count
from kuaisim.data.dataset import RawLog, Rows
from kuaisim.data.files.kinds import LABEL
from kuaisim.data.files.sources import Source, is_table, plain_name
from kuaisim.data.files.table import Column, InputTable, MissingColumnError, open_table
from kuaisim.data.readers.custom_features import read_custom_features
from kuaisim.data.readers.folders import is_hidden, unzipped_first
from kuaisim.data.readers.inference import label_columns, time_column
from kuaisim.data.readers.rows import Cut, Schema, read_rows
from kuaisim.data.readers.schema import Description, FeatureTable


def read_custom(given: Description, cut: Cut) -> RawLog:
    sources, users, items = _sources(given)
    cut.check_size(sources)
    columns, rules = given.columns, given.rules
    paths = [*sources, *(table.file for table in (users, items) if table)]
    files = [path for path in paths if isinstance(path, Path)]
    notes = _unread(given.log, files)
    fixed = [name for name in (columns.user_id, columns.item_id, columns.timestamp) if name]
    required = list(dict.fromkeys([*fixed, *(column.name for column in rules.values())]))
    try:
        with open_table(sources, required, () if rules else None, None, given.time_zone) as table:
            schema = Schema(
                table.ids(columns.user_id),
                table.ids(columns.item_id),
                rules or _found_behaviours(table, fixed, notes),
                time_column(table, columns.timestamp, given.time_format)
                if columns.timestamp
                else None,
                time_zone=given.time_zone,
                idle_minutes=given.idle_minutes,
            )
            rows = read_rows(table, schema, cut)
    except MissingColumnError as error:
        raise InputError(
            f"{error} Rename them, or map them under `columns` and `behaviours` in a YAML "
            "description, where `timestamp: null` is for a log without times."
        ) from None
    rows, behaviours = _arranged(rows, list(schema.behaviours), given)
    if not given.primary and len(behaviours) > 1:
        notes.append(f"The primary behaviour is {behaviours.primary}, the commonest.")

    return RawLog(
        name=given.log.name if isinstance(given.log, Path) else "DataFrame",
        files=tuple(path.name for path in files),
        behaviours=behaviours,
        rows=rows,
        user_features=read_custom_features(users, columns.user_id, rows.user_ids, notes),
        item_features=read_custom_features(items, columns.item_id, rows.item_ids, notes),
        session_rule=(
            f"a user's rows with no gap of over {given.idle_minutes:g} minutes"
            if given.idle_minutes
            else f"a user's rows of one day in {given.time_zone}"
        ),
        notes=tuple(notes),
    )


def _sources(given: Description) -> tuple[list[Source], FeatureTable | None, FeatureTable | None]:
    """In a folder, `users.*` or `user_features.*` is no part of the log, and so for items."""
    tables = {"user": given.user_features, "item": given.item_features}
    named = [given.log, *(table.file for table in tables.values() if table)]
    for path in named:
        if isinstance(path, Path) and not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
    if not (isinstance(folder := given.log, Path) and folder.is_dir()):
        return [given.log], tables["user"], tables["item"]

    found = [p for p in folder.rglob("*") if p.is_file() and not is_hidden(p.relative_to(folder))]
    taken = {path.resolve() for path in named if isinstance(path, Path)}
    parts: list[Source] = []
    for path in unzipped_first([p for p in found if is_table(p) and p.resolve() not in taken]):
        stem = plain_name(path.name.partition(".")[0])
        of = stem.removesuffix("_features").removesuffix("s")
        if of in tables and not tables[of]:
            tables[of] = FeatureTable(file=path)
        else:
            parts.append(path)
    if not parts:
        raise InputError(
            f"{folder} holds no log. Give a folder of KuaiRand, KuaiRec or MovieLens-1M, or of "
            "CSV or Parquet files."
        )
    return parts, tables["user"], tables["item"]


def _unread(log: Source, files: list[Path]) -> list[str]:
    """Notes on what a folder holds besides the files."""
    if not (isinstance(log, Path) and log.is_dir()):
        return []
    entries = [it for it in sorted(log.rglob("[!.]*")) if it.is_file() or it.is_symlink()]
    read, notes = {file.resolve() for file in files}, []
    if others := [str(it.relative_to(log)) for it in entries if it.resolve() not in read]:
        more = f" and {len(others) - 10:,} more" * (len(others) > 10)
        notes.append(f"These are in the folder, and are not read: {', '.join(others[:10])}{more}.")
    if keyed := [
        part for it in entries for part in it.relative_to(log).parent.parts if "=" in part
    ]:
        notes.append(f"A folder's name, such as {keyed[0]}, is not read as a column.")
    return notes


def _found_behaviours(table: InputTable, fixed: list[str], notes: list[str]) -> dict[str, Column]:
    others = [name for name in table.names if name not in {*fixed, "user_id", "item_id"}]
    names = label_columns(table, others)
    if not names and table.ask("FROM body LIMIT 1"):
        raise InputError(
            f"{table.origin} has no column of zeros and ones, so it shows no behaviour. Derive "
            "one in a YAML description, as in `behaviours: {like: rating >= 4}`. A log of "
            "positives only cannot be fitted: it needs the items that got no response too."
        )
    check_count(len(names))
    notes.append(f"The behaviours are the columns of zeros and ones: {', '.join(sorted(names))}.")
    if unused := [name for name in others if name not in names]:
        notes.append(f"These columns hold other values, and are not used: {', '.join(unused)}.")
    return {name: Column(name, LABEL) for name in names}


def _arranged(rows: Rows, names: list[str], given: Description) -> tuple[Rows, Behaviours]:
    """The primary behaviour first, then the commonest: the first few move the later ones."""
    for name in (given.primary, *given.negative):
        if name and name not in names:
            key = "primary" if name == given.primary else "negative"
            raise InputError(f"{key}: {unknown('behaviour', name, names)}")
    counts = pd.Series(rows.feedback.sum(0), names).sort_index()
    ranked = counts.sort_values(ascending=False, kind="stable").index.tolist()
    primary = given.primary or next((n for n in ranked if n not in given.negative), ranked[0])
    if primary in given.negative:
        raise InputError(f"{primary} cannot be both primary and negative. Name another `primary`.")
    order = [primary, *(name for name in ranked if name != primary)]
    negative = tuple(name for name in order if name in given.negative)
    return (
        replace(rows, feedback=rows.feedback[:, [names.index(name) for name in order]]),
        Behaviours(names=tuple(order), primary=primary, negative=negative),
    )
