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
from kuaisim.data.readers.random_log import SAME_AS_LOG, check_distinct, read_random_rows
from kuaisim.data.readers.random_rates import check_rates
from kuaisim.data.readers.rows import RowSchema, SizeLimits, read_rows
from kuaisim.data.readers.schema import Description, FeatureTable

_MISSING_HINT = (
    "Rename them, or map them under `columns` and `behaviours` in a YAML description, where "
    "`timestamp: null` is for a log without times."
)
_RANDOM_HINT = "A random log needs the log's columns for the ids and the behaviours."


def read_custom(spec: Description, limits: SizeLimits) -> RawLog:
    random_sources = _random_sources(spec)
    sources, users, items = _sources(spec, random_sources)
    limits.check_size(sources)
    columns, rules = spec.columns, spec.rules
    paths = [*sources, *random_sources, *(table.file for table in (users, items) if table)]
    files = [path for path in paths if isinstance(path, Path)]
    notes = _unread_file_notes(spec.log, files)
    fixed = [name for name in (columns.user_id, columns.item_id, columns.timestamp) if name]
    fixed += spec.context
    required = list(dict.fromkeys([*fixed, *(column.name for column in rules.values())]))
    optional = () if rules else None
    with open_table(sources, required, optional, None, spec.time_zone, _MISSING_HINT) as table:
        user, item = table.ids(columns.user_id), table.ids(columns.item_id)
        rules = rules or _infer_behaviours(table, fixed, notes)
        stamp = columns.timestamp
        time = time_column(table, stamp, spec.time_format) if stamp else None
        schema = RowSchema(
            user,
            item,
            rules,
            time,
            time_zone=spec.time_zone,
            idle_minutes=spec.idle_minutes,
            context=spec.context,
        )
        rows = read_rows(table, schema, limits)
    rows, behaviours = _order_behaviours(rows, list(rules), spec)
    if not spec.primary and len(behaviours) > 1:
        notes.append(f"The primary behaviour is {behaviours.primary}, the commonest.")
    check_rates(spec.random_rates, behaviours, rows.feedback)
    random = None
    if random_sources:
        ordered = replace(schema, behaviours={name: rules[name] for name in behaviours.names})
        random = _read_random(random_sources, spec, ordered, rows, limits)
        if spec.random_rates:
            notes.append("random_rates is used only if random_log has too few rows to fit on.")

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
        unbiased=random,
        randomised=random is not None,
        random_rates=spec.random_rates,
        notes=tuple(notes),
    )


def _read_random(
    sources: list[Source], spec: Description, schema: RowSchema, log: Rows, limits: SizeLimits
) -> Rows:
    """Read the random log by the log's `schema`. It may lack the time and the context columns."""
    columns = (schema.user, schema.item, *schema.behaviours.values())
    required = list(dict.fromkeys(column.name for column in columns))
    optional = [*schema.context, *([schema.time.name] if schema.time else [])]
    with open_table(sources, required, optional, None, spec.time_zone, _RANDOM_HINT) as table:
        time = None
        if schema.time and schema.time.name in table.names:
            time = time_column(table, schema.time.name, spec.time_format, schema.time.kind)
        user, item = table.ids(schema.user.name), table.ids(schema.item.name)
        context = [name for name in schema.context if name in table.names]
        schema = replace(schema, user=user, item=item, time=time, context=context)
        rows = read_random_rows(table, schema, log, limits)
    check_distinct(rows, log)
    return rows


def _random_sources(spec: Description) -> list[Source]:
    if not isinstance(path := spec.random_log, Path):
        return [] if path is None else [path]
    if not path.exists():
        raise InputError(f"random_log: {path} does not exist. Check the path.")
    if isinstance(spec.log, Path) and spec.log.resolve().is_relative_to(path.resolve()):
        raise InputError(SAME_AS_LOG)
    if not path.is_dir():
        return [path]
    if not (parts := without_gzip_copies(_tables_in(path))):
        raise InputError(f"random_log: {path} holds no CSV or Parquet file. Check the path.")
    return [*parts]


def _tables_in(folder: Path) -> list[Path]:
    files = (path for path in folder.rglob("*") if path.is_file() and is_table(path))
    return [path for path in files if not is_hidden(path.relative_to(folder))]


def _ungzipped(path: Path) -> str:
    """Return a key that is the same for a file and for its gzipped copy."""
    return str(path.resolve()).removesuffix(".gz")


def _sources(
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
        stem = plain_name(path.name.partition(".")[0])
        entity = stem.removesuffix("_features").removesuffix("s")
        if entity in tables and not tables[entity]:
            tables[entity] = FeatureTable(file=path)
        else:
            parts.append(path)
    if not parts and any(_ungzipped(path) in random for path in found):
        raise InputError(SAME_AS_LOG)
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
