"""The reader for a custom log in CSV files, Parquet files or a DataFrame."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from kuaisim.core.errors import InputError, unknown
from kuaisim.data.behaviours import Behaviours, check_count
from kuaisim.data.dataset import RawLog, Rows
from kuaisim.data.files.kinds import LABEL
from kuaisim.data.files.sources import Source, is_table, plain_name
from kuaisim.data.files.table import Column, InputTable, open_table
from kuaisim.data.readers.custom_features import read_custom_features
from kuaisim.data.readers.folders import is_hidden, without_gzip_copies
from kuaisim.data.readers.inference import label_columns, time_column
from kuaisim.data.readers.rows import RowSchema, SizeLimits, read_rows
from kuaisim.data.readers.schema import Description, FeatureTable

_MISSING_HINT = (
    "Rename them, or map them under `columns` and `behaviours` in a YAML description, where "
    "`timestamp: null` is for a log without times."
)


def read_custom(spec: Description, limits: SizeLimits) -> RawLog:
    sources, users, items = _sources(spec)
    limits.check_size(sources)
    columns, rules = spec.columns, spec.rules
    paths = [*sources, *(table.file for table in (users, items) if table)]
    files = [path for path in paths if isinstance(path, Path)]
    notes = _unread_file_notes(spec.log, files)
    fixed = [name for name in (columns.user_id, columns.item_id, columns.timestamp) if name]
    required = list(dict.fromkeys([*fixed, *(column.name for column in rules.values())]))
    optional = () if rules else None
    with open_table(sources, required, optional, None, spec.time_zone, _MISSING_HINT) as table:
        user, item = table.ids(columns.user_id), table.ids(columns.item_id)
        rules = rules or _infer_behaviours(table, fixed, notes)
        stamp = columns.timestamp
        time = time_column(table, stamp, spec.time_format) if stamp else None
        schema = RowSchema(
            user, item, rules, time, time_zone=spec.time_zone, idle_minutes=spec.idle_minutes
        )
        rows = read_rows(table, schema, limits)
    rows, behaviours = _order_behaviours(rows, list(rules), spec)
    if not spec.primary and len(behaviours) > 1:
        notes.append(f"The primary behaviour is {behaviours.primary}, the commonest.")

    return RawLog(
        name=spec.log.name if isinstance(spec.log, Path) else "DataFrame",
        files=tuple(path.name for path in files),
        behaviours=behaviours,
        rows=rows,
        user_features=read_custom_features(users, columns.user_id, rows.user_ids, notes),
        item_features=read_custom_features(items, columns.item_id, rows.item_ids, notes),
        session_rule=(
            f"a user's rows with no gap of over {spec.idle_minutes:g} minutes"
            if spec.idle_minutes
            else f"a user's rows of one day in {spec.time_zone}"
        ),
        notes=tuple(notes),
    )


def _sources(spec: Description) -> tuple[list[Source], FeatureTable | None, FeatureTable | None]:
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

    found = [p for p in folder.rglob("*") if p.is_file() and not is_hidden(p.relative_to(folder))]
    taken = {path.resolve() for path in named if isinstance(path, Path)}
    parts: list[Source] = []
    for path in without_gzip_copies([p for p in found if is_table(p) and p.resolve() not in taken]):
        stem = plain_name(path.name.partition(".")[0])
        entity = stem.removesuffix("_features").removesuffix("s")
        if entity in tables and not tables[entity]:
            tables[entity] = FeatureTable(file=path)
        else:
            parts.append(path)
    if not parts:
        raise InputError(
            f"{folder} holds no log. Give a folder of KuaiRand, KuaiRec or MovieLens-1M, or of "
            "CSV or Parquet files."
        )
    return parts, tables["user"], tables["item"]


def _unread_file_notes(log: Source, files: list[Path]) -> list[str]:
    if not (isinstance(log, Path) and log.is_dir()):
        return []
    entries = [it for it in sorted(log.rglob("[!.]*")) if it.is_file() or it.is_symlink()]
    read, notes = {file.resolve() for file in files}, []
    if others := [str(it.relative_to(log)) for it in entries if it.resolve() not in read]:
        more = f" and {len(others) - 10:,} more" * (len(others) > 10)
        notes.append(f"These are in the folder, and are not read: {', '.join(others[:10])}{more}.")
    folders = (part for it in entries for part in it.relative_to(log).parent.parts)
    if keyed := [name for name in folders if "=" in name]:
        notes.append(f"A folder's name, such as {keyed[0]}, is not read as a column.")
    return notes


def _infer_behaviours(table: InputTable, fixed: list[str], notes: list[str]) -> dict[str, Column]:
    others = [name for name in table.names if name not in {*fixed, "user_id", "item_id"}]
    names = label_columns(table, others)
    if not names and table.query("FROM body LIMIT 1"):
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


def _order_behaviours(rows: Rows, names: list[str], spec: Description) -> tuple[Rows, Behaviours]:
    """Order the behaviours by rate, primary first. Later ones are modelled given the first few."""
    for name in (spec.primary, *spec.negative):
        if name and name not in names:
            key = "primary" if name == spec.primary else "negative"
            raise InputError(f"{key}: {unknown('behaviour', name, names)}")
    counts = pd.Series(rows.feedback.sum(0), names).sort_index()
    ranked = counts.sort_values(ascending=False, kind="stable").index.tolist()
    primary = spec.primary or next((n for n in ranked if n not in spec.negative), ranked[0])
    if primary in spec.negative:
        raise InputError(f"{primary} cannot be both primary and negative. Name another `primary`.")
    order = [primary, *(name for name in ranked if name != primary)]
    negative = tuple(name for name in order if name in spec.negative)
    return (
        replace(rows, feedback=rows.feedback[:, [names.index(name) for name in order]]),
        Behaviours(names=tuple(order), primary=primary, negative=negative),
    )
