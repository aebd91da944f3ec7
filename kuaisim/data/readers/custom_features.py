"""A user's own table of features, as categories."""

import pandas as pd

from kuaisim.core.errors import InputError
from kuaisim.data.files.kinds import CATEGORY, NUMBER, Kind
from kuaisim.data.files.table import InputTable, MissingColumnError, open_table
from kuaisim.data.readers.features import BINS, binned, features_of
from kuaisim.data.readers.schema import FeatureTable

MAX_FEATURES = 100
_MISSING = "('', 'na', 'n/a', 'nan', 'null', 'none', '-')"
"""How people leave a number out."""
_MEASURE = Kind(
    f"CASE WHEN regexp_matches({{}}, '[0-9]') THEN {NUMBER.sql} ELSE 'NaN' END",
    f"{NUMBER.expected}, or nothing. If the column holds categories, put `code` in its name",
)


def read_custom_features(
    given: FeatureTable | None, key: str, ids: pd.Index, notes: list[str]
) -> pd.DataFrame:
    """Indexed by those of the log's `ids` that it has."""
    if given is None:
        return pd.DataFrame()
    key = given.id or key
    required = [key, *(given.columns or ()), *given.lists]
    try:
        with open_table([given.file], required, () if given.columns else None) as table:
            names = sorted(name for name in table.names if name != key)
            if len(names) > MAX_FEATURES:
                raise InputError(
                    f"{table.origin} has {len(names)} features, and the limit is {MAX_FEATURES}. "
                    "Choose some under its `columns` in a YAML description."
                )
            numeric = [n for n in names if n not in given.lists and _is_measure(table, n)]
            kinds = {name: _MEASURE if name in numeric else CATEGORY for name in names}
            features, origin = features_of(table, table.ids(key), kinds, ids), table.origin
    except MissingColumnError as error:
        raise InputError(
            f"{error} Rename it, or give the table an `id` in a YAML description."
        ) from None
    if not len(features):
        raise InputError(
            f"no {key} of {origin} is in the log, whose first is {ids.astype(str)[0]!r}. "
            "Write the ids alike in both."
        )

    for name in names:
        cells = features[name]
        if name in numeric and (gaps := cells.isna().sum()):
            notes.append(f"{name} has no number in {gaps:,} row(s) of {origin}, and is left empty.")
        features[name] = binned(cells) if name in numeric else _split(cells, given.lists.get(name))
    unique = [] if given.columns else [name for name in names if _is_a_name(features[name])]
    if unique:
        notes.append(
            f"These differ in most rows of {origin}, and are not used: {', '.join(unique)}."
        )
    return features.drop(columns=unique).set_axis(features.index.astype(ids.dtype))


def _is_measure(table: InputTable, name: str) -> bool:
    """Many values, most of them numbers, unless they are named as ids or codes."""
    cell = table.cell(name)
    numeral = (
        rf"{NUMBER.of(cell)} NOTNULL OR regexp_full_match({cell}, '-?\d+(\D\d{{3}})+([.,]\d+)?')"
    )
    ((values, numbers),) = table.ask(
        f"SELECT count(DISTINCT {cell}), count(DISTINCT {cell}) FILTER ({numeral}) "
        f"FROM body WHERE lower({cell}) NOT IN {_MISSING}"
    )
    return bool(numbers > max(BINS, 0.8 * values)) and not {"id", "code"} & {*name.split("_")}


def _split(cells: pd.Series, separator: str | None) -> pd.Series:
    cells = cells.astype("string")
    if separator is None and cells.dropna().str.fullmatch(r"\[.*\]").all():
        return cells.str.findall(r"[^][,'\"\s](?:[^][,'\"]*[^][,'\"\s])?")
    parts = cells.str.split(separator or "|", regex=False)
    return parts.map(lambda cell: [*filter(None, map(str.strip, cell))], na_action="ignore")


def _is_a_name(cells: pd.Series) -> bool:
    values = cells.explode().dropna()
    return values.nunique() > max(BINS, len(values) / 2)
