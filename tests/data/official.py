"""Small archives in the official layouts, made from a synthetic log."""

import io
import tarfile
import zipfile

import numpy as np
import pandas as pd


def pack(path, files):
    """A zip or a gzipped tar of {name: text or bytes}."""
    files = {
        name: text if isinstance(text, bytes) else text.encode() for name, text in files.items()
    }
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        return path
    with tarfile.open(path, "w:gz", compresslevel=1) as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return path


def tables(log_folder):
    """The log, the users and the videos."""
    return [pd.read_csv(path) for path in sorted((log_folder / "data").iterdir())]


def kuairand(log_folder, folder, release="27K"):
    """Every tenth row goes to the random log."""
    log, users, videos = tables(log_folder)
    random, log = log[::10], log.drop(index=log.index[::10])
    suffix, early = release.lower(), log["date"] < 20220415
    parts = {"4_08_to_4_21": log[early], "4_22_to_5_08": log[~early]}
    names = {f"log_standard_{days}_{suffix}": part for days, part in parts.items()}
    if release == "27K":
        names = {
            f"{name}_part{n + 1}": table[n::2] for name, table in names.items() for n in (0, 1)
        }
    names |= {
        f"log_random_4_22_to_5_08_{suffix}": random,
        f"user_features_{suffix}": users,
        f"video_features_basic_{suffix}": videos,
        f"video_features_statistic_{suffix}": videos,
    }
    root = f"KuaiRand-{release}"
    files = {f"{root}/data/{name}.csv": table.to_csv(index=False) for name, table in names.items()}
    return pack(folder / f"{root}.tar.gz", files | {f"{root}/LICENSE": "CC BY-SA"})


def kuairec(log_folder, folder, timed=True):
    """Every tenth row goes to the small matrix, and 7 of those lose their times."""
    log, users, videos = tables(log_folder)
    rows = log[["user_id", "video_id"]].assign(
        date=log["date"],
        timestamp=log["time_ms"] / 1000,
        watch_ratio=np.select([log["is_click"] > 0, log.index % 3 == 0], [2.5, 1], 0.4),
    )
    small, big = rows[::10].astype({"date": float}), rows.drop(index=rows.index[::10])
    small.loc[small.index[:7], ["date", "timestamp"]] = None
    names = {"big_matrix": big, "small_matrix": small}
    if not timed:
        names = {"small_matrix": rows.drop(columns=["date", "timestamp"])}
    tags = videos[["video_id"]].assign(feat=[f"[{tag}, 30]" for tag in videos["tag"]])
    names |= {"item_categories": tags, "user_features": users}
    files = {
        f"KuaiRec 2.0/data/{name}.csv": table.to_csv(index=False) for name, table in names.items()
    }
    return pack(folder / "KuaiRec.zip", files | {"__MACOSX/KuaiRec 2.0/big_matrix.csv": "\0"})


def movielens(log_folder, folder):
    log, users, videos = tables(log_folder)
    ratings = 2 + log["is_click"] * (1 + log["long_view"] + log["is_like"])
    columns = (log["user_id"], log["video_id"], ratings, log["time_ms"] // 1000)
    lines = {
        "ratings": ["::".join(map(str, row)) for row in zip(*columns, strict=True)][::-1],
        "users": [
            f"{user.user_id}::F::25::{user.onehot_feat1}::02460" for user in users.itertuples()
        ],
        "movies": [
            f'{video.video_id}::"Café: Two, The (1995)::Comedy|{video.tag}'
            for video in videos.itertuples()
        ],
    }
    files = {f"ml-1m/{name}.dat": "\n".join(rows).encode("latin-1") for name, rows in lines.items()}
    return pack(folder / "ml-1m.zip", files)
