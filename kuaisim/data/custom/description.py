"""The description of a custom log, which a user gives as a YAML file or as keywords."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self, cast
from zoneinfo import available_timezones

import duckdb
import pandas as pd
import yaml
from omegaconf import OmegaConf
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    ValidationInfo,
    field_validator,
    model_validator,
)

from kuaisim.core.errors import InputError, first_line
from kuaisim.core.paths import Location, local_path
from kuaisim.core.settings import Settings, read_yaml
from kuaisim.data.behaviours import check_count
from kuaisim.data.custom.conditions import Formula, parse_amount, parse_condition
from kuaisim.data.dataset import Shape
from kuaisim.data.files.kinds import literal
from kuaisim.data.files.sources import Source, TextLayout, plain_name

MAX_AMOUNTS = 8
DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def _parse_rate(given: object) -> float:
    text = str(given).strip()
    number = float(pd.to_numeric(text.removesuffix("%").strip(), errors="coerce"))
    in_percent = text.endswith("%") or number > 1
    if 0 < number < 1 and not in_percent:
        return number
    hint = "Give the share of random items that get this response, as in 0.185."
    if in_percent and 0 < number < 100:
        hint = f"For {number:g}%, write {number / 100:g}."
    raise InputError(f"a rate is a number strictly between 0 and 1, not {given!r:.80}. {hint}")


def _source(given: object) -> Source:
    if isinstance(given, pd.DataFrame):
        return given
    if isinstance(given, str | os.PathLike):
        return local_path(given)
    raise InputError(f"expected a path or a DataFrame, not {given!r:.80}.")


def _encoder(given: object) -> str:
    """A folder's path is made absolute, because a simulator keeps it for `with_items`."""
    if not isinstance(given, str | os.PathLike) or not str(given).strip():
        raise InputError(f"expected a model's name or a folder, not {given!r:.80}.")
    path = Path(given).expanduser()
    return str(path.absolute()) if path.is_dir() else str(given)


def _name(given: str) -> str:
    name = plain_name(given)
    if not name:
        raise InputError(f"{given!r} names nothing. Use letters or digits.")
    return name


def _as_ids(given: Any) -> list[str]:
    return [str(value) for value in (given if isinstance(given, list | tuple) else [given])]


def _checked(parse: Callable[[str], Formula]) -> AfterValidator:
    """Refuse a text that `parse` refuses. A valid one stays text, so that it can be written out."""

    def check(text: str) -> str:
        parse(text)
        return text

    return AfterValidator(check)


Name = Annotated[str, AfterValidator(_name)]
Names = Annotated[list[Name], BeforeValidator(lambda one: [one] if isinstance(one, str) else one)]
SourceField = Annotated[Source, PlainValidator(_source)]
Rate = Annotated[float, BeforeValidator(_parse_rate)]
ConditionText = Annotated[str, _checked(parse_condition)]
AmountText = Annotated[str, _checked(parse_amount)]


class Columns(Settings):
    user_id: Name | None = "user_id"
    """The column of user ids. Give null for a log that has none."""
    item_id: Name = "item_id"
    """The column of item ids."""
    timestamp: Name | None = "timestamp"
    """The column of times. Give null for a log that has none."""
    session_id: Name | None = None
    """The column that says which rows belong to one session."""
    request_id: Name | None = None
    """The column that says which rows were shown together, as one slate."""
    position: Name | None = None
    """The item's position in its list, as a whole number."""
    propensity: Name | None = None
    """The probability with which the logging policy chose this item, for this position."""

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        main = [self.user_id, self.item_id, self.timestamp, self.position, self.propensity]
        main = [name for name in main if name]
        if len({*main}) < len(main):
            raise InputError("two of them name the same column. Give different ones.")
        return self


class FeatureTable(Settings):
    file: SourceField
    """The table's file. In Python it may be a DataFrame."""
    id: Name | None = None
    """The table's id column, if its name differs from the log's."""
    columns: Names | None = None
    """The columns to use. By default, all but those that differ in most rows, such as titles."""
    lists: dict[Name, Annotated[str, Field(min_length=1)]] = Field(default_factory=dict)
    """The separator of each column that holds lists. `a|b` and `[a, b]` need none."""


class VectorTable(Settings):
    file: SourceField
    """The table's file. In Python it may be a DataFrame."""
    id: Name | None = None
    """The table's id column, if its name differs from the log's."""
    columns: Names | None = None
    """One column of lists, or several of numbers. By default, the table's only column of lists of
    numbers, or else all its columns."""


class Description(Settings):
    log: SourceField
    """The log's file or folder. A relative path starts from the description's own folder."""
    rows: Shape | None = None
    """What a row is. By default it is a shown item, unless the rows are evidently events."""
    header: Names | None = Field(None, min_length=1)
    """The names of all the columns, for a CSV file that has no header row."""
    columns: Columns = Columns()
    """The log's names for the standard columns, where they differ."""
    filter: ConditionText | None = None
    """Only the rows for which this condition holds are read."""
    behaviours: dict[Name, ConditionText] | None = Field(None, min_length=1)
    """The kinds of feedback: a list of 0/1 columns, or names that each have a column or a condition
    such as `rating >= 4`. By default, the 0/1 columns, if their names leave no doubt."""
    amounts: dict[Name, AmountText] = Field({}, max_length=MAX_AMOUNTS)
    """Up to 8 non-negative outcomes, such as watch time: a list of columns, or names that each have
    a column or a product such as `quantity * price`."""
    shown: ConditionText | None = None
    """Among events, the condition that marks an impression."""
    window_minutes: float = Field(60, gt=0, le=1e7)
    """Among events, an action belongs to an impression that is at most this much earlier."""
    ordered_lists: bool = False
    """Among slates, whether each list is in the order in which its items were displayed."""
    file_order: bool = False
    """Whether the rows of a log without times are in the order in which they happened. A
    folder's files are then taken in alphabetical order."""
    empty_as_zero: bool = False
    """Whether an empty label or amount means 0. Otherwise it is refused."""
    drop_missing_users: bool = False
    """Whether rows without a user are dropped and counted. Otherwise they are refused."""
    placeholder_ids: dict[Name, Annotated[list[str], BeforeValidator(_as_ids)]] = Field({})
    """For the user or the item column, the ids that stand for a missing one, as in
    `{user_id: [-1]}`. Their rows are dropped and counted. An empty list says there are none."""
    primary: Name | None = None
    """The behaviour that is the session task's reward. By default, it is the commonest one that is
    not negative."""
    negative: Names = Field(default_factory=list)
    """The behaviours that earn no reward. `compare` counts a rise in one as harm. By default,
    those with a name such as `dislike` or `skip`."""
    user_features: FeatureTable | None = None
    """A table with a row of features for each user. Give its file, or the keys of a table."""
    item_features: FeatureTable | None = None
    """The same for the items. Its columns, such as tags, become the item attributes."""
    item_text: Names = Field(default_factory=list)
    """Columns of `item_features` whose text says what an item is about. The `text_encoder` embeds
    it, which needs `kuaisim[text]`."""
    text_encoder: Annotated[str, PlainValidator(_encoder)] = DEFAULT_ENCODER
    """A sentence-transformers model: its name on the Hugging Face hub, or a folder."""
    item_vectors: VectorTable | None = None
    """A table with an embedding of each item, in place of `item_text`. Give its file, or the keys
    of a table."""
    new_items: bool = False
    """Whether the simulator also gets the items of those tables that the filtered log lacks."""
    time_format: str | None = None
    """A strptime format, for timestamps that are ambiguous. For numbers that count from any start,
    give their unit: `days`, `hours`, `minutes` or `seconds`. Give `spreadsheet` for Excel's day
    numbers."""
    time_zone: str = "UTC"
    """The zone in which days begin, and that of timestamps that name no zone."""
    idle_minutes: float | None = Field(None, gt=0)
    """A gap that ends a session. By default a session is a user's rows of one day."""
    context: Names = Field(default_factory=list)
    """Columns that are known before the item is chosen, such as the page of an app."""
    random_log: SourceField | None = None
    """Rows whose items were drawn uniformly. They are read by the same description as the log."""
    random_rates: dict[Name, Rate] = Field(default_factory=dict)
    """The rates that some behaviours are known to have on uniformly drawn items."""

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a YAML description. Relative paths in it start from the file's folder."""
        values = OmegaConf.to_container(read_yaml(Location.of(path), "description of a log"))
        try:
            given = cls.parse(values)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        moved: dict[str, object] = {}
        if (path.parent / given.text_encoder).is_dir():
            moved["text_encoder"] = _encoder(path.parent / given.text_encoder)
        for key in ("log", "random_log", "user_features", "item_features", "item_vectors"):
            value = getattr(given, key)
            if isinstance(value, Path):
                moved[key] = path.parent / value
            elif isinstance(value, FeatureTable | VectorTable):
                moved[key] = value.model_copy(update={"file": path.parent / cast(Path, value.file)})
        return given.model_copy(update=moved)

    def stated_keys(self) -> dict[str, Any]:
        """Return the keys that were given, as plain values. `parse` reads them from any folder."""
        keys: dict[str, Any] = _plain(self)
        if self.behaviours and all(name == text for name, text in self.behaviours.items()):
            keys["behaviours"] = [*self.behaviours]
        return keys

    def with_columns(self, **columns: str | None) -> Self:
        return self.model_copy(update={"columns": self.columns.model_copy(update=columns)})

    @property
    def states_behaviours(self) -> bool:
        return bool(self.behaviours) or self.rows == "positives"

    @property
    def allows_empty(self) -> bool:
        """Whether an empty value means 0. An event has only the values of its own kind."""
        return self.empty_as_zero or self.rows == "events"

    @property
    def folder(self) -> Path | None:
        """The log's folder, or None if the log is one file or a DataFrame."""
        return self.log if isinstance(self.log, Path) and self.log.is_dir() else None

    @property
    def layout(self) -> TextLayout | None:
        return TextLayout(self.header) if self.header else None

    @property
    def formulas(self) -> list[Formula]:
        """All the conditions and amounts that the description states."""
        conditions = filter(None, [*(self.behaviours or {}).values(), self.filter, self.shown])
        return [*map(parse_condition, conditions), *map(parse_amount, self.amounts.values())]

    @property
    def required_columns(self) -> list[str]:
        """The columns that the log must have."""
        in_formulas = [name for formula in self.formulas for name in formula.required]
        return list(dict.fromkeys([*self._named_columns(), *in_formulas]))

    @property
    def possible_columns(self) -> list[str]:
        """The required columns, and those that only some reading of a formula needs."""
        in_formulas = [name for formula in self.formulas for name in formula.possible]
        return [*self._named_columns(), *in_formulas]

    def _named_columns(self) -> list[str]:
        return [*filter(None, dict(self.columns).values()), *self.context]

    @field_validator("behaviours", mode="before")
    @classmethod
    def _as_conditions(cls, given: Any) -> Any:
        """Expand the short forms: a list entry, or a key without a value, names a 0/1 column."""
        if isinstance(given, list) and given and all(isinstance(pair, dict) for pair in given):
            given = {name: text for pair in given for name, text in pair.items()}
        if isinstance(given, str | list | tuple):
            given = dict.fromkeys([given] if isinstance(given, str) else map(str, given))
            for entry in given:
                if re.search("[<>=]", entry):
                    raise InputError(f"give {entry!r} a name, as in {{like: rating >= 4}}.")
        if not isinstance(given, dict):
            return given
        check_count(len(given))
        if len({*map(plain_name, given), "user_id", "item_id"}) < len(given) + 2:
            raise InputError("give each a distinct name, other than user_id and item_id.")
        return {name: name if text is None else text for name, text in given.items()}

    @field_validator("amounts", mode="before")
    @classmethod
    def _as_amounts(cls, given: Any) -> Any:
        """Expand the short forms: a list entry, or a key without a value, names a column."""
        if isinstance(given, str | list | tuple):
            given = dict.fromkeys([given] if isinstance(given, str) else map(str, given))
        if isinstance(given, dict):
            return {name: name if text is None else text for name, text in given.items()}
        return {} if given is None else given

    @field_validator("user_features", "item_features", "item_vectors", mode="before")
    @classmethod
    def _as_table(cls, given: Any) -> Any:
        return given if given is None or isinstance(given, dict) else {"file": given}

    @model_validator(mode="after")
    def _keys_fit_together(self) -> Self:
        columns, rows = self.columns, self.rows
        needs_times = {"idle_minutes": self.idle_minutes, "session_id": columns.session_id}
        for key, value in needs_times.items():
            if value and not columns.timestamp:
                raise InputError(f"{key} needs a timestamp column. Name one, or remove it.")
        if self.file_order and columns.timestamp:
            raise InputError("file_order is for a log without times. Add `timestamp: null`.")
        for key, shape in (
            ("shown", "events"),
            ("window_minutes", "events"),
            ("ordered_lists", "slates"),
        ):
            if key in self.model_fields_set and rows != shape:
                raise InputError(f"{key} is for `rows: {shape}`. Say so, or remove the key.")
        if rows == "slates" and columns.position:
            raise InputError("a slate's positions are its list's order. Use `ordered_lists: true`.")
        for name in self.placeholder_ids:
            if name not in (columns.user_id, columns.item_id):
                raise InputError(
                    f"placeholder_ids: {name} is not the column of the users or the items."
                )
        if self.item_text and self.item_vectors:
            raise InputError("item_text and item_vectors both give the items' vectors. Keep one.")
        if "text_encoder" in self.model_fields_set and not self.item_text:
            raise InputError("text_encoder embeds item_text. Name its columns, or remove the key.")
        if rows == "positives":
            self._check_positives()
        for name in self.amounts:
            if name == self.primary or name in (self.behaviours or ()):
                raise InputError(f"{name} names both a behaviour and an amount. Rename one.")
        return self

    def _check_positives(self) -> None:
        if not self.columns.user_id or len(self.behaviours or ()) > 1:
            raise InputError(
                "a log of positives needs user ids, and has one behaviour. Name it with `primary`, "
                "and choose its rows with `filter`."
            )
        unusable = {
            "context": self.context,
            "columns.position": self.columns.position,
            "random_log": self.random_log is not None,
            "new_items": self.new_items,
        }
        for key, value in unusable.items():
            if value:
                raise InputError(
                    f"{key} needs a log of all the items shown, and a log of positives is not one. "
                    "Remove the key."
                )

    @field_validator("context", "item_text", "random_rates", mode="before")
    @classmethod
    def _none_as_empty(cls, given: Any, info: ValidationInfo) -> Any:
        if given is not None:
            return given
        return {} if info.field_name == "random_rates" else []

    @model_validator(mode="after")
    def _context_has_no_other_role(self) -> Self:
        named = [*filter(None, [self.primary, *self.negative])]
        conditions = map(parse_condition, (self.behaviours or {}).values())
        outcomes = [name for condition in conditions for name in condition.required] or named
        roles = dict.fromkeys(outcomes, "a behaviour's")
        roles |= {name: f"the {role}" for role, name in self.columns}
        for name in self.context:
            if self.context.count(name) > 1:
                raise InputError(f"context: {name} is listed twice. Remove one.")
            if name in roles:
                raise InputError(
                    f"context: {name} is {roles[name]} column. A context is another column that "
                    "is known before the item is chosen, such as the page of an app."
                )
        return self

    @field_validator("time_format")
    @classmethod
    def _known_codes(cls, form: str | None) -> str | None:
        try:
            with duckdb.connect() as database:
                database.execute(f"SELECT try_strptime('', {literal(form or '%Y')})")
        except duckdb.Error as error:
            raise InputError(f"{first_line(error)}. Write it as in '%d/%m/%Y %H:%M'.") from None
        return form

    @field_validator("time_zone")
    @classmethod
    def _known_zone(cls, name: str) -> str:
        if name != "UTC" and name not in available_timezones() - {"localtime", "Factory"}:
            raise InputError(f"unknown zone {name!r}. Give UTC, or a name such as Asia/Shanghai.")
        return name


def description_text(keys: Mapping[str, Any]) -> str:
    """Write a description as YAML, or as Python keywords if its log is a DataFrame."""
    keys = {key: value for key, value in keys.items() if not _holds_a_frame(value)}
    if "log" not in keys:
        return "".join(f"{key}={value!r},\n" for key, value in keys.items())
    options: dict[str, Any] = {"sort_keys": False, "allow_unicode": True, "width": 200}
    lines = (
        yaml.safe_dump(
            {key: value},
            default_flow_style=None if isinstance(value, list | dict) else False,
            **options,
        )
        for key, value in keys.items()
    )
    return "".join(lines)


def _holds_a_frame(value: object) -> bool:
    return isinstance(value.get("file") if isinstance(value, dict) else value, pd.DataFrame)


def _plain(value: object) -> Any:
    if isinstance(value, Settings):
        return {key: _plain(part) for key, part in value if key in value.model_fields_set}
    return str(value.absolute()) if isinstance(value, Path) else value
