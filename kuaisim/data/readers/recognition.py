"""Guessing a description for a log that cannot be read without one. A user reviews the guess."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from kuaisim.core.errors import InputError
from kuaisim.data.files.kinds import LABEL, NUMBER
from kuaisim.data.files.sources import plain_name
from kuaisim.data.files.table import InputTable, open_table
from kuaisim.data.readers.custom_files import sources_of
from kuaisim.data.readers.events import impression_among
from kuaisim.data.readers.ids import is_missing
from kuaisim.data.readers.inference import event_column, label_columns
from kuaisim.data.readers.rows import SizeLimits
from kuaisim.data.readers.schema import Description
from kuaisim.data.readers.slates import has_labelled_items, is_list, list_of

_USERS = ("user", "customer", "visitor", "member", "account", "client", "reader", "listener")
_ITEMS = ("item", "product", "sku", "article", "video", "movie", "track", "song", "content", "news")
_NAMES = {
    "user_id": [*(f"{it}_id" for it in _USERS), *_USERS, "uid"],
    "item_id": [*(f"{it}_id" for it in _ITEMS), *_ITEMS, "stock_code", "iid"],
    "timestamp": [
        "timestamp",
        "event_time",
        "impression_time",
        "invoice_date",
        "time",
        "ts",
        "date",
    ],
    "session_id": ["session_id"],
    "position": ["position"],
    "propensity": ["propensity", "propensity_score", "pscore"],
}
_QUANTITIES, _PRICES = ("quantity", "qty"), ("unit_price", "price")
_ORDERS = ("invoice_no", "order_id", *_QUANTITIES, *_PRICES)
_LABEL_NAME = "(is_)?(click|clicked|like|liked|label|response)"
"""A column with such a name, whatever its values, shows that not every row is a positive."""
_SAMPLE = "(FROM body LIMIT 1000)"


class DescriptionNeeded(InputError):  # noqa: N818
    """A log cannot be read as it is, and `keys` are those of a description to start from."""

    def __init__(self, cause: str, log: Path, keys: dict[str, Any]) -> None:
        self.reason, self.log, self.keys = cause, log, keys
        self.text = yaml.safe_dump(
            {"log": str(log.absolute()), **keys},
            default_flow_style=None,
            sort_keys=False,
            width=200,
        )
        super().__init__(f"{cause}\nThis description is a guess to start from:\n\n{self.text}")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.reason, self.log, self.keys)


def suggest_description(path: Path, limits: SizeLimits) -> dict[str, Any]:
    """Return the keys that the log seems to need. There are none if it cannot be recognised."""
    spellings = [*(it for names in _NAMES.values() for it in names), *_ORDERS]
    with suppress(InputError):
        limits.check_size(sources := sources_of(Description(log=path), [])[0])
        root = path if path.is_dir() else None
        with open_table(sources, (), None, root=root, spellings=spellings) as table:
            return _suggest(table) if table.count() else {}
    return {}


def _suggest(table: InputTable) -> dict[str, Any]:
    columns = {role: _first(table, names) for role, names in _NAMES.items()}
    dated = (it for it in table.names if re.search("(^|_)(timestamp|date|datetime|at)$", it))
    columns["timestamp"] = columns["timestamp"] or next(dated, None)
    others = [name for name in table.names if name not in columns.values()]
    if slates := _slates(table, columns["item_id"], others):
        keys: dict[str, Any] = {"rows": "slates", "behaviours": slates[1]}
        columns |= {"item_id": slates[0], "position": None}
    elif columns["item_id"] is None:
        return {}
    elif name := event_column(table, others):
        keys = _events(table, name, columns["item_id"])
    elif "rating" in others:
        keys = {"behaviours": {"like": "rating >= 4"}}
    elif behaviours := _behaviours(table, others):
        # Without users, the columns that describe them cannot be told from the behaviours.
        keys = {} if columns["user_id"] else {"behaviours": behaviours}
    elif columns["user_id"] and not any(re.fullmatch(_LABEL_NAME, it) for it in others):
        keys, columns = _positives(table), columns | {"position": None}
    else:
        return {}
    if "rows" in keys:  # Only a log of impressions can have propensities.
        columns["propensity"] = None
    defaults = dict(Description.model_fields["columns"].default)
    columns["session_id"] = columns["timestamp"] and columns["session_id"]
    mapped = {role: name for role, name in columns.items() if name != defaults[role]}
    if not keys and mapped.keys() <= {"session_id", "position", "propensity"}:
        return {}
    if (user := columns["user_id"]) and table.count(is_missing(table, user)):
        keys["drop_missing_users"] = True
    shape = {"rows": keys.pop("rows")} if "rows" in keys else {}
    return shape | ({"columns": mapped} if mapped else {}) | keys


def _first(table: InputTable, names: Sequence[str]) -> str | None:
    return next((name for name in names if name in table.names), None)


def _behaviours(table: InputTable, names: list[str]) -> list[str]:
    """Prefer the 0/1 columns that are named as behaviours. One that is always 1 is none."""
    labels = [
        it for it in label_columns(table, names) if table.count(f"NOT {LABEL.of(table.text(it))}")
    ]
    return [it for it in labels if re.search("click|like|purchase|buy|label|conver", it)] or labels


def _slates(
    table: InputTable, item: str | None, names: list[str]
) -> tuple[str, dict[str, str]] | None:
    """Return the column of the items shown, and the columns of the behaviours."""
    names = [*filter(None, [item]), *names]

    def is_listed(name: str) -> bool:
        several = rf"regexp_full_match({table.text(name)}, '[\w-]+([ ,|;]+[\w-]+)+')"
        return is_list(table, name) or bool(table.query(f"FROM {_SAMPLE} WHERE {several} LIMIT 1"))

    lists = {name: list_of(table, name) for name in names if is_listed(name)}
    for shown, items in lists.items():
        if has_labelled_items(table, shown):
            return shown, {"click": shown}
        responses = []
        for name in (it for it in names if it != shown):
            values = lists.get(name) or f"list_filter([{table.text(name)}], lambda x: x <> '')"
            ((is_part, is_aligned),) = table.query(
                "SELECT avg(list_has_all(a, b)::INT) FILTER (len(b) > 0) > 0.9 AND sum(len(b)) < "
                "sum(len(a)), max(len(a)) > 1 AND bool_and(len(a) = len(b) AND "
                "list_has_all(['0', '1', 'true', 'false', 'True', 'False'], b)) "
                f"FROM (SELECT {items} AS a, {values} AS b FROM {_SAMPLE})"
            )
            responses += [name] * bool(is_part or is_aligned)
        if responses:
            return shown, {"click" if len(responses) == 1 else it: it for it in responses}
    return None


def _events(table: InputTable, name: str, item: str) -> dict[str, Any]:
    found = table.query(
        f"SELECT lower({table.text(name)}) FROM body WHERE NOT {is_missing(table, item)} "
        "GROUP BY 1 ORDER BY count(*) DESC, 1 LIMIT 100"
    )
    values = [it for (it,) in found if re.fullmatch(r"[^\W\d][\w -]*", it)]
    shown = impression_among(values)
    behaviours = {plain_name(it): f"{name} == {it}" for it in values[:7] if it != shown}
    return {"rows": "events", "shown": f"{name} == {shown}", "behaviours": behaviours}


def _positives(table: InputTable) -> dict[str, Any]:
    keys: dict[str, Any] = {"rows": "positives"}
    if _first(table, _ORDERS):
        keys["primary"] = "purchase"
    quantity, price = _first(table, _QUANTITIES), _first(table, _PRICES)
    factors = [name for name in (quantity, price) if name]
    if void := [it for it in factors if table.count(f"{NUMBER.of(table.text(it))} <= 0")]:
        keys["filter"] = " and ".join(f"{name} > 0" for name in void)
    if price:
        keys["amounts"] = {"revenue": " * ".join(factors)}
    return keys
