"""Reading a custom table of user or item features as categories, and the items' titles as text.

A column of numbers is cut into bins, and a column of lists gives several categories at once.
"""

from collections.abc import Collection
from typing import NamedTuple

import pandas as pd

from kuaisim.core.errors import InputError
from kuaisim.data.custom.description import FeatureTable
from kuaisim.data.files.kinds import CATEGORY, NUMBER, WORDS_FOR_NULL, Kind, is_missing_value
from kuaisim.data.files.sources import Source
from kuaisim.data.files.table import InputTable, open_table
from kuaisim.data.guessing.vocabulary import TITLES
from kuaisim.data.items import ItemLayout
from kuaisim.data.readers.features import BINS, bin_starts, features_of, in_bins, quantile_bins

ID_HINT = "Rename it, or give the table an `id` in a YAML description."
MAX_FEATURES = 100
MAX_TITLE_LENGTH = 200
"""A longer title is cut, because a description can run to pages and every policy stores it."""
_MISSING_WORDS = ", ".join(f"'{word.lower()}'" for word in ("", "-", "NA", *WORDS_FOR_NULL))
_GROUPED = r"-?\d+(\D\d{3})+([.,]\d+)?"
"""Matches a number with thousands separators."""
_REAL = (
    r"""(np\.float\d+\()?["'']?([-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|nan|NULL|\.\.\.)["'']?\)?"""
)
_REALS = rf"\s*{_REAL}([][\s,;|]+{_REAL})+\s*"
# The brackets must match, because `(0.5, 1.0]` names a range.
_VECTOR = rf"{_REALS}|\[+{_REALS}\]+|\({_REALS}\)|\{{{_REALS}\}}"
_FRACTION = r"\.\d*[1-9]|\d[eE]-"
_FEW_FRACTIONS = 20
_VECTOR_HINT = (
    "Give items' embeddings as `item_vectors`, or list the table's other features under `columns`."
)
_NUMERIC = Kind(
    f"CASE WHEN regexp_matches({{}}, '[0-9]') THEN {NUMBER.sql} ELSE 'NaN' END",
    f"{NUMBER.expected}, or nothing. If the column holds categories, put `code` in its name",
)


class Features(NamedTuple):
    """A table of categories by id, with the `lists` and the `bins` of an `ItemLayout`."""

    table: pd.DataFrame
    lists: dict[str, str]
    bins: dict[str, list[float]]


def read_custom_features(
    given: FeatureTable | None,
    key: str,
    ids: pd.Index,
    notes: list[str],
    used: Collection[str] = (),
    skipped: Collection[str] = (),
) -> Features:
    """Return the features of the log's `ids`. `key` is the log's name for their column.

    The notes do not call the columns `used` unused, even if they are no features. The columns
    `skipped` are not read.
    """
    if given is None:
        return Features(pd.DataFrame(), {}, {})
    key = given.id or key
    required = [key, *(given.columns or ()), *given.lists]
    optional = () if given.columns else None
    with open_table([given.file], required, optional, missing_hint=ID_HINT) as table:
        names = sorted(name for name in table.names if name != key and name not in skipped)
        if len(names) > MAX_FEATURES:
            raise InputError(
                f"{table.origin} has {len(names)} features, and the limit is {MAX_FEATURES}. "
                "Choose some under its `columns` in a YAML description."
            )
        lists = dict.fromkeys(table.spaced_lists, " ") | given.lists
        numeric = [name for name in names if name not in lists and _is_numeric(table, name)]
        for name in names:
            if name not in numeric:
                check_no_vectors(table, name, _VECTOR_HINT)
        kinds = {name: _NUMERIC if name in numeric else CATEGORY for name in names}
        features = features_of(table, table.ids(key), kinds, ids)
        origin = table.origin
    if not len(features):
        raise InputError(
            f"no {key} of {origin} is in the log, whose first is {ids.astype(str)[0]!r}. "
            "Write the ids alike in both."
        )

    bins = {name: bin_starts(features[name]) for name in numeric}
    for name in names:
        column = features[name]
        if name not in numeric:
            features[name] = _split(column, lists.get(name))
            continue
        features[name] = quantile_bins(column)
        gaps = column.isna().sum()
        if gaps:
            notes.append(f"{name} has no number in {gaps:,} row(s) of {origin}, and is left empty.")
    unique = [] if given.columns else [name for name in names if _is_mostly_unique(features[name])]
    unused = [name for name in unique if _joined(name) not in map(_joined, used)]
    if unused:
        notes.append(
            f"These differ in most rows of {origin}, and are not used: {', '.join(unused)}."
        )
    features = features.drop(columns=unique).set_axis(features.index.astype(ids.dtype))
    return Features(features, lists, bins)


def read_features_like(
    source: Source, key: str, columns: Collection[str], layout: ItemLayout
) -> pd.DataFrame:
    """Read these features of every item in a table, as those of the log's items were read."""
    hint = "New items need the columns of the log's items. Those may be empty."
    with open_table([source], [key, *columns], missing_hint=hint) as table:
        kinds = {name: _NUMERIC if name in layout.bins else CATEGORY for name in columns}
        features = features_of(table, table.ids(key), kinds, None)
        lists = dict.fromkeys(table.spaced_lists, " ") | layout.lists
        lists |= dict.fromkeys(table.typed_lists, "")
    for name in columns:
        if name in layout.bins:
            features[name] = in_bins(features[name], layout.bins[name])
        else:
            features[name] = _split(features[name], lists.get(name) or None)
    return features


def read_titles(
    given: FeatureTable | None, key: str, ids: pd.Index | None, notes: list[str]
) -> pd.Series | None:
    """Return the titles of those `ids` that have one, named after their column, or else None.

    The table is opened apart from the features, so that looking for titles cannot change a fit.
    Without `ids`, every item's title is read.
    """
    if given is None:
        return None
    key = given.id or key
    try:
        with open_table([given.file], [key, *(given.columns or ()), *given.lists], TITLES) as table:
            name = _title_column(table, key)
            if name is None:
                return None
            id_column, text = table.ids(key), table.text(name)
            where = f"NOT {is_missing_value(text)}"
            if ids is not None:
                where += f" AND {table.is_among(id_column, ids)}"
            cut = f"left({text}, {MAX_TITLE_LENGTH - 1}) || '…'"
            title = f"CASE WHEN length({text}) > {MAX_TITLE_LENGTH} THEN {cut} ELSE {text} END"
            found = table.frame({"id": id_column}, where, title=title).drop_duplicates("id")
    except InputError as error:
        # A fit needs no titles. If the features have the same fault, reading them reports it.
        notes.append(f"The items' titles are not read, because {error}")
        return None
    if found.empty:
        return None
    notes.append(f"The items' titles come from the column {name}.")
    titles = found["title"].set_axis(pd.Index(found["id"])).rename(name)
    return titles if ids is None else titles.set_axis(titles.index.astype(ids.dtype))


def _title_column(table: InputTable, key: str) -> str | None:
    """Return the column whose name most surely means a title, among those that hold words."""
    names = {_joined(name): name for name in table.names if name not in table.typed_lists}
    for usual in TITLES:
        name = names.get(_joined(usual))
        if name == key:  # The ids are the titles already.
            return None
        if name is None:
            continue
        text = table.text(name)
        given = f"NOT {is_missing_value(text)}"
        if table.count(rf"{given} AND regexp_matches({text}, '\pL')") > table.count(given) / 2:
            return name
    return None


def _joined(name: str) -> str:
    """A header's `productName` is read as `productname`, unless `product_name` is asked for."""
    return name.replace("_", "")


def check_no_vectors(table: InputTable, name: str, hint: str) -> None:
    """Refuse a column of embeddings, whose numbers would each become a category."""
    text = table.text(name)
    is_vector = (
        f"regexp_full_match({text}, '{_VECTOR}') AND regexp_matches({text}, '{_FRACTION}') "
        f"AND NOT regexp_full_match({text}, '{_GROUPED}')"
    )
    given = f"lower({text}) NOT IN ({_MISSING_WORDS}) AND {text} <> '[]'"
    sample = f"(FROM body WHERE {given} LIMIT 1000)"
    # A list of shoe sizes has fractions too, but few different ones.
    numbers = rf"unnest(regexp_extract_all({text}, '[0-9]*[.][0-9]+'))"
    varied = (
        f"(SELECT count(DISTINCT x) > {_FEW_FRACTIONS} FROM (SELECT {numbers} x FROM {sample}))"
    )
    if table.query(f"SELECT avg(({is_vector})::INT) > 0.5 AND {varied} FROM {sample}")[0][0]:
        cause = "That is a list of real numbers, such as an embedding, and not a category."
        table.reject_first(name, is_vector, f"{cause} {hint}")


def _is_numeric(table: InputTable, name: str) -> bool:
    """Whether a column has many values, mostly numbers, and is not named as an id or a code."""
    text = table.text(name)
    numeral = f"{NUMBER.of(text)} NOTNULL OR regexp_full_match({text}, '{_GROUPED}')"
    ((values, numbers),) = table.query(
        f"SELECT count(DISTINCT {text}), count(DISTINCT {text}) FILTER ({numeral}) "
        f"FROM body WHERE lower({text}) NOT IN ({_MISSING_WORDS})"
    )
    is_named_as_id = not {"id", "code"}.isdisjoint(name.split("_"))
    return bool(numbers > max(BINS, 0.8 * values)) and not is_named_as_id


def _split(column: pd.Series, separator: str | None) -> pd.Series:
    """Split each value into a list. Without a separator, `[a, b]` and `a|b` are understood."""
    column = column.astype("string")
    if separator is None and column.dropna().str.fullmatch(r"\[.*\]").all():
        return column.str.findall(r"[^][,'\"\s](?:[^][,'\"]*[^][,'\"\s])?")
    parts = column.str.split(separator or "|", regex=False)
    return parts.map(lambda text: [*filter(None, map(str.strip, text))], na_action="ignore")


def _is_mostly_unique(column: pd.Series) -> bool:
    values = column.explode().dropna()
    return values.nunique() > max(BINS, len(values) / 2)
