"""The reader for a custom log in files or a DataFrame."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path

import pandas as pd

from kuaisim.core.errors import InputError, unknown
from kuaisim.data.behaviours import Behaviours
from kuaisim.data.dataset import RawLog, Rows
from kuaisim.data.files.sources import Source, TextLayout, headerless_width
from kuaisim.data.files.table import InputTable, MissingColumns, open_table
from kuaisim.data.readers.custom_features import read_custom_features
from kuaisim.data.readers.custom_files import random_sources_of, sources_of, unread_file_notes
from kuaisim.data.readers.custom_schema import apply_description
from kuaisim.data.readers.guessing.guess import guess
from kuaisim.data.readers.guessing.vocabulary import SPELLINGS
from kuaisim.data.readers.random_log import check_distinct, read_random_rows
from kuaisim.data.readers.random_rates import check_rates
from kuaisim.data.readers.rows import RowSchema, SizeLimits, read_rows
from kuaisim.data.readers.rules import parse_amount
from kuaisim.data.readers.schema import Description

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
