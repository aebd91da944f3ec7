"""The reader for KuaiRand (Gao et al., CIKM 2022)."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import date
from pathlib import Path

import pandas as pd

from kuaisim.data.behaviours import Behaviours
from kuaisim.data.dataset import RawLog
from kuaisim.data.files.folders import csv_files, single_file
from kuaisim.data.files.kinds import CATEGORY, DAY, INTEGER, LABEL, NUMBER
from kuaisim.data.files.table import Column, InputTable, Value, open_table
from kuaisim.data.items import ItemLayout
from kuaisim.data.readers.features import bin_starts, listed_numbers, quantile_bins, read_features
from kuaisim.data.readers.rows import RowSchema, SizeLimits, amount_of, read_random_rows, read_rows

BEHAVIOURS = Behaviours(
    names=("is_click", "long_view", "is_like", "is_comment", "is_forward", "is_follow", "is_hate"),
    primary="is_click",
    negative=("is_hate",),
)
# These are the KuaiSim paper's features. `video_features_statistic_*` is not read, because it
# averages over the whole month, including the test days.
USER_FEATURES = (
    "user_active_degree",
    "is_live_streamer",
    "is_video_author",
    "follow_user_num_range",
    "fans_user_num_range",
    "friend_user_num_range",
    "register_days_range",
    *(f"onehot_feat{number}" for number in (0, 1, 6, 9, 10, 11)),
)
VIDEO_FEATURES = ("video_type", "upload_type", "music_type", "tag")
RANDOM_RATES = {"is_click": 0.176, "long_view": 0.085}
"""The rates in the whole random-exposure log, of 1,186,059 rows over 7,583 videos."""
_RATES_NOTE = (
    "The random log is {}, so its published rates stand in for it: "
    f"{', '.join(f'{name} {rate}' for name, rate in RANDOM_RATES.items())}. They are of all its "
    "7,583 videos, not only of those kept here. Matching them is calibration, not evidence that "
    "a simulator is right."
)
_PARTIAL_NOTE = (
    "KuaiRand-Pure keeps only the rows of a pool of 7,583 videos. So its sessions and return gaps "
    "measure when a pool video was shown, not when the user came."
)
_RELEASE = re.compile(r"_(pure|1k|27k)(?:_part\d+)?\.csv", re.IGNORECASE)

USER, VIDEO = Column("user_id", INTEGER), Column("video_id", INTEGER)
_SCHEMA = RowSchema(
    USER,
    VIDEO,
    {name: Column(name, LABEL) for name in BEHAVIOURS.names},
    time=Column("time_ms", INTEGER),
    day=Column("date", DAY),  # It differs from the date of `time_ms` in 0.9% of KuaiRand's rows.
)


def read_kuairand(folder: Path, limits: SizeLimits, standard_since: date | None = None) -> RawLog:
    """Read KuaiRand-Pure, 1K or 27K: the standard log, and the random log if it is there.

    With `standard_since`, read only the standard log, from that date on.
    """
    standard = csv_files(folder, "log_standard_*")
    random = [] if standard_since else csv_files(folder, "log_random_*")
    user_file = single_file(folder, "user_features_*")
    video_file = single_file(folder, "video_features_basic_*")
    limits.check_size(standard)
    with _opened(standard, standard_since) as (table, schema):
        rows = read_rows(table, schema, limits)
    unbiased = None
    if random:
        with _opened(random) as (table, schema):
            unbiased = read_random_rows(table, schema, rows, limits)
    releases = {_release(path) for path in standard}
    is_official = None not in releases
    states_rates = is_official and not random
    rates_note = _RATES_NOTE.format("left out" if standard_since else "absent")
    partial = releases == {"pure"}
    videos, layout = _videos(video_file, rows.item_ids if limits.any_set else None)
    return RawLog(
        name=folder.name,
        files=tuple(path.name for path in (*standard, *random, user_file, video_file)),
        behaviours=BEHAVIOURS,
        rows=rows,
        user_features=read_users(user_file),
        # 27K lists 32 million videos, and a subsampled log needs few of them.
        item_features=videos,
        item_layout=layout,
        session_rule="a user's rows of one date",
        unbiased=unbiased,
        randomised=bool(random),
        random_rates=dict(RANDOM_RATES) if states_rates else {},
        partial=partial,
        notes=(_PARTIAL_NOTE,) if partial else (),
        fit_notes=(rates_note,) if states_rates else (),
    )


def read_users(path: Path) -> pd.DataFrame:
    users = read_features(path, USER, dict.fromkeys(USER_FEATURES, CATEGORY))
    streams = users["is_live_streamer"]  # The official file has -124 for no.
    return users.assign(is_live_streamer=streams.mask(streams.notna() & (streams != "1"), "0"))


def watch_time(table: InputTable, name: str) -> dict[str, Value]:
    """Offer a column of milliseconds as the amount `watch_seconds`, if every row has a value."""
    seconds = amount_of((Column(name, NUMBER), "/ 1000"))
    is_usable = name in table.names and not table.count(f"{table.value(seconds)} IS NULL")
    return {"watch_seconds": seconds} if is_usable else {}


def _release(path: Path) -> str | None:
    """Return the official release that a file's name ends with, if any."""
    found = _RELEASE.search(path.name)
    return found[1].lower() if found else None


@contextmanager
def _opened(paths: list[Path], since: date | None = None) -> Iterator[tuple[InputTable, RowSchema]]:
    required = ["user_id", "video_id", "date", "time_ms", *BEHAVIOURS.names]
    with open_table(paths, required, ["tab", "play_time_ms"]) as table:
        if since:
            day = table.value(Column("date", DAY))
            table.drop(f"before {since}", f"{day} < {(since - date(1970, 1, 1)).days}")
        context = {"tab": Column("tab", CATEGORY)} if "tab" in table.names else {}
        yield table, replace(_SCHEMA, context=context, amounts=watch_time(table, "play_time_ms"))


def _videos(path: Path, among: pd.Index | None) -> tuple[pd.DataFrame, ItemLayout]:
    kinds = dict.fromkeys(VIDEO_FEATURES, CATEGORY) | {"video_duration": NUMBER.or_nothing}
    videos = read_features(path, VIDEO, kinds, among)
    durations = videos["video_duration"]
    features = videos.assign(
        tag=listed_numbers(videos["tag"]), video_duration=quantile_bins(durations)
    )
    return features, ItemLayout({"tag": ","}, {"video_duration": bin_starts(durations)})
