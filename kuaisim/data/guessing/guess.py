"""Guessing what a log's description leaves out. `guess` makes the guesses, in their order."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from textwrap import shorten

from kuaisim.core.errors import InputError
from kuaisim.data.custom.applying import apply_filter, drop_unwanted_rows
from kuaisim.data.custom.description import Description
from kuaisim.data.files.sources import Source, first_two_rows, plain_names
from kuaisim.data.files.table import InputTable, MissingColumns, open_table
from kuaisim.data.guessing import behaviours, columns, shapes
from kuaisim.data.guessing.draft import Draft
from kuaisim.data.guessing.vocabulary import SPELLINGS


def guess(table: InputTable, stated: Description, doubts: Sequence[str] = ()) -> Draft:
    """Complete a description from the table's names and values. What it states is kept.

    The rows outside its `filter` are dropped from `table`, so that they are no evidence. `doubts`
    are those that opening the table raised.
    """
    draft = Draft(stated, [*doubts])
    apply_filter(table, stated)
    table.check_has_rows()
    columns.find_by_name(table, draft)
    if not stated.behaviours and stated.rows in (None, "slates"):
        shapes.find_slates(table, draft)
    columns.find_by_values(table, draft)
    columns.find_missing_ids(table, draft)
    if stated.rows == "positives":
        behaviours.name_the_positive(table, draft)
    if not draft.doubts:  # The times of rows that will be dropped say nothing of the others'.
        drop_unwanted_rows(table, draft.description)
    columns.find_time(table, draft)

    if stated.rows != "positives" and not draft.description.behaviours:
        behaviours.find_behaviours(table, draft)
    if draft.description.behaviours and draft.description.rows != "positives":
        behaviours.find_negatives(draft, stated)
        behaviours.find_primary(table, draft, stated)
        shapes.find_events(table, draft)
    if draft.doubts and "columns" not in stated.model_fields_set:
        columns.offer_optional_columns(table, draft)
    return draft


def suggest_description(
    error: MissingColumns, stated: Description, parts: Sequence[Source]
) -> InputError:
    """Add a guessed description to the error, if the log only lacks the standard columns' names.

    If nothing can be guessed, the error is returned as it is.
    """
    if not {*error.missing} <= {"user_id", "item_id", "timestamp"}:
        return error
    spellings = [*SPELLINGS, *stated.possible_columns]
    with suppress(InputError):
        reason = str(error)
        width = 0 if stated.header else _headerless_width(parts[0], spellings)
        if width:
            reason = f"{parts[0]} has no header row. Name its columns under `header`."
            header = [f"column_{number}" for number in range(1, width + 1)]
            stated = stated.model_copy(update={"header": header})
        with open_table(
            parts, (), None, stated.layout, root=stated.folder, spellings=spellings
        ) as table:
            draft = guess(table, stated, doubts=[reason])
        return draft.refusal()

    files = [part for part in parts if isinstance(part, Path)]
    if len(files) < 2:
        return error
    # The folder's tables differ, and the largest is the likeliest log.
    largest = max(files, key=lambda file: file.stat().st_size)
    others = shorten(", ".join(file.name for file in files if file != largest), 400)
    alone = MissingColumns(
        f"the files of {stated.log} are not parts of one log: {error}\n"
        f"Only {largest.name} is read, and not {others}. Give a table of the items as "
        "`item_features`, and one of the users as `user_features`."
    )
    return suggest_description(alone, stated.model_copy(update={"log": largest}), [largest])


def _headerless_width(source: Source, usual: Collection[str]) -> int:
    """Count the columns of a CSV file that has no header row. Return 0 for any other source.

    A first row is no header if it has none of the `usual` names, and has a number, a date, or a
    value that differs only in its digits from the one below.
    """
    rows = first_two_rows(source, usual)
    if rows is None:
        return 0
    first, second = rows
    is_numbered = first == [*map(str, range(len(first)))]  # As pandas names unnamed columns.
    if is_numbered or {*plain_names(first, usual)} & {*usual}:
        return 0
    for value, below in zip(first, second, strict=False):
        is_alike = re.search(r"\d", value) and re.split(r"\d+", value) == re.split(r"\d+", below)
        if is_alike or re.match(r"-?\d", value):
            return len(first)
    return 0
