"""The reader for KuaiRand (Gao et al., CIKM 2022)."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from kuaisim.data.behaviours import Behaviours
from kuaisim.data.dataset import RawLog
from kuaisim.data.tables import CATEGORY, DAY, LABEL, NUMBER, WHOLE, Kind, read_table
from kuaisim.errors import InputError

BEHAVIOURS = Behaviours(
    names=("is_click", "long_view", "is_like", "is_comment", "is_forward", "is_follow", "is_hate"),
    primary="is_click",
    negative=("is_hate",),
)
# The KuaiSim paper's features. `video_features_statistic_*` is left alone: it averages the whole
# month, test days included.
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
DURATION_BINS = 16

_LOG_COLUMNS = {"user_id": WHOLE, "video_id": WHOLE, "date": DAY, "time_ms": WHOLE}


def read_kuairand(folder: Path) -> RawLog:
    """Read the standard log and the features from an unpacked archive, or from its `data/`."""
    if not folder.is_dir():
        cause = "is not a folder" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {cause}. Give the folder of an unpacked KuaiRand archive.")
    log_files = _files(folder, "log_standard_")
    user_file = _only(_files(folder, "user_features_"))
    video_file = _only(_files(folder, "video_features_basic_"))

    labels = dict.fromkeys(BEHAVIOURS.names, LABEL)
    parts = [read_table(path, _LOG_COLUMNS | labels) for path in log_files]
    rows = pd.concat([part.rows for part in parts], ignore_index=True)
    if rows.empty:
        raise InputError(f"{log_files[0]} has a header but no rows. Download it again.")
    return RawLog(
        name=folder.resolve().name,
        files=tuple(path.name for path in (*log_files, user_file, video_file)),
        behaviours=BEHAVIOURS,
        # The day is `date`, not the date of `time_ms`: they differ in 0.9% of the real rows.
        rows=rows.rename(columns={"video_id": "item_id", "time_ms": "time", "date": "day"}),
        duplicates=sum(part.duplicates for part in parts),
        user_features=_users(user_file),
        item_features=_videos(video_file),
    )


def _users(path: Path) -> pd.DataFrame:
    users = _features(path, "user_id", dict.fromkeys(USER_FEATURES, CATEGORY))
    streams = users["is_live_streamer"]  # The real file has -124 for no.
    return users.assign(is_live_streamer=streams.mask(streams.notna() & (streams != "1"), "0"))


def _videos(path: Path) -> pd.DataFrame:
    columns = dict.fromkeys(VIDEO_FEATURES, CATEGORY) | {"video_duration": NUMBER}
    videos = _features(path, "video_id", columns)
    durations = videos["video_duration"]
    share_shorter = (durations.rank(method="min") - 1) / durations.count()
    return videos.assign(
        tag=videos["tag"].astype("string").str.findall(r"[^,\s]+"),
        video_duration=(share_shorter * DURATION_BINS // 1).astype("Int64"),
    )


def _features(path: Path, key: str, columns: Mapping[str, Kind]) -> pd.DataFrame:
    table = read_table(path, {key: WHOLE, **columns}).rows.drop_duplicates().set_index(key)
    if not table.index.is_unique:
        twice = table.index[table.index.duplicated()][0]
        raise InputError(f"{path} has two different rows for {key} {twice}. Remove one.")
    return table


def _files(folder: Path, prefix: str) -> list[Path]:
    for place in (folder / "data", folder):
        paths = sorted(place.glob(f"{prefix}*.csv"))
        # `gunzip --keep` leaves both, and reading both would count each row twice.
        paths += sorted(set(place.glob(f"{prefix}*.csv.gz")) - {Path(f"{p}.gz") for p in paths})
        if paths:
            return paths
    raise InputError(
        f"{folder} has no {prefix}*.csv, nor has its data/ folder. "
        "Give the folder of an unpacked KuaiRand archive."
    )


def _only(paths: list[Path]) -> Path:
    if len(paths) > 1:
        raise InputError(
            f"{paths[0].parent} has both {paths[0].name} and {paths[1].name}. "
            "Keep each KuaiRand release in a folder of its own."
        )
    return paths[0]
