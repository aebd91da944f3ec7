"""A small KuaiRec, in which each user likes the good videos of their own tags."""

import numpy as np
import pandas as pd

USERS, VIDEOS, TAGS = 40, 240, 6
"""Of the small matrix. Ids are spread out, and there are 400 users and 300 videos in all."""


def tables():
    rng = np.random.default_rng(0)
    tags = [sorted({0, *rng.integers(1, TAGS, 2).tolist()}) for _ in range(300)]
    has = np.array([[tag in own for tag in range(TAGS)] for own in tags])
    logits = rng.normal(-4, 1, 300) + 2.5 * has.T[rng.integers(1, TAGS, 400)]
    cells = pd.MultiIndex.from_product([range(400), range(300)], names=["user_id", "video_id"])
    cells = cells.to_frame(index=False)
    cells["watch_ratio"] = np.where(rng.logistic(size=logits.shape) < logits, 2.5, 2.0).flatten()
    inside = (cells["user_id"] < USERS) & (cells["video_id"] < VIDEOS)
    cells[["user_id", "video_id"]] *= 3
    categories = pd.DataFrame({"video_id": range(0, 900, 3), "feat": map(str, tags)})
    return cells[inside], cells[~inside], categories


def write(folder, official=False):
    small, big, categories = tables()
    files = {"data/small_matrix": small, "data/big_matrix": big}
    if not official:
        files = {
            "labels/small_positives": small[small["watch_ratio"] > 2].iloc[::-1, :2],
            "labels/small_videos": small[["video_id"]].drop_duplicates(),
            "labels/big_positives_sample": big[big["watch_ratio"] > 2].iloc[:, :2],
        }
    users = pd.DataFrame({"user_id": range(0, 1200, 3)})
    for name, table in (
        files | {"data/item_categories": categories, "data/user_features": users}
    ).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        table.to_csv(folder / f"{name}.csv", index=False)
    return folder
