"""Inferring which columns of a custom log are behaviours, and how its times are written."""

import re
from collections.abc import Sequence
from dataclasses import replace

from kuaisim.core.errors import InputError
from kuaisim.data.behaviours import check_count
from kuaisim.data.files.kinds import LABEL, MISSING, TIME, Kind, time_in
from kuaisim.data.files.table import Column, InputTable
from kuaisim.data.readers.events import impression_among
from kuaisim.data.readers.rows import DAY_MS, RowSchema

_CLOCKS = (" %H:%M:%S", " %H:%M", "", " %I:%M:%S %p", " %I:%M %p", " %H:%M:%S.%f")
_DIGITS = [["%Y%m%d" + clock] for clock in ("", "%H", "%H%M", "%H%M%S")]
_DATES = (
    ("%d/%m/%y", "%d/%m/%Y", "%d-%m-%y", "%d-%m-%Y", "%d.%m.%y", "%d.%m.%Y"),
    ("%m/%d/%y", "%m/%d/%Y", "%m-%d-%y", "%m-%d-%Y", "%m.%d.%y", "%m.%d.%Y"),
    ("%y/%m/%d", "%y-%m-%d"),
)
_ORDERS = [[date + clock for date in dates for clock in _CLOCKS] for dates in _DATES]
_TIME = replace(TIME, expected=f"{TIME.expected}, unless a YAML description gives `time_format`")
_1980, _1990, _2040 = 315_532_800_000, 631_152_000_000, 2_208_988_800_000
_COMPACT_DATES = {
    6: ("%y%m%d", "%d%m%y", "%m%d%y"),
    7: ("%d%m%Y", "%m%d%Y"),  # A number loses its leading zero.
    8: ("%y%m%d%H", "%d%m%Y", "%m%d%Y"),
    10: ("%y%m%d%H%M",),
    12: ("%y%m%d%H%M%S",),
}
_EVENT_COLUMNS = ("event", "action", "behaviour", "behavior", "interaction", "activity")
_ACTION_WORDS = "click|purchase|buy|cart|like|play|order|transaction|convers|select"
_RESPONSE_WORDS = (
    f"{_ACTION_WORDS}|label|target|response|reward|outcome|feedback|positive|relevan|^y$|"
    "watch|view|finish|complete|follow|share|forward|comment|favou?rite|skip|hate"
)


def infer_behaviours(
    table: InputTable,
    names: Sequence[str],
    named: Sequence[str],
    schema: RowSchema,
    notes: list[str],
) -> list[str]:
    """Choose the behaviours among `names`. Those that the description has `named` always count."""
    labels = label_columns(table, [it for it in names if it in named or it not in table.partitions])
    has_actions = any(it in named or re.search(_RESPONSE_WORDS, it) for it in labels)
    if not has_actions and (name := event_column(table, names)):
        raise InputError(
            f"the rows of {table.origin} are events, whose kind is in {name}. Name the behaviours "
            f"in a YAML description, as in `behaviours: {{click: {name} == click}}`."
        )
    found, excluded = _responses(table, labels, named, schema)
    if not found:
        raise InputError(
            f"{table.origin} has no column of zeros and ones that shows a behaviour. "
            + "".join(f"{reason} " for reason in excluded)
            + "Derive one in a YAML description, as in `behaviours: {like: rating >= 4}`, or say "
            "`rows: positives` for a log of positives only, such as purchases."
        )
    check_count(len(found))
    notes.append(f"The behaviours are the columns of zeros and ones: {', '.join(sorted(found))}.")
    notes += excluded
    if unused := [name for name in names if name not in labels]:
        notes.append(f"These columns hold other values, and are not used: {', '.join(unused)}.")
    return found


def event_column(table: InputTable, names: Sequence[str]) -> str | None:
    """Find a column that is named as a kind of event, and holds impressions and actions."""
    for name in names:
        if {*name.split("_")} & {*_EVENT_COLUMNS} or name.startswith("event") or name == "type":
            found = table.query(f"SELECT DISTINCT lower({table.text(name)}) FROM body LIMIT 100")
            shown = impression_among(values := [value for (value,) in found])
            if shown and any(re.search(_ACTION_WORDS, it) for it in values if it != shown):
                return name
    return None


def _responses(
    table: InputTable, labels: Sequence[str], named: Sequence[str], schema: RowSchema
) -> tuple[list[str], list[str]]:
    """Keep the 0/1 columns that respond to what is shown, and say why the others do not."""
    user = table.value(schema.user)
    # With each kind of group: in how many the column would have to vary by chance.
    groups = {"a user": (user, 5), "an item": (table.value(schema.item), 10)}
    if schema.time:
        groups["a user's day"] = (f"{user}, {table.value(schema.time)} // {DAY_MS}", 20)
    evidence = {
        name: {what: _constancy(table, name, key) for what, (key, _) in groups.items()}
        for name in labels
    }
    # Beside a column that does vary within a user, even a small log is evidence enough.
    if any(found["a user"] is None for found in evidence.values()):
        groups["a user"] = (user, 0)
    kept, reasons = [], []
    # If clicks are always 1, the log has positives only, which a later check explains.
    others = (it for it in labels if not re.search(_ACTION_WORDS, it))
    always = [it for it in others if not table.count(f"NOT {LABEL.of(table.text(it))}")]
    for name, found in evidence.items():
        within = [what for what, it in found.items() if it is not None and it > groups[what][1]]
        is_always = name in always and len(always) < len(labels)
        if name in named or not (within or is_always):
            kept.append(name)
        else:
            cause = f"never varies within {within[0]}" if within else "is 1 in every row"
            reasons.append(f"{name} {cause}, so it is not taken as a behaviour.")
    return kept, reasons


def _constancy(table: InputTable, name: str, key: str) -> float | None:
    """Count the groups in which a label would vary by chance. Return None if it varies in one."""
    ((varied, expected, of_both_kinds),) = table.query(
        f"WITH groups AS (SELECT count(x) AS n, count(*) FILTER (x) AS ones FROM (SELECT *, "
        f"{LABEL.of(table.text(name))} AS x FROM body) GROUP BY {key}) "
        "SELECT bool_or(ones > 0 AND ones < n), sum(1 - p ** n - (1 - p) ** n), "
        "bool_or(ones = 0) AND bool_or(ones = n) "
        "FROM groups, (SELECT sum(ones) / sum(n) AS p FROM groups) WHERE n > 1"
    )
    return None if varied else float(expected) if of_both_kinds else 0.0


def label_columns(table: InputTable, names: Sequence[str]) -> list[str]:
    """Find the columns of zeros and ones. A few other values are taken to be mistakes."""
    labels = []
    for name in names:
        value = table.text(name)
        ((good, others, distinct),) = table.query(
            "SELECT coalesce(sum(n) FILTER (known), 0), coalesce(sum(n) FILTER (NOT known), 0), "
            f"count(*) FILTER (NOT known) FROM (SELECT {LABEL.of(value)} IS NOT NULL AS known, "
            f"count(*) AS n FROM body WHERE NOT {MISSING.replace('{}', value)} GROUP BY {value})"
        )
        if good > others and distinct <= 3 and others <= max(1, good / 20):
            labels.append(name)
    return labels


def time_column(
    table: InputTable,
    name: str,
    stated: str | None,
    notes: list[str],
    preferred: Kind | None = None,
) -> Column:
    """Return the time column, in the one format that fits every value, or else in `preferred`."""
    column = Column(name, time_in([stated]) if stated else _time_kind(table, name, preferred))
    time = table.value(column)
    ((first, middle, last),) = table.query(
        f"SELECT min(t), approx_quantile(t, 0.5), max(t) FROM (SELECT {time} AS t FROM body)"
    )
    if first is not None and 25_000 < first / 1000 <= last / 1000 < 60_000:
        hint = (
            "That looks like a spreadsheet's day number. Format the column as a date, and save it."
        )
        table.reject_first(name, "true", hint)
    if first is not None and first < _1980 and middle > _1990:
        hint = "That is decades before the other rows. Correct it, or see if the file was cut off."
        table.reject_first(name, f"{time} < {_1980}", hint)
    if first is not None and column.kind == _TIME:
        _refuse_compact_dates(table, name, is_plausible=_1990 < middle < _2040)
        if last < _1980:
            notes.append(
                f"{name} is read as Unix time, which puts every row before 1980. If it counts "
                "something else, give `time_format`, or `timestamp: null` with `file_order: true`."
            )
    return column


def _refuse_compact_dates(table: InputTable, name: str, is_plausible: bool) -> None:
    """Refuse numbers such as 24030109, if all are dates that Unix times would not be by chance."""
    value = table.text(name)
    ((width, distinct),) = table.query(
        f"SELECT max(length(split_part({value}, '.', 1))), approx_count_distinct({value}) FROM body"
    )
    if is_plausible and distinct < 30:
        return
    padded = f"lpad(split_part({value}, '.', 1), {width + width % 2}, '0')"
    for form in _COMPACT_DATES.get(width, ()):
        if not table.query(f"FROM body WHERE {time_in([form]).of(padded)} ISNULL LIMIT 1"):
            hint = (
                f"That looks like a date. Give `time_format` in a YAML description, as in '{form}'."
            )
            table.reject_first(name, "true", hint)


def _time_kind(table: InputTable, name: str, preferred: Kind | None) -> Kind:
    value = table.text(name)
    rows = f"FROM body WHERE {value} <> ''"
    first = next((text for (text,) in table.query(f"SELECT {value} {rows} LIMIT 1")), "")

    def matching_kinds(families: list[list[str]]) -> list[Kind]:
        kinds = map(time_in, families)
        return [
            kind for kind in kinds if not table.query(f"{rows} AND {kind.of(value)} ISNULL LIMIT 1")
        ]

    if re.fullmatch(r"(19|20)(\d\d){3,6}(\.0+)?", first):
        return next(iter(matching_kinds(_DIGITS)), _TIME)
    if not re.match(r"\d\d?[-/.]\d\d?[-/.]", first):
        return _TIME
    kinds = matching_kinds(_ORDERS)
    if preferred and preferred in kinds:
        return preferred
    if len(kinds) != 1:
        cause = (
            "Its day, month and year can be read in two orders"
            if kinds
            else "No one format reads all rows"
        )
        hint = "Give `time_format` in a YAML description, as in '%d/%m/%Y %H:%M'."
        table.reject_first(name, f"{value} <> ''", f"{cause}. {hint}")
    return kinds[0]
