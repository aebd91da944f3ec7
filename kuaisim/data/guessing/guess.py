"""The order of the guesses."""

from collections.abc import Sequence

from kuaisim.data.custom.applying import apply_filter
from kuaisim.data.custom.description import Description
from kuaisim.data.files.table import InputTable
from kuaisim.data.guessing import behaviours, columns, shapes
from kuaisim.data.guessing.draft import Draft
from kuaisim.data.readers.rows import check_has_rows


def guess(table: InputTable, stated: Description, doubts: Sequence[str] = ()) -> Draft:
    """Complete a description from the table's names and values. What it states is kept.

    The rows outside its `filter` are dropped from `table`, so that they are no evidence. `doubts`
    are those that opening the table raised.
    """
    draft = Draft(stated, [*doubts])
    apply_filter(table, stated)
    check_has_rows(table)
    columns.find_by_name(table, draft)
    if not stated.behaviours and stated.rows in (None, "slates"):
        shapes.find_slates(table, draft)
    columns.find_by_values(table, draft)
    columns.find_missing_ids(table, draft)
    time = columns.find_time(table, draft)

    if stated.rows == "positives":
        behaviours.name_the_positive(table, draft)
    elif not draft.description.behaviours:
        behaviours.find_behaviours(table, draft, time)
    if draft.description.behaviours and draft.description.rows != "positives":
        behaviours.find_reward(table, draft, stated)
        shapes.find_events(table, draft, time)
    if draft.doubts and "columns" not in stated.model_fields_set:
        columns.offer_optional_columns(table, draft)
    return draft
