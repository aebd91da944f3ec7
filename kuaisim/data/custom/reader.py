"""The reader for a custom log in files or a DataFrame."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path

import pandas as pd

from kuaisim.core.errors import InputError, unknown
from kuaisim.data.behaviours import Behaviours
from kuaisim.data.custom.applying import apply_description
from kuaisim.data.custom.conditions import parse_amount
from kuaisim.data.custom.description import Description, FeatureTable, check_rates
from kuaisim.data.custom.features import read_custom_features
from kuaisim.data.dataset import RawLog, Rows
from kuaisim.data.files.sources import (
    RECBOLE_SUFFIXES,
    SUFFIXES,
    Source,
    TextLayout,
    headerless_width,
    is_table,
    plain_name,
)
from kuaisim.data.files.table import InputTable, MissingColumns, open_table
from kuaisim.data.guessing.guess import guess
from kuaisim.data.guessing.vocabulary import SPELLINGS
from kuaisim.data.readers.random_log import SAME_AS_LOG, check_distinct, read_random_rows
from kuaisim.data.readers.rows import (
    RowSchema,
    SizeLimits,
    is_hidden,
    read_rows,
    without_gzip_copies,
)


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


_MISSING_HINT = (
    "Rename them, or map them under `columns` and `behaviours` in a YAML description, where "
    "`timestamp: null` is for a log without times."
)
_RANDOM_HINT = "A random log needs the log's columns for the ids and the behaviours."
_ANONYMOUS_NOTE = (
    "Without user ids, the simulator can learn little personal taste, and has no return model."
)


def read_custom(spec: Description, limits: SizeLimits) -> RawLog:
    """Read a log by its description. Refuse it if what the description leaves out is in doubt."""
    random_sources = random_sources_of(spec)
    sources, users, items = sources_of(spec, random_sources)
    limits.check_size(sources)
    paths = [*sources, *random_sources, *(table.file for table in (users, items) if table)]
    files = [path for path in paths if isinstance(path, Path)]
    notes, columns = unread_file_notes(spec.log, files, sources), spec.columns
    is_guessed = not spec.states_behaviours
    try:
        with _opened(spec, sources, spec.log, (), _MISSING_HINT) as table:
            draft = guess(table, spec)
            if draft.doubts:
                raise draft.refusal()
            spec, notes = draft.description, [*notes, *draft.notes]
            schema = apply_description(table, spec, notes)
            rows = read_rows(table, schema, limits)
    except MissingColumns as error:
        raise _with_guessed_columns(error, spec, sources) from None
    rows, behaviours = _order_behaviours(rows, list(schema.behaviours), spec)
    if not spec.primary and len(behaviours) > 1:
        notes.append(f"The primary behaviour is {behaviours.primary}, the commonest.")
    check_rates(spec.random_rates, behaviours, rows.feedback)
    random = None
    if random_sources:
        random = _read_random(random_sources, spec, schema, behaviours, rows, limits)
        if spec.random_rates:
            notes.append("random_rates is used only if random_log has too few rows to fit on.")
    if not columns.user_id:
        unit = "session" if columns.session_id else "request" if schema.request else "row"
        notes.append(f"The log has no user ids, so each {unit} counts as a user of its own.")

    whole = spec.model_copy(update={"primary": behaviours.primary})
    return RawLog(
        name=spec.log.name if isinstance(spec.log, Path) else "DataFrame",
        files=tuple(path.name for path in files),
        behaviours=behaviours,
        rows=rows,
        user_features=read_custom_features(users, schema.user.name, rows.user_ids, notes),
        item_features=read_custom_features(items, columns.item_id, rows.item_ids, notes),
        session_rule=_session_rule(spec),
        unbiased=random,
        randomised=random is not None,
        random_rates=spec.random_rates,
        shape=spec.rows or "impressions",
        anonymous=not columns.user_id,
        notes=tuple(notes),
        fit_notes=() if columns.user_id else (_ANONYMOUS_NOTE,),
        guessed_keys=whole.stated_keys() if is_guessed else None,
    )


def _with_guessed_columns(
    error: MissingColumns, spec: Description, sources: Sequence[Source]
) -> InputError:
    """Add a description to the error, if the log only lacks the standard names of its columns."""
    if not {*error.missing} <= {"user_id", "item_id", "timestamp"}:
        return error
    with suppress(InputError):
        reason, spellings = str(error), [*SPELLINGS, *_possible_names(spec)]
        width = 0 if spec.header else headerless_width(sources[0], spellings)
        if width:
            reason = f"{sources[0]} has no header row. Name its columns under `header`."
            header = [f"column_{number}" for number in range(1, width + 1)]
            spec = spec.model_copy(update={"header": header})
        layout = TextLayout(spec.header) if spec.header else None
        root = _folder(spec.log)
        with open_table(sources, (), None, layout, root=root, spellings=spellings) as table:
            draft = guess(table, spec, doubts=[reason])
        return draft.refusal()
    files = [source for source in sources if isinstance(source, Path)]
    if len(files) < 2:
        return error
    # The folder's tables differ, and the largest is the likeliest log.
    largest = max(files, key=lambda file: file.stat().st_size)
    alone = MissingColumns(f"the files of {spec.log} are not parts of one log: {error}")
    return _with_guessed_columns(alone, spec.model_copy(update={"log": largest}), [largest])


def _possible_names(spec: Description) -> list[str]:
    named = [*filter(None, dict(spec.columns).values()), *spec.context]
    return [*named, *(name for rule in spec.rules for name in rule.possible)]


def _folder(log: Source | None) -> Path | None:
    return log if isinstance(log, Path) and log.is_dir() else None


def _opened(
    spec: Description,
    sources: Sequence[Source],
    given: Source | None,
    dispensable: Collection[str | None],
    hint: str,
) -> AbstractContextManager[InputTable]:
    """Open the columns that a description names, or all of them if it names no behaviour."""
    named = [*filter(None, dict(spec.columns).values()), *spec.context]
    needed = [*named, *(name for rule in spec.rules for name in rule.required)]
    possible = [*_possible_names(spec), *filter(None, [spec.primary, *spec.negative])]
    return open_table(
        sources,
        required=[name for name in dict.fromkeys(needed) if name not in dispensable],
        optional=possible if spec.states_behaviours else None,
        layout=TextLayout(spec.header) if spec.header else None,
        time_zone=spec.time_zone,
        missing_hint=hint,
        root=_folder(given),
        spellings=possible,
    )


def _session_rule(spec: Description) -> str:
    if name := spec.columns.session_id:
        return f"a user's rows with one {name}"
    if spec.idle_minutes:
        return f"a user's rows with no gap of over {spec.idle_minutes:g} minutes"
    return f"a user's rows of one day in {spec.time_zone}"


def _read_random(
    sources: list[Source],
    spec: Description,
    schema: RowSchema,
    behaviours: Behaviours,
    log: Rows,
    limits: SizeLimits,
) -> Rows:
    """Read the random log by the log's description. It needs only the ids and the behaviours."""
    if not spec.columns.user_id:
        raise InputError(
            "random_log needs user ids. For a fit, give its rates as `random_rates` instead. For "
            "an estimate, give it as `log`, and add --uniform."
        )
    roles = {role: getattr(spec.columns, role) for role in ("timestamp", "position")}
    of_amounts = [name for it in spec.amounts.values() for name in parse_amount(it).possible]
    dispensable = [*roles.values(), *spec.context, *of_amounts]
    unused = dict.fromkeys(("session_id", "request_id", "propensity"))
    spec = spec.model_copy(update={"columns": spec.columns.model_copy(update=unused)})
    with _opened(spec, sources, spec.random_log, dispensable, _RANDOM_HINT) as table:
        absent = {role: None for role, name in roles.items() if name not in table.names}
        has_amounts = all(
            {*parse_amount(it).possible} & {*table.names} for it in spec.amounts.values()
        )
        changes = {
            "columns": spec.columns.model_copy(update=absent),
            "context": [name for name in spec.context if name in table.names],
            "behaviours": {name: (spec.behaviours or {})[name] for name in behaviours.names},
            "amounts": spec.amounts if has_amounts else {},
        }
        time_kind = schema.time.kind if schema.time else None
        schema = apply_description(table, spec.model_copy(update=changes), [], time_kind)
        rows = read_random_rows(table, schema, log, limits)
    check_distinct(rows, log)
    return rows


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
