"""The reader for MovieLens-1M (Harper and Konstan, 2015)."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from kuaisim.core.errors import InputError
from kuaisim.data.behaviours import Behaviours
from kuaisim.data.dataset import RawLog
from kuaisim.data.files.kinds import CATEGORY, INTEGER, NUMBER, Kind, threshold
from kuaisim.data.files.sources import TextLayout
from kuaisim.data.files.table import Column, open_table
from kuaisim.data.guessing.times import guess_time_column
from kuaisim.data.readers.features import read_features
from kuaisim.data.readers.rows import RowSchema, SizeLimits, read_rows

_FIELDS = {
    "ratings.dat": ("user", "movie", "rating", "timestamp"),
    "users.dat": ("user", "gender", "age", "occupation", "zip"),
    "movies.dat": ("movie", "title", "genres"),
}
_MIN_RATINGS = {"click": 3, "like": 4, "star": 5}
_USER = Column("user", INTEGER)
_SCHEMA = RowSchema(
    _USER,
    Column("movie", INTEGER),
    {name: Column("rating", threshold(">=", least)) for name, least in _MIN_RATINGS.items()},
    time=None,
)
_STARS = Kind(f"CASE WHEN {NUMBER.sql} BETWEEN 0.5 AND 5 THEN true END", "up to 5 stars")


def read_movielens(folder: Path, limits: SizeLimits) -> RawLog:
    for name in _FIELDS:
        if not (folder / name).is_file():
            raise InputError(f"{folder} has no {name}. Unpack the whole archive there.")
    layouts = {name: TextLayout(fields, "::", "latin-1") for name, fields in _FIELDS.items()}

    def features(name: str, key: Column, *columns: str) -> pd.DataFrame:
        kinds = dict.fromkeys(columns, CATEGORY)
        return read_features(folder / name, key, kinds, layout=layouts[name]).astype("string")

    ratings = layouts["ratings.dat"]
    with open_table([folder / "ratings.dat"], ratings.names, layout=ratings) as table:
        table.check(Column("rating", _STARS))
        schema = replace(_SCHEMA, time=guess_time_column(table, "timestamp"))
        rows = read_rows(table, schema, limits)
    movies = features("movies.dat", _SCHEMA.item, "title", "genres")
    decades = movies["title"].str.extract(r"\((\d{3})\d\)$")[0] + "0s"
    return RawLog(
        name=folder.name,
        files=tuple(_FIELDS),
        behaviours=Behaviours(names=tuple(_MIN_RATINGS), primary="click"),
        rows=rows,
        user_features=features("users.dat", _USER, "gender", "age", "occupation"),
        item_features=pd.DataFrame({"genre": movies["genres"].str.split("|"), "decade": decades}),
        item_titles=movies["title"],
        session_rule="a user's rows of one UTC day",
        split="last_rows",  # Most ratings fall in the first year, so the last days have few.
    )
