"""Logs of slates, in which a row lists the items that were shown, and those that got a response.

The lists are first parsed into the SQL table `lists`. Its `id` is the slate's row, its `items` are
the items shown, and it has a list for each other column that a behaviour or an amount reads.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import compress

from kuaisim.core.errors import InputError
from kuaisim.data.custom.description import Description
from kuaisim.data.files.kinds import ID, LABEL, NULL_WORDS, is_missing_value
from kuaisim.data.files.table import Column, Expression, InputTable, Value
from kuaisim.data.readers.rows import MAX_ROWS, RowSchema

MAX_LENGTH = 4096
POSITIONS = 50
"""A position is a context with this many values. Later positions count as the last of them."""
_WITHOUT_BRACKETS = (
    r"trim(CASE WHEN regexp_full_match({}, '(?s)[\[{(].*[\]})]') THEN {}[2:-2] ELSE {} END)"
)
_WITHOUT_QUOTES = r"""regexp_replace(trim({}, e' \t\n"\''), '^(-?\d+)\.0?$', '\1')"""


def explode_slates(
    table: InputTable, schema: RowSchema, description: Description, notes: list[str]
) -> RowSchema:
    """Leave a row for each item shown. A row of the files becomes a request."""
    shown = schema.item.name
    responses = _response_columns(schema.behaviours)
    operands = [column.name for amount in schema.amounts.values() for column in _columns(amount)]
    lists = _parse_lists(table, shown, [*responses.values(), *operands])
    _check_items(table, shown)
    table.drop("empty slates", _where("len(items) = 0"))

    ids = "items"
    if shown in responses.values():
        if not has_labelled_items(table, shown):
            raise InputError(
                f"{shown} lists the items shown. Name the column of those that got a response, as "
                "in `behaviours: {click: clicked_ids}`."
            )
        ids = "list_transform(items, lambda x: x[:-3])"  # This cuts off the -0 or the -1.
    labels = {}
    for behaviour, name in responses.items():
        if name == shown:
            labels[behaviour] = "list_transform(items, lambda x: suffix(x, '-1'))"
        else:
            labels[behaviour] = _labels(table, name, lists[name], description.empty_as_zero, notes)
    listed = {
        name: lists[name] for name in operands if _has_one_for_each_item(table, name, lists[name])
    }
    amounts = _amounts(table, schema.amounts, listed, labels, description.primary)

    aliases = [*schema.behaviour_aliases, *schema.amount_aliases]
    outcomes = zip([*labels.values(), *amounts], aliases, strict=True)
    unnested = ", ".join(f"unnest({values}) AS {alias}" for values, alias in outcomes)
    # Otherwise each item's row would hold a copy of its slate's lists.
    emptied = "".join(f", '' AS {table.text(name)}" for name in {*responses.values()} - {shown})
    slates = table.count()
    table.reshape(
        f"SELECT * REPLACE (ordinal * {MAX_LENGTH} + place AS ordinal, hash(content, place) AS "
        f"content) FROM (SELECT body.* REPLACE (unnest({ids}) AS {table.text(shown)}{emptied}), "
        f"unnest(range(len(items))) AS place, {unnested} FROM body JOIN lists ON body.rowid = id)"
    )
    notes.append(f"The {slates:,} slates hold {table.count():,} shown items, each now a row.")

    context = dict(schema.context)
    if description.ordered_lists:
        context["position"] = Expression((f"least(place + 1, {POSITIONS})::VARCHAR",))
    request = schema.request or Expression(("rowid",))
    return replace(schema.with_computed_outcomes(), request=request, context=context)


def list_of(table: InputTable, name: str) -> str:
    """Return SQL for a column's lists of text, such as `[a, b]`, `{a,b}`, `a|b` or `a b`."""
    text = table.text(name)
    inner = _WITHOUT_BRACKETS.replace("{}", text)
    separator = _separator(table, name)
    if separator:
        parts = f"string_split({inner}, '{separator}')"
        if separator == ",":  # A cast also understands a comma inside quotes.
            parts = f"coalesce(try_cast('[' || {inner} || ']' AS VARCHAR[]), {parts})"
    else:  # A quoted id may hold a space.
        parts = rf"""regexp_extract_all({inner}, '"[^"]*"|''[^'']*''|\S+')"""
    unquoted = _WITHOUT_QUOTES.replace("{}", "x")
    cleaned = f"list_transform({parts}, lambda x: coalesce({unquoted}, ''))"
    empty = f"{is_missing_value(text)} OR {inner} = ''"
    return f"(CASE WHEN {empty} THEN []::VARCHAR[] ELSE {cleaned} END)"


def is_list(table: InputTable, name: str) -> bool:
    """Whether a column holds only lists in brackets, apart from missing values."""
    text = table.text(name)
    given = f"NOT {is_missing_value(text)}"
    other = rf"NOT regexp_full_match({text}, '(?s)\[.*\]|\{{[^:]*\}}')"
    return table.has_row(given) and not table.has_row(f"{given} AND {other}")


def has_labelled_items(table: InputTable, name: str) -> bool:
    """Whether every item carries its label, as in MIND's `N123-0 N456-1`."""
    return not table.has_row(rf"NOT regexp_full_match({table.text(name)}, '(\S+-[01]\s*)*')")


def _separator(table: InputTable, name: str) -> str | None:
    """Return the mark between the entries of a column's lists, or None if that is a space."""
    if name in table.typed_lists:
        return ","
    marks = "," if is_list(table, name) else ",|;"  # In brackets, the others belong to the ids.
    tests = ", ".join(f"bool_or(contains({table.text(name)}, '{mark}'))" for mark in marks)
    (are_present,) = table.query(f"SELECT {tests} FROM body")
    return next(compress(marks, are_present), None)


def _response_columns(behaviours: Mapping[str, Value]) -> dict[str, str]:
    """Return the name of each behaviour's column."""
    for name, behaviour in behaviours.items():
        parts = behaviour.parts if isinstance(behaviour, Expression) else (behaviour,)
        bare_columns = [(Column(behaviour.name, kind),) for kind in (LABEL, LABEL.or_else("false"))]
        if parts not in bare_columns:
            raise InputError(
                f"behaviours.{name}: among slates, a behaviour is the name of a column that lists "
                "the items that got it, or their labels. It cannot be a condition."
            )
    return {name: behaviour.name for name, behaviour in behaviours.items()}


def _parse_lists(table: InputTable, shown: str, others: list[str]) -> dict[str, str]:
    """Create the table `lists`, and return the name that it gives each of these columns."""
    aliases = {name: f"list{number}" for number, name in enumerate(others)} | {shown: "items"}
    parsed = ", ".join(f"{list_of(table, name)} AS {alias}" for name, alias in aliases.items())
    written = f"{table.text(shown)} AS written"
    table.query(f"CREATE TABLE lists AS SELECT rowid AS id, {parsed}, {written} FROM body")
    return aliases


def _where(condition: str) -> str:
    """Return SQL that picks the rows of `body` whose lists meet a condition."""
    return f"rowid IN (SELECT id FROM lists WHERE {condition})"


def _all(values: str, condition: str) -> str:
    """Return SQL for whether a condition holds for every entry `x` of a list."""
    return f"coalesce(list_bool_and(list_transform({values}, lambda x: {condition})), true)"


def _check_items(table: InputTable, name: str) -> None:
    is_text = "contains(written, '''' || x || '''') OR contains(written, '\"' || x || '\"')"
    if name in table.typed_lists:
        is_text = "true"
    is_id = f"{ID.of('x')} NOTNULL AND (x NOT IN {NULL_WORDS} OR {is_text})"
    is_flat = "NOT (prefix(x, '[') OR prefix(x, '{'))"
    faults = {
        f"len(items) > {MAX_LENGTH}": f"A slate may list at most {MAX_LENGTH:,} items.",
        "list_contains(items, '...')": "The list was cut short with dots. Save the log as Parquet.",
        f"NOT {_all('items', is_id)}": f"Each of its items must be {ID.expected}.",
        f"NOT {_all('items', is_flat)}": "Its items must be ids, not lists or records.",
    }
    for wrong, hint in faults.items():
        table.reject_first(name, _where(wrong), hint)
    ((total,),) = table.query("SELECT coalesce(sum(len(items)), 0) FROM lists")
    if total > MAX_ROWS:
        raise InputError(
            f"the slates of {table.origin} hold {total:,} items, and the limit is {MAX_ROWS:,}. "
            "Keep fewer with `filter`."
        )


def _labels(table: InputTable, name: str, values: str, lenient: bool, notes: list[str]) -> str:
    """Return SQL for a list of booleans, given a list of labels or one of the responding items."""
    label = (LABEL.or_else("false") if lenient else LABEL).of("x")
    ((rows, aligned, only_labels, listed, stray),) = table.query(
        f"SELECT count(*) FILTER (len({values}) > 0), "
        f"count(*) FILTER (len({values}) = len(items)), "
        f"bool_and({_all(values, label + ' NOTNULL')}), sum(len({values})), "
        f"sum(len(list_filter({values}, lambda x: NOT list_contains(items, x)))) "
        "FROM lists WHERE len(items) > 0"
    )
    if only_labels and aligned > rows / 2:
        hint = "A list of labels must have one for each item shown."
        allowed = "len(items), 0" if lenient else "len(items)"
        table.reject_first(name, _where(f"len({values}) NOT IN ({allowed})"), hint)
        return f"list_transform(list_resize({values}, len(items), ''), lambda x: {label})"
    if listed and stray > listed / 2:
        hint = "It must list some of the items shown, or hold a 0 or 1 for each of them."
        table.reject_first(name, _where(f"NOT list_has_all(items, {values})"), hint)
    if stray:
        notes.append(f"{stray:,} of the items in {name} are not in their slate, and are ignored.")
    return f"list_transform(items, lambda x: list_contains({values}, x))"


def _amounts(
    table: InputTable,
    amounts: Mapping[str, Value],
    listed: Mapping[str, str],
    labels: Mapping[str, str],
    primary: str | None,
) -> list[str]:
    """Return SQL for each amount's list of numbers. `listed` are the columns that hold lists."""
    credited = next(iter(labels.values())) if len(labels) == 1 else labels.get(primary or "")
    numbers = []
    for name, amount in amounts.items():
        if any(column.name in listed for column in _columns(amount)):
            numbers.append(_listed_amounts(table, amount, listed))
        elif credited:
            numbers.append(_shared_amounts(table, amount, credited))
        else:
            raise InputError(
                f"amounts.{name} has one number for a slate, which goes to the items with the "
                "primary behaviour. Name that behaviour as `primary`."
            )
    return numbers


def _columns(amount: Value) -> list[Column]:
    return amount.columns if isinstance(amount, Expression) else [amount]


def _has_one_for_each_item(table: InputTable, name: str, values: str) -> bool:
    """Whether a column holds lists. `5,7` is a list only if it is as long as its slate."""
    aligned = f"avg((len({values}) = len(items))::INT) > 0.9 AND max(len({values})) > 1"
    found = table.query(f"SELECT {aligned} FROM lists WHERE len({values}) > 0")
    return is_list(table, name) or bool(found[0][0])


def _listed_amounts(table: InputTable, amount: Value, listed: Mapping[str, str]) -> str:
    """Compute an amount for each item. A column with one number applies to them all."""
    assert isinstance(amount, Expression)
    parts: list[str | Column] = []
    for part in amount.parts:
        if isinstance(part, Column) and part.name in listed:
            parts.append(part.kind.of(f"coalesce({listed[part.name]}[i], '')"))
        else:
            parts.append(part)
    number = table.value(Expression(tuple(parts)))
    numbers = f"list_transform(range(1, len(items) + 1), lambda i: {number})"
    used = [column.name for column in amount.columns if column.name in listed]
    wrong = [f"len({listed[name]}) NOT IN (len(items), 0)" for name in used]
    wrong.append(f"list_count({numbers}) < len(items)")
    rows = (
        f"rowid IN (SELECT id FROM body JOIN lists ON body.rowid = id WHERE {' OR '.join(wrong)})"
    )
    table.reject_first(used[0], rows, "It must give a number of 0 or more for each item.")
    return numbers


def _shared_amounts(table: InputTable, amount: Value, credited: str) -> str:
    """Share a slate's one amount equally among the items that got the primary behaviour."""
    table.check(amount, _where(f"list_bool_or({credited})"))
    share = f"coalesce({table.value(amount)} / list_sum(({credited})::INT[]), 0)"
    return f"list_transform({credited}, lambda y: CASE WHEN y THEN {share} ELSE 0 END)"
