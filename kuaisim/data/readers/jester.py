"""The reader for Jester's first data set (Goldberg, Roeder, Gupta and Perkins, 2001)."""

from pathlib import Path

import pandas as pd
from python_calamine import CalamineError

from kuaisim.core.errors import InputError, first_line
from kuaisim.data.behaviours import Behaviours
from kuaisim.data.dataset import RawLog
from kuaisim.data.files.folders import single_file
from kuaisim.data.files.kinds import INTEGER, NUMBER, Kind, threshold
from kuaisim.data.files.sources import Source
from kuaisim.data.files.table import Column, open_table
from kuaisim.data.readers.rows import RowSchema, SizeLimits, read_rows

JOKES = 100
SHEETS = "jester-data-[123].xls*"
_PEOPLE_BEFORE = {"1": 0, "2": 24_983, "3": 48_483}
"""A person's id is their row, counted from 1 through the three official files."""
_NOT_RATED = 99
_SCHEMA = RowSchema(
    Column("user_id", INTEGER),
    Column("item_id", INTEGER),
    {"like": Column("rating", threshold(">=", 4))},
    time=None,
)
_RATING = Kind(f"CASE WHEN {NUMBER.sql} BETWEEN -10 AND 10 THEN true END", "from -10 to 10")


def read_jester(folder: Path, limits: SizeLimits, people: pd.Index | None = None) -> RawLog:
    """Read the official Excel files, or else `ratings.csv`. `people` are the only ids to keep."""
    sheets = sorted(folder.glob(SHEETS))
    if len({path.stem for path in sheets}) < len(sheets):
        raise InputError(f"{folder} has one of Jester's files in two formats. Remove one.")
    files = sheets or [single_file(folder, "ratings")]
    source: Source = pd.concat(map(_long_form, sheets), ignore_index=True) if sheets else files[0]
    with open_table([source], ["user_id", "item_id", "rating"]) as table:
        table.check(_SCHEMA.user)
        if people is not None:
            table.drop("other people", f"NOT {table.is_among(_SCHEMA.user, people)}")
        table.drop("not rated", f"{table.value(Column('rating', NUMBER))} = {_NOT_RATED}")
        table.check(Column("rating", _RATING))
        rows = read_rows(table, _SCHEMA, limits)
    return RawLog(
        name=folder.name,
        files=tuple(path.name for path in files),
        behaviours=Behaviours(names=("like",), primary="like"),
        rows=rows,
        user_features=pd.DataFrame(),
        item_features=pd.DataFrame(),
        session_rule="all of a user's rows",
    )


def _long_form(path: Path) -> pd.DataFrame:
    """A sheet has a row for each person: how many jokes they rated, and then each rating."""
    try:
        sheet = pd.read_excel(path, header=None, engine="calamine")
    except CalamineError as error:
        raise InputError(
            f"{path} cannot be read as an Excel file ({first_line(error)}). Download it again."
        ) from None
    if sheet.shape[1] != 1 + JOKES or sheet.select_dtypes("number").dropna().shape != sheet.shape:
        raise InputError(
            f"{path} should hold only numbers, in {1 + JOKES} full columns without a header. "
            "Use the official file as it is."
        )
    sheet.index += 1 + _PEOPLE_BEFORE[path.name.partition(".")[0][-1]]
    ratings = sheet.drop(columns=0).rename_axis(index="user_id", columns="item_id")
    return ratings.melt(value_name="rating", ignore_index=False).reset_index()
