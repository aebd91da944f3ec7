"""Seeded logs of any size, drawn from a `SyntheticWorld` and written in KuaiRand's layout."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from pydantic import Field
from scipy.special import expit

from kuaisim.core.errors import InputError
from kuaisim.core.seeding import derive_seed
from kuaisim.core.settings import Seed, Settings
from kuaisim.data.readers.kuairand import BEHAVIOURS, USER_FEATURES
from kuaisim.data.readers.rows import DAY_MS
from kuaisim.data.synthetic_world import SyntheticWorld, true_feedback

_FIRST_DAY = pd.Timestamp("2022-04-08")
_SATISFACTION = 1.0
"""How much a session's click rate adds to the logit of coming back."""


class SyntheticLog(Settings):
    """A log's size and seed. It has about users x days x rows_per_session / 2 rows."""

    users: int = Field(2000, ge=1)
    items: int = Field(500, ge=1)
    days: int = Field(14, ge=1)
    rows_per_session: float = Field(4, ge=1)
    seed: Seed = 0

    def world(self) -> SyntheticWorld:
        """Return the ground truth. Its users and items are indexed by their ids in the log."""
        return SyntheticWorld.random(self.users, self.items, self._rng("world"))

    def write(self, folder: Path) -> int:
        """Write `folder/data/*.csv` and return the row count. Only a synthetic log is replaced."""
        data = folder / "data"
        if folder.is_file() or any(
            not path.name.endswith("_synthetic.csv") for path in data.glob("*.csv*")
        ):
            raise InputError(f"{folder} already holds other data. Choose a new folder.")
        data.mkdir(parents=True, exist_ok=True)
        world = self.world()
        self._users(world).to_csv(data / "user_features_synthetic.csv", index=False)
        self._videos(world).to_csv(data / "video_features_basic_synthetic.csv", index=False)
        rows = 0
        with (data / "log_standard_synthetic.csv").open("w", newline="") as stream:
            for day, table in enumerate(self._days(world)):
                table.to_csv(stream, index=False, header=day == 0)
                rows += len(table)
        return rows

    def _days(self, world: SyntheticWorld) -> Iterator[pd.DataFrame]:
        rng = self._rng("log")
        hazards = expit(world.loyalty)
        for day in pd.date_range(_FIRST_DAY, periods=self.days):
            visitors = np.flatnonzero(rng.random(self.users) < hazards)
            lengths = 1 + rng.poisson(self.rows_per_session - 1, len(visitors))
            users = visitors.repeat(lengths)
            items = rng.choice(self.items, len(users), p=world.exposure)
            noise = torch.from_numpy(rng.random((len(users), 1, len(BEHAVIOURS))))
            feedback = true_feedback(
                world.user_traits[users], world.item_traits[items][:, None], noise
            )[:, 0].numpy()
            click_rates = np.bincount(users, feedback[:, 0], self.users)[visitors] / lengths
            hazards[visitors] = expit(world.loyalty[visitors] + _SATISFACTION * (click_rates - 0.5))
            midnight = int(day.timestamp()) * 1000
            yield pd.DataFrame(
                {
                    "user_id": users,
                    "video_id": items,
                    "date": day.strftime("%Y%m%d"),
                    "time_ms": midnight + rng.integers(DAY_MS, size=len(users)),
                    **dict(zip(BEHAVIOURS.names, feedback.astype(np.int8).T, strict=True)),
                }
            )

    def _users(self, world: SyntheticWorld) -> pd.DataFrame:
        """Build the user features. Two of them are informative, and the rest are noise."""
        rng = self._rng("users")
        noise = {name: rng.integers(3, size=self.users) for name in USER_FEATURES}
        return pd.DataFrame({"user_id": np.arange(self.users), **noise}).assign(
            user_active_degree=np.where(world.loyalty > 0, "high_active", "low_active"),
            onehot_feat1=world.groups,
        )

    def _videos(self, world: SyntheticWorld) -> pd.DataFrame:
        """Build the video features. The tag is the item's topic, and the rest are noise."""
        rng = self._rng("videos")
        return pd.DataFrame(
            {
                "video_id": np.arange(self.items),
                "video_type": "NORMAL",
                "upload_type": rng.choice(["ShortImport", "LongImport", "Web"], self.items),
                "video_duration": rng.lognormal(11, 0.8, self.items).round(),
                "music_type": rng.choice([4, 8, 9], self.items),
                "tag": world.topics,
            }
        )

    def _rng(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng(derive_seed(self.seed, "synthetic", purpose))
