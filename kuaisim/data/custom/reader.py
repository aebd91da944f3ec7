"""The reader for a custom log in files or a DataFrame. `read_custom` lists its steps."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import permutations
from pathlib import Path
from textwrap import shorten

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from kuaisim.core.errors import InputError, unknown
from kuaisim.data.behaviours import Behaviours
from kuaisim.data.custom.applying import apply_description, drop_unwanted_rows
from kuaisim.data.custom.conditions import parse_amount
from kuaisim.data.custom.description import Description, FeatureTable, VectorTable
from kuaisim.data.custom.features import read_custom_features
from kuaisim.data.custom.item_tables import read_logged_items, read_new_items
from kuaisim.data.dataset import RawLog, Rows
from kuaisim.data.files.folders import is_hidden, without_gzip_copies
from kuaisim.data.files.sources import RECBOLE_SUFFIXES, SUFFIXES, Source, is_table, plain_name
from kuaisim.data.files.table import Column, InputTable, MissingColumns, open_table
from kuaisim.data.guessing.guess import guess, suggest_description
from kuaisim.data.guessing.times import guess_time_column
from kuaisim.data.readers.rows import (
    SAME_AS_LOG,
    SizeLimits,
    check_distinct,
    read_random_rows,
    read_rows,
)

_NAMED_FILES = 10


@dataclass(frozen=True)
class LogFiles:
    parts: list[Source]
    """The files, or the one DataFrame, that hold the log's rows."""
    random_parts: list[Source]
    """The same for the random log. The list is empty if there is none."""
    user_features: FeatureTable | None
    item_features: FeatureTable | None
    item_vectors: VectorTable | None

    @property
    def paths(self) -> list[Path]:
        """All the files that are read."""
        tables = (self.user_features, self.item_features, self.item_vectors)
        sources = [*self.parts, *self.random_parts, *(table.file for table in tables if table)]
        return [source for source in sources if isinstance(source, Path)]


def find_files(description: Description) -> LogFiles:
    """List a log's files.

    In a folder, `users.*` or `user_features.*` is the table of user features, and likewise for
    items. The other tables are the parts of the log.
    """
    random_parts = _random_parts(description)
    features = {"user": description.user_features, "item": description.item_features}
    named = [description.log, *(table.file for table in features.values() if table)]
    vectors = description.item_vectors
    for path in [*named, vectors and vectors.file]:
        if isinstance(path, Path) and not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
    folder = description.folder
    if folder is None:
        return LogFiles(
            [description.log], random_parts, features["user"], features["item"], vectors
        )

    taken = {path.resolve() for path in named if isinstance(path, Path)}
    random = {_ungzipped(path) for path in random_parts if isinstance(path, Path)}
    found = [path for path in _tables_in(folder) if path.resolve() not in taken]
    parts: list[Source] = []
    for path in without_gzip_copies([path for path in found if _ungzipped(path) not in random]):
        entity = _entity(path)
        if entity in features and not features[entity]:
            features[entity] = FeatureTable(file=path)
        elif not (vectors and isinstance(vectors.file, Path) and path.samefile(vectors.file)):
            parts.append(path)
    if not parts and any(_ungzipped(path) in random for path in found):
        raise InputError(SAME_AS_LOG)
    if not parts:
        raise InputError(
            f"{folder} holds no log. Give a folder of KuaiRand, KuaiRec or MovieLens-1M, or of "
            "CSV, Parquet or JSON Lines files."
        )
    return LogFiles(parts, random_parts, features["user"], features["item"], vectors)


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


_MISSING_HINT = (
    "Rename them, or map them under `columns` and `behaviours` in a YAML description, where "
    "`timestamp: null` is for a log without times."
)
_RANDOM_HINT = "A random log needs the log's columns for the ids and the behaviours."
_ANONYMOUS_NOTE = (
    "Without user ids, the simulator can learn little personal taste, and has no return model."
)
_PRACTICALLY_NEVER = 0.02
"""Behaviour B needs A if its rate without A is at most this share of its rate with A."""
_MIN_EXPECTED_ROWS = 5


def read_custom(stated: Description, limits: SizeLimits) -> RawLog:
    """Read a log by its description. Refuse it if what the description leaves out is in doubt."""
    files = find_files(stated)
    limits.check_size(files.parts)
    notes = folder_notes(stated.folder, files) if stated.folder else []
    try:
        with _open(stated, files.parts, _MISSING_HINT) as table:
            draft = guess(table, stated)
            if draft.doubts:
                raise draft.refusal()
            description = draft.description
            notes += draft.notes + _unused_columns(table, description, files)
            drop_unwanted_rows(table, description)
            schema = apply_description(table, description, draft.time, notes)
            rows = read_rows(table, schema, limits)
    except MissingColumns as error:
        raise suggest_description(error, stated, files.parts) from None

    rows, behaviours = _order_behaviours(rows, list(schema.behaviours), description)
    if not description.primary and len(behaviours) > 1:
        notes.append(f"The primary behaviour is {behaviours.primary}, the commonest.")
    _check_random_rates(description.random_rates, behaviours, rows.feedback)

    random_rows = None
    if files.random_parts:
        random_rows = _read_random(
            files.random_parts, description, draft.time, behaviours, rows, limits
        )
        if description.random_rates:
            notes.append("random_rates is used only if random_log has too few rows to fit on.")

    columns = description.columns
    if not columns.user_id:
        unit = "session" if columns.session_id else "request" if schema.request else "row"
        notes.append(f"The log has no user ids, so each {unit} counts as a user of its own.")
    users = read_custom_features(files.user_features, schema.user.name, rows.user_ids, notes)
    items = read_logged_items(description, files.item_features, rows.item_ids, notes)
    new_items = None
    if description.new_items:
        tables = files.item_features, files.item_vectors
        if not any(tables):
            raise InputError("new_items come from item_features or item_vectors. Give one.")
        new_items = read_new_items(*tables, columns.item_id, items.layout, [*items.features])

    guessed_keys = None
    if not stated.states_behaviours:
        guessed_keys = description.model_copy(update={"primary": behaviours.primary}).stated_keys()
    return RawLog(
        name=description.log.name if isinstance(description.log, Path) else "DataFrame",
        files=tuple(path.name for path in files.paths),
        behaviours=behaviours,
        rows=rows,
        user_features=users.table,
        item_features=items.features,
        item_titles=items.titles,
        item_content=items.content,
        item_layout=items.layout,
        new_items=new_items,
        session_rule=_what_a_session_is(description),
        unbiased=random_rows,
        randomised=random_rows is not None,
        random_rates=description.random_rates,
        shape=description.rows or "impressions",
        anonymous=not columns.user_id,
        notes=tuple(notes),
        fit_notes=() if columns.user_id else (_ANONYMOUS_NOTE,),
        guessed_keys=guessed_keys,
    )


def _unused_columns(table: InputTable, description: Description, files: LogFiles) -> list[str]:
    if len({*files.paths}) < len(files.paths):  # The log is its own table of features.
        return []
    unused = ", ".join(name for name in table.header if name not in description.possible_columns)
    return [f"These columns of the log are not used: {shorten(unused, 400)}."] if unused else []


def _open(
    description: Description,
    parts: Sequence[Source],
    missing_hint: str,
    dispensable: Collection[str | None] = (),
) -> AbstractContextManager[InputTable]:
    """Open the columns that a description names, or all of them if it names no behaviour."""
    possible = description.possible_columns
    possible += filter(None, [description.primary, *description.negative])
    return open_table(
        parts,
        required=[name for name in description.required_columns if name not in dispensable],
        optional=possible if description.states_behaviours else None,
        layout=description.layout,
        time_zone=description.time_zone,
        missing_hint=missing_hint,
        root=description.folder,
        spellings=possible,
    )


def _what_a_session_is(description: Description) -> str:
    if description.columns.session_id:
        return f"a user's rows with one {description.columns.session_id}"
    if description.idle_minutes:
        return f"a user's rows with no gap of over {description.idle_minutes:g} minutes"
    return f"a user's rows of one day in {description.time_zone}"


def _order_behaviours(
    rows: Rows, names: list[str], description: Description
) -> tuple[Rows, Behaviours]:
    """Put the primary behaviour first, and the others in order of their rates.

    The order matters because a response model predicts each behaviour given the first few.
    """
    for name in (description.primary, *description.negative):
        if name and name not in names:
            key = "primary" if name == description.primary else "negative"
            raise InputError(f"{key}: {unknown('behaviour', name, names)}")
    counts = pd.Series(rows.feedback.sum(0), names).sort_index()
    ranked = counts.sort_values(ascending=False, kind="stable").index.tolist()
    positive = [name for name in ranked if name not in description.negative]
    primary = description.primary or (positive or ranked)[0]
    if primary in description.negative:
        raise InputError(f"{primary} cannot be both primary and negative. Name another `primary`.")
    order = [primary, *(name for name in ranked if name != primary)]
    negative = tuple(name for name in order if name in description.negative)
    return (
        replace(rows, feedback=rows.feedback[:, [names.index(name) for name in order]]),
        Behaviours(names=tuple(order), primary=primary, negative=negative),
    )


def _check_random_rates(
    rates: Mapping[str, float], behaviours: Behaviours, feedback: NDArray[np.bool_]
) -> None:
    """Refuse an unknown behaviour, and rates that contradict the log's (R, F) feedback."""
    labels = dict(zip(behaviours.names, feedback.T, strict=True))
    for name in rates:
        if name not in labels:
            raise InputError(f"random_rates: {unknown('behaviour', name, labels)}")
    for name, needed in permutations(rates, 2):
        if rates[name] > rates[needed] and _needs(labels[name], labels[needed]):
            together, total = (labels[name] & labels[needed]).sum(), labels[name].sum()
            raise InputError(
                f"random_rates: {name} ({rates[name]:g}) cannot be commoner than {needed} "
                f"({rates[needed]:g}), because {together:,} of the log's {total:,} rows with "
                f"{name} have {needed} too. Give each rate as a share of all the random rows, "
                "and check that they are not swapped."
            )


def _needs(behaviour: NDArray[np.bool_], other: NDArray[np.bool_]) -> bool:
    """Whether `behaviour` is all but absent without `other`, in enough rows to tell."""
    expected = behaviour[other].mean() * (~other).sum() if other.any() else 0
    seen = behaviour[~other].sum()
    return bool(expected >= _MIN_EXPECTED_ROWS and seen <= _PRACTICALLY_NEVER * expected)


def _read_random(
    parts: list[Source],
    description: Description,
    log_time: Column | None,
    behaviours: Behaviours,
    log: Rows,
    limits: SizeLimits,
) -> Rows:
    """Read the random log by the log's description. It needs only the ids and the behaviours."""
    if not description.columns.user_id:
        raise InputError(
            "random_log needs user ids. For a fit, give its rates as `random_rates` instead. For "
            "an estimate, give it as `log`, and add --uniform."
        )
    description = description.with_columns(session_id=None, request_id=None, propensity=None)
    description = description.model_copy(update={"log": description.random_log})
    dispensable = [description.columns.timestamp, description.columns.position]
    dispensable += description.context
    for text in description.amounts.values():
        dispensable += parse_amount(text).possible

    with _open(description, parts, _RANDOM_HINT, dispensable) as table:
        description = _for_random_log(description, table, behaviours)
        drop_unwanted_rows(table, description)
        time = None
        if log_time and description.columns.timestamp:
            # It may write its times differently. Where they are ambiguous, the log's format holds.
            time = guess_time_column(table, log_time.name, description.time_format, log_time.kind)
        schema = apply_description(table, description, time, notes=[])
        rows = read_random_rows(table, schema, log, limits)
    check_distinct(rows, log)
    return rows


def _for_random_log(
    description: Description, table: InputTable, behaviours: Behaviours
) -> Description:
    """Leave out the columns that the random log lacks, and order the behaviours as the log's."""
    if description.columns.timestamp not in table.names:
        description = description.with_columns(timestamp=None)
    if description.columns.position not in table.names:
        description = description.with_columns(position=None)
    has_amounts = all(
        {*parse_amount(text).possible} & {*table.names} for text in description.amounts.values()
    )
    conditions = description.behaviours or {}
    changes = {
        "context": [name for name in description.context if name in table.names],
        "behaviours": {name: conditions[name] for name in behaviours.names},
        "amounts": description.amounts if has_amounts else {},
    }
    return description.model_copy(update=changes)
