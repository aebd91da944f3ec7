"""Logs of slates, in which a row lists the items that were shown, and those that got a response."""

from collections.abc import Mapping
from dataclasses import replace

from kuaisim.core.errors import InputError
from kuaisim.data.custom.description import Description
from kuaisim.data.files.kinds import ID, LABEL, MISSING, NULL_WORDS
from kuaisim.data.files.table import Column, Expression, InputTable, Value
from kuaisim.data.readers.rows import MAX_ROWS, RowSchema

MAX_LENGTH = 4096
_INNER = r"trim(CASE WHEN regexp_full_match({}, '(?s)[\[{(].*[\]})]') THEN {}[2:-2] ELSE {} END)"
_PLAIN = r"""regexp_replace(trim({}, e' \t\n"\''), '^(-?\d+)\.0?$', '\1')"""


def list_of(table: InputTable, name: str) -> str:
    """Return SQL for a column's lists of text, such as `[a, b]`, `{a,b}`, `a|b` or `a b`."""
    text = table.text(name)
    inner = _INNER.replace("{}", text)
    marks = "," if is_list(table, name) else ",|;"  # In brackets, the others belong to the ids.
    tests = ", ".join(f"bool_or(contains({text}, '{it}'))" for it in marks)
    present = zip(marks, table.query(f"SELECT {tests} FROM body")[0], strict=True)
    separator = (
        "," if name in table.typed_lists else next((it for it, found in present if found), None)
    )
    if separator:
        parts = f"string_split({inner}, '{separator}')"
        if separator == ",":  # A cast also understands a comma inside quotes.
            parts = f"coalesce(try_cast('[' || {inner} || ']' AS VARCHAR[]), {parts})"
    else:  # A quoted id may hold a space.
        parts = rf"""regexp_extract_all({inner}, '"[^"]*"|''[^'']*''|\S+')"""
    cleaned = f"list_transform({parts}, lambda x: coalesce({_PLAIN.replace('{}', 'x')}, ''))"
    empty = f"{MISSING.replace('{}', text)} OR {inner} = ''"
    return f"(CASE WHEN {empty} THEN []::VARCHAR[] ELSE {cleaned} END)"


def is_list(table: InputTable, name: str) -> bool:
    """Whether a column holds only lists in brackets, apart from missing values."""
    text = table.text(name)
    given = f"FROM body WHERE NOT {MISSING.replace('{}', text)}"
    other = rf"NOT regexp_full_match({text}, '(?s)\[.*\]|\{{[^:]*\}}')"
    return bool(table.query(f"{given} LIMIT 1")) and not table.query(f"{given} AND {other} LIMIT 1")


def has_labelled_items(table: InputTable, name: str) -> bool:
    """Whether every item carries its label, as in MIND's `N123-0 N456-1`."""
    pattern = r"'(\S+-[01]\s*)*'"
    return not table.query(
        f"FROM body WHERE NOT regexp_full_match({table.text(name)}, {pattern}) LIMIT 1"
    )


def explode_slates(
    table: InputTable, schema: RowSchema, spec: Description, notes: list[str]
) -> RowSchema:
    """Leave a row for each item shown. A row of the files becomes a request."""
    shown, sources = schema.item.name, _list_columns(schema.behaviours)
    operands = [it.name for amount in schema.amounts.values() for it in _columns(amount)]
    names = dict.fromkeys([shown, *sources.values(), *operands])
    lists = {name: f"l{number}" for number, name in enumerate(names)}
    parsed = ", ".join(f"{list_of(table, name)} AS {it}" for name, it in lists.items())
    written = f"{table.text(shown)} AS written"
    table.query(f"CREATE TABLE lists AS SELECT rowid AS id, {parsed}, {written} FROM body")
    _check_items(table, shown)
    table.drop("empty slates", _where("len(l0) = 0"))

    is_labelled = shown in sources.values()
    if is_labelled and not has_labelled_items(table, shown):
        raise InputError(
            f"{shown} lists the items shown. Name the column of those that got a response, as in "
            "`behaviours: {click: clicked_ids}`."
        )
    labels = [
        "list_transform(l0, lambda x: suffix(x, '-1'))"
        if column == shown
        else _labels(table, column, lists[column], spec.empty_as_zero, notes)
        for column in sources.values()
    ]
    by_name, amounts = dict(zip(sources, labels, strict=True)), []
    listed = {it: lists[it] for it in operands if _has_one_for_each_item(table, it, lists[it])}
    for name, amount in schema.amounts.items():
        if any(it.name in listed for it in _columns(amount)):
            amounts.append(_listed_amounts(table, amount, listed))
        elif credited := by_name.get(spec.primary or "") or (len(labels) == 1 and labels[0]):
            amounts.append(_shared_amounts(table, amount, credited))
        else:
            raise InputError(
                f"amounts.{name} has one number for a slate, which goes to the items with the "
                "primary behaviour. Name that behaviour as `primary`."
            )
    outcomes = {f"b{n}": it for n, it in enumerate(labels)}
    outcomes |= {f"a{n}": it for n, it in enumerate(amounts)}
    items = "list_transform(l0, lambda x: x[:-3])" if is_labelled else "l0"
    emptied = "".join(f", '' AS {table.text(name)}" for name in {*sources.values()} - {shown})
    slates = table.count()
    table.reshape(
        f"SELECT * REPLACE (ordinal * {MAX_LENGTH} + place AS ordinal, hash(content, place) AS "
        f"content) FROM (SELECT body.* REPLACE (unnest({items}) AS {table.text(shown)}{emptied}), "
        f"unnest(range(len(l0))) AS place, "
        + ", ".join(f"unnest({it}) AS {name}" for name, it in outcomes.items())
        + " FROM body JOIN lists ON body.rowid = id)"
    )
    notes.append(f"The {slates:,} slates hold {table.count():,} shown items, each now a row.")
    position = (
        {"position": Expression(("least(place + 1, 50)::VARCHAR",))} if spec.ordered_lists else {}
    )
    return replace(
        schema,
        behaviours={name: Expression((f"b{n}",)) for n, name in enumerate(schema.behaviours)},
        amounts={name: Expression((f"a{n}",)) for n, name in enumerate(schema.amounts)},
        request=schema.request or Expression(("rowid",)),
        context={**schema.context, **position},
    )


def _list_columns(behaviours: Mapping[str, Value]) -> dict[str, str]:
    for name, rule in behaviours.items():
        parts = rule.parts if isinstance(rule, Expression) else (rule,)
        if len(parts) > 1 or getattr(parts[0], "kind", LABEL).expected != LABEL.expected:
            raise InputError(
                f"behaviours.{name}: among slates, a behaviour is the name of a column that lists "
                "the items that got it, or their labels. It cannot be a rule."
            )
    return {name: rule.name for name, rule in behaviours.items()}


def _where(condition: str) -> str:
    return f"rowid IN (SELECT id FROM lists WHERE {condition})"


def _all(values: str, condition: str) -> str:
    return f"coalesce(list_bool_and(list_transform({values}, lambda x: {condition})), true)"


def _check_items(table: InputTable, name: str) -> None:
    is_text = "contains(written, '''' || x || '''') OR contains(written, '\"' || x || '\"')"
    if name in table.typed_lists:
        is_text = "true"
    is_id = f"{ID.of('x')} NOTNULL AND (x NOT IN {NULL_WORDS} OR {is_text})"
    is_flat = "NOT (prefix(x, '[') OR prefix(x, '{'))"
    for wrong, hint in {
        f"len(l0) > {MAX_LENGTH}": f"A slate may list at most {MAX_LENGTH:,} items.",
        "list_contains(l0, '...')": "The list was cut short with dots. Save the log as Parquet.",
        f"NOT {_all('l0', is_id)}": f"Each of its items must be {ID.expected}.",
        f"NOT {_all('l0', is_flat)}": "Its items must be ids, not lists or records.",
    }.items():
        table.reject_first(name, _where(wrong), hint)
    if (items := table.query("SELECT sum(len(l0)) FROM lists")[0][0] or 0) > MAX_ROWS:
        raise InputError(
            f"the slates of {table.origin} hold {items:,} items, and the limit is {MAX_ROWS:,}. "
            "Keep fewer with `filter`."
        )


def _labels(table: InputTable, name: str, values: str, lenient: bool, notes: list[str]) -> str:
    """Return SQL for a list of booleans, given a list of labels or one of the responding items."""
    label = (LABEL.or_else("false") if lenient else LABEL).of("x")
    ((rows, aligned, only_labels, listed, stray),) = table.query(
        f"SELECT count(*) FILTER (len({values}) > 0), count(*) FILTER (len({values}) = len(l0)), "
        f"bool_and({_all(values, label + ' NOTNULL')}), sum(len({values})), "
        f"sum(len(list_filter({values}, lambda x: NOT list_contains(l0, x)))) "
        "FROM lists WHERE len(l0) > 0"
    )
    if only_labels and aligned > rows / 2:
        hint = "A list of labels must have one for each item shown."
        allowed = "len(l0), 0" if lenient else "len(l0)"
        table.reject_first(name, _where(f"len({values}) NOT IN ({allowed})"), hint)
        return f"list_transform(list_resize({values}, len(l0), ''), lambda x: {label})"
    if listed and stray > listed / 2:
        hint = "It must list some of the items shown, or hold a 0 or 1 for each of them."
        table.reject_first(name, _where(f"NOT list_has_all(l0, {values})"), hint)
    if stray:
        notes.append(f"{stray:,} of the items in {name} are not in their slate, and are ignored.")
    return f"list_transform(l0, lambda x: list_contains({values}, x))"


def _columns(amount: Value) -> list[Column]:
    return amount.columns if isinstance(amount, Expression) else [amount]


def _has_one_for_each_item(table: InputTable, name: str, values: str) -> bool:
    """Whether a column holds lists. `5,7` is a list only if it is as long as its slate."""
    aligned = f"avg((len({values}) = len(l0))::INT) > 0.9 AND max(len({values})) > 1"
    found = table.query(f"SELECT {aligned} FROM lists WHERE len({values}) > 0")
    return is_list(table, name) or bool(found[0][0])


def _listed_amounts(table: InputTable, amount: Value, listed: Mapping[str, str]) -> str:
    """Compute an amount for each item. A column with one number applies to them all."""
    assert isinstance(amount, Expression)
    parts = (
        it.kind.of(f"coalesce({listed[it.name]}[i], '')")
        if isinstance(it, Column) and it.name in listed
        else it
        for it in amount.parts
    )
    numbers = (
        f"list_transform(range(1, len(l0) + 1), lambda i: {table.value(Expression(tuple(parts)))})"
    )
    used = [it.name for it in amount.columns if it.name in listed]
    wrong = [f"len({listed[it]}) NOT IN (len(l0), 0)" for it in used]
    wrong.append(f"list_count({numbers}) < len(l0)")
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
