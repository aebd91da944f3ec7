"""The reader for KuaiRec (Gao et al., CIKM 2022)."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from kuaisim.data.behaviours import Behaviours
from kuaisim.data.dataset import RawLog, Rows
from kuaisim.data.files.folders import csv_files, single_file
from kuaisim.data.files.kinds import CATEGORY, DAY, TIME, threshold
from kuaisim.data.files.table import Column, open_table
from kuaisim.data.readers.features import listed_numbers, read_features
from kuaisim.data.readers.kuairand import USER, VIDEO, read_users, watch_time
from kuaisim.data.readers.rows import RowSchema, SizeLimits, read_rows

POSITIVE = Column("watch_ratio", threshold(">", 2))
"""The KuaiRec paper's definition of a positive."""
_WATCH_RATIOS = {
    "like": POSITIVE.kind,
    "finished": threshold(">=", 1),
    "half_watched": threshold(">=", 0.5),
}
_UNTIMED = RowSchema(
    USER,
    VIDEO,
    {name: Column("watch_ratio", kind) for name, kind in _WATCH_RATIOS.items()},
    time=None,
    time_zone="Asia/Shanghai",
)


def read_kuairec(folder: Path, limits: SizeLimits) -> RawLog:
    """Read the big matrix as the log and the small one as unbiased rows, or the small one alone."""
    log, *small = csv_files(folder, "big_matrix") + csv_files(folder, "small_matrix")
    video_file = single_file(folder, "item_categories")
    user_files = csv_files(folder, "user_features")
    rows = _rows(log, limits)
    tags = read_features(video_file, VIDEO, {"feat": CATEGORY})["feat"]
    return RawLog(
        name=folder.name,
        files=tuple(path.name for path in (log, *small, *user_files, video_file)),
        behaviours=Behaviours(names=tuple(_WATCH_RATIOS), primary="like"),
        rows=rows,
        user_features=read_users(user_files[0]) if user_files else pd.DataFrame(),
        item_features=listed_numbers(tags).to_frame("tag"),
        session_rule="a user's rows of one date",
        unbiased=_rows(small[0], SizeLimits(), among=rows) if small else None,
    )


def _rows(path: Path, limits: SizeLimits, among: Rows | None = None) -> Rows:
    optional = ["timestamp", "date", "play_duration"]
    with open_table([path], ["user_id", "video_id", "watch_ratio"], optional) as table:
        timed = "timestamp" in table.names and table.has_row(f"{table.text('timestamp')} <> ''")
        day = Column("date", DAY) if "date" in table.names else None
        schema = replace(_UNTIMED, amounts=watch_time(table, "play_duration"))
        if timed:
            schema = replace(schema, time=Column("timestamp", TIME.or_nothing), day=day)
        return read_rows(table, schema, limits, among)
