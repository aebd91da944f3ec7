"""Seeded logs in KuaiRand's layout, and the ground truth that they are drawn from.

A click's logit is the item's bias, plus the user's bias, plus the dot product of their latent
factors. The other behaviours almost always need a click first.
"""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from pydantic import Field, model_validator
from scipy.special import expit
from torch import Tensor

from kuaisim.core.errors import InputError
from kuaisim.core.paths import DiskFullError
from kuaisim.core.seeding import derive_seed
from kuaisim.core.settings import Neutral, Seed, Settings
from kuaisim.core.temporary import temporary_folder
from kuaisim.data.dataset import DAY_MS
from kuaisim.data.readers.kuairand import BEHAVIOURS, USER_FEATURES
from kuaisim.data.readers.rows import MAX_ROWS

LoggingPolicy = Literal["promotes", "random", "personalises", "personalises_wrongly"]

TOPICS = 12
GROUPS = 7
_FACTORS = 6
_F = len(BEHAVIOURS)
TRAITS = _FACTORS + _F
"""A user's or an item's traits are its latent factors, followed by a bias for each behaviour."""

# For each of BEHAVIOURS: its base logit given a click, and the weight of the dot product.
_BASE_LOGITS = (-0.3, 0.7, -3.2, -4.8, -5.5, -5.2, -5.5)
_MATCH_WEIGHTS = (1.0, 0.4, 0.6, 0.3, 0.3, 0.5, -0.8)
_WITHOUT_CLICK = 0.004
"""Without a click, the probability of every other behaviour is multiplied by this."""
_PERSONALISATION = 1.5
"""The weight of the dot product in the choice of a logging policy that personalises. It gives
about KuaiRand's gap in log-odds between the click rates of logged and of random items."""


@dataclass(frozen=True)
class SyntheticWorld:
    """Every user's and item's traits, and the observable features that correlate with them."""

    user_traits: Tensor  # (U, TRAITS)
    item_traits: Tensor  # (N, TRAITS)
    groups: NDArray[np.int64]
    """(U,) each user's group. The users of a group have similar factors."""
    topics: NDArray[np.int64]
    """(N,) each item's topic. The items of a topic have similar factors."""
    loyalty: NDArray[np.float64]
    """(U,) the logit of coming back on any one day."""
    exposure: NDArray[np.float64]
    """(N,) the probability that the logging policy `promotes` picks the item. It favours good
    ones."""
    mistaken_for: NDArray[np.int64]
    """(U,) the other user whose taste `personalises_wrongly` takes for the user's."""

    @classmethod
    def random(cls, users: int, items: int, rng: np.random.Generator) -> Self:
        groups = rng.integers(GROUPS, size=users)
        topics = rng.integers(TOPICS, size=items)
        user_factors = rng.normal(size=(GROUPS, _FACTORS))[groups]
        user_factors += 0.7 * rng.normal(size=user_factors.shape)
        item_factors = rng.normal(size=(TOPICS, _FACTORS))[topics]
        item_factors += 0.4 * rng.normal(size=item_factors.shape)
        item_biases = 0.5 * rng.normal(size=(items, _F))
        user_biases = 0.7 * rng.normal(size=(users, _F))
        exposure = np.exp(0.8 * rng.normal(size=items) + 0.5 * item_biases[:, 0])
        user_factors /= _FACTORS**0.5
        item_factors *= 0.7
        loyalty = rng.normal(0.1, 0.8, size=users)
        cycle = rng.permutation(users)
        return cls(
            user_traits=torch.tensor(np.hstack([user_factors, user_biases])).float(),
            item_traits=torch.tensor(np.hstack([item_factors, item_biases])).float(),
            groups=groups,
            topics=topics,
            loyalty=loyalty,
            exposure=exposure / exposure.sum(),
            mistaken_for=np.roll(cycle, 1)[cycle.argsort()],
        )

    def exposure_of(self, users: NDArray[np.int64], policy: LoggingPolicy) -> NDArray[np.float64]:
        """(B,) users -> (B, N) the probability that the logging policy picks each item."""
        shape = (len(users), len(self.exposure))
        if policy == "random":
            return np.full(shape, 1 / len(self.exposure))
        if policy == "promotes":
            return np.broadcast_to(self.exposure, shape)
        assumed = users if policy == "personalises" else self.mistaken_for[users]
        factors = _PERSONALISATION * self.user_traits.numpy()[assumed, :_FACTORS]
        item_factors = self.item_traits.numpy()[:, :_FACTORS].T.copy()
        weights = self.exposure * np.exp(np.einsum("bd,dn->bn", factors, item_factors))
        return np.asarray(weights / weights.sum(1, keepdims=True))


def true_probabilities(users: Tensor, items: Tensor, shifts: Tensor | None = None) -> Tensor:
    """(B, TRAITS) users and (B or 1, K, TRAITS) items -> (B, K, F) marginal probabilities.

    Any `shifts` are added to the logits of the first behaviours, and only those are returned.
    """
    probabilities = _probabilities(users, items)
    if shifts is None:
        click = probabilities[..., :1]
        return torch.cat([click, probabilities[..., 1:] * _gate(click)], -1)
    clicked, unclicked = (
        ((share * probabilities[..., : shifts.shape[-1]]).logit() + shifts).sigmoid()
        for share in (1, _WITHOUT_CLICK)
    )
    click = clicked[..., :1]
    return torch.cat([click, unclicked.lerp(clicked, click)[..., 1:]], -1)


def true_feedback(users: Tensor, items: Tensor, noise: Tensor) -> Tensor:
    """Like `true_probabilities`, but draw zeros and ones from (B, K, F) uniform numbers."""
    probabilities = _probabilities(users, items)
    click = (noise[..., :1] < probabilities[..., :1]).float()
    return torch.cat([click, (noise[..., 1:] < probabilities[..., 1:] * _gate(click)).float()], -1)


def _probabilities(users: Tensor, items: Tensor) -> Tensor:
    """Return the probability of a click, and then of each other behaviour given a click."""
    match = items[..., :_FACTORS] @ users[:, :_FACTORS, None]
    biases = users[:, None, _FACTORS:] + items[..., _FACTORS:] + users.new_tensor(_BASE_LOGITS)
    return (biases + match * users.new_tensor(_MATCH_WEIGHTS)).sigmoid()


def _gate(click: Tensor) -> Tensor:
    """Return the factor on the other behaviours, given a click's label or its probability."""
    return click + (1 - click) * _WITHOUT_CLICK


_FIRST_DAY = pd.Timestamp("2022-04-08")
_SATISFACTION = 1.0
"""How much a session's click rate adds to the logit of coming back."""
_PAIRS_AT_ONCE = 2**20
_MAX_IDS = 10_000_000
_MAX_ROWS_PER_DAY = 20_000_000
"""A day's rows are in memory together."""
_LEAST_ROW_BYTES = 41
"""The length of a row whose ids have one digit each."""
_RANDOM_LOG = "log_random_synthetic.csv"


class SyntheticLog(Settings):
    """A log's size and seed. It has about users x days x rows_per_session / 2 rows."""

    users: int = Field(2000, ge=1, le=_MAX_IDS)
    items: int = Field(500, ge=1, le=_MAX_IDS)
    days: int = Field(14, ge=1, le=10_000)
    rows_per_session: float = Field(4, ge=1, le=MAX_ROWS)
    seed: Seed = 0
    platform: Annotated[LoggingPolicy, Neutral("promotes")] = "promotes"
    """The logging policy, which chooses the logged items. The world is the same under each."""
    random_rows: Annotated[int, Neutral(0)] = Field(0, ge=0, le=MAX_ROWS)
    """The size of a second log, whose users, items and days are drawn uniformly."""

    @property
    def _rows_per_day(self) -> float:
        return self.users * self.rows_per_session / 2

    @model_validator(mode="after")
    def _within_the_row_limit(self) -> Self:
        if self._rows_per_day > _MAX_ROWS_PER_DAY:
            raise InputError(
                f"the log would have about {self._rows_per_day:,.0f} rows a day, and the limit "
                f"is {_MAX_ROWS_PER_DAY:,}. Ask for fewer users, or for shorter sessions."
            )
        return self

    def world(self) -> SyntheticWorld:
        """Return the ground truth. Its users and items are indexed by their ids in the log."""
        return SyntheticWorld.random(self.users, self.items, self._rng("world"))

    def write(self, folder: Path) -> int:
        """Write `folder/data/*.csv` and return the standard log's row count.

        Only a synthetic log is replaced, and only once the new one is whole.
        """
        data = folder / "data"
        if folder.is_file() or any(
            not path.name.endswith("_synthetic.csv") for path in data.glob("*.csv*")
        ):
            raise InputError(f"{folder} already holds other data. Choose a new folder.")
        nearest = next(path for path in (data, *data.absolute().parents) if path.exists())
        self._check_room(nearest)
        with temporary_folder(nearest) as scratch:
            rows = self._write_files(scratch)
            data.mkdir(parents=True, exist_ok=True)
            (data / _RANDOM_LOG).unlink(missing_ok=True)
            for file in list(scratch.iterdir()):
                file.replace(data / file.name)
        return rows

    def _check_room(self, folder: Path) -> None:
        needed = _LEAST_ROW_BYTES * (self._rows_per_day * self.days + self.random_rows)
        free = shutil.disk_usage(folder).free
        if needed > free:
            raise DiskFullError(
                f"the log needs about {needed / 1e6:,.0f} MB or more, and {folder} has "
                f"{free / 1e6:,.0f} MB free. Free some space there, or make a smaller log."
            )

    def _write_files(self, folder: Path) -> int:
        world = self.world()
        self._users(world).to_csv(folder / "user_features_synthetic.csv", index=False)
        self._videos(world).to_csv(folder / "video_features_basic_synthetic.csv", index=False)
        if self.random_rows:
            _write_days(folder / _RANDOM_LOG, self._random_days(world))
        return _write_days(folder / "log_standard_synthetic.csv", self._days(world))

    def _days(self, world: SyntheticWorld) -> Iterator[pd.DataFrame]:
        rng = self._rng("log")
        hazards = expit(world.loyalty)
        for day in pd.date_range(_FIRST_DAY, periods=self.days):
            visitors = np.flatnonzero(rng.random(self.users) < hazards)
            lengths = 1 + rng.poisson(self.rows_per_session - 1, len(visitors))
            users = visitors.repeat(lengths)
            items = self._shown(world, visitors, lengths, rng)
            table = _responses(world, day, users, items, rng)
            click_rates = np.bincount(users, table["is_click"], self.users)[visitors] / lengths
            hazards[visitors] = expit(world.loyalty[visitors] + _SATISFACTION * (click_rates - 0.5))
            yield table

    def _shown(
        self,
        world: SyntheticWorld,
        visitors: NDArray[np.int64],
        lengths: NDArray[np.int64],
        rng: np.random.Generator,
    ) -> NDArray[np.int64]:
        """Draw the items that each visitor in turn is shown, as many as `lengths` says."""
        if self.platform == "promotes":
            return rng.choice(self.items, int(lengths.sum()), p=world.exposure)
        if self.platform == "random" or not len(visitors):
            return rng.integers(self.items, size=int(lengths.sum()))
        shown = []
        step = max(1, _PAIRS_AT_ONCE // self.items)
        for start in range(0, len(visitors), step):
            part = slice(start, start + step)
            cumulative = world.exposure_of(visitors[part], self.platform).cumsum(1)[:, :-1]
            for bounds, length in zip(cumulative, lengths[part], strict=True):
                shown.append(bounds.searchsorted(rng.random(length)))
        return np.concatenate(shown)

    def _random_days(self, world: SyntheticWorld) -> Iterator[pd.DataFrame]:
        rng = self._rng("random log")
        sizes = rng.multinomial(self.random_rows, np.full(self.days, 1 / self.days))
        for day, size in zip(pd.date_range(_FIRST_DAY, periods=self.days), sizes, strict=True):
            users = rng.integers(self.users, size=size)
            items = rng.integers(self.items, size=size)
            yield _responses(world, day, users, items, rng)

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


def _responses(
    world: SyntheticWorld,
    day: pd.Timestamp,
    users: NDArray[np.int64],
    items: NDArray[np.int64],
    rng: np.random.Generator,
) -> pd.DataFrame:
    """Draw a time and the feedback for each pair of a user and an item that is shown on a day."""
    noise = torch.from_numpy(rng.random((len(users), 1, len(BEHAVIOURS))))
    feedback = true_feedback(world.user_traits[users], world.item_traits[items][:, None], noise)
    return pd.DataFrame(
        {
            "user_id": users,
            "video_id": items,
            "date": day.strftime("%Y%m%d"),
            "time_ms": int(day.timestamp()) * 1000 + rng.integers(DAY_MS, size=len(users)),
            **dict(zip(BEHAVIOURS.names, feedback[:, 0].numpy().astype(np.int8).T, strict=True)),
        }
    )


def _write_days(path: Path, days: Iterator[pd.DataFrame]) -> int:
    rows = 0
    with path.open("w", newline="") as stream:
        for day, table in enumerate(days):
            table.to_csv(stream, index=False, header=day == 0)
            rows += len(table)
    return rows
