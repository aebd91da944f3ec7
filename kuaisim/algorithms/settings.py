"""The settings that the algorithms' own settings extend."""

from typing import Annotated

from pydantic import Field, field_validator

from kuaisim.algorithms.encoders import ENCODERS
from kuaisim.core.plugins.loading import Choice
from kuaisim.core.settings import Neutral, RewardWeights, Settings
from kuaisim.envs.settings import MAX_USERS


class AlgorithmSettings(Settings):
    """Settings for collecting and batching experience. Every algorithm's settings extend these.

    It is a frozen pydantic model. Each field of a subclass is a key under the algorithm in an
    experiment file.

    Example:
        ```python
        from kuaisim.extend import AlgorithmSettings


        class Settings(AlgorithmSettings):
            lr: float = 1e-3


        print(Settings(gamma=0.5))
        ```
    """

    gamma: float = Field(0.9, ge=0, le=1)
    """The discount, as the task applies it. The listwise task has none."""
    reward: RewardWeights = None
    """The reward weights to train on in place of the env's. Users and metrics do not change."""
    users: int = Field(256, ge=1, le=MAX_USERS)
    """The number of users that each runner or worker steps together."""
    steps_per_sync: int = Field(8, ge=1, le=1000)
    """The number of steps between two rounds of updates."""
    batch_size: int = Field(256, ge=1, le=1_000_000)
    """The number of rows in an update. Each worker has this many, and separate learners share them.
    Without replay, it is a minimum."""
    weight_averaging: float = Field(0.1, ge=0, le=1)
    """The policy's weights are averaged over about this last share of training. 0 turns it off."""
    init: Annotated[str | None, Neutral(None), Field(min_length=1)] = None
    """The policy to start from: another label of the experiment, or a saved policy's folder."""


class NetworkSettings(AlgorithmSettings):
    """Settings for an algorithm that encodes its observations with `make_encoder`.

    Example:
        ```python
        from kuaisim.extend import NetworkSettings


        class Settings(NetworkSettings):
            lr: float = 1e-3


        print(Settings(encoder={"name": "gru", "length": 20}))
        ```
    """

    encoder: Choice = "pooled"
    """The state encoder: a built-in name, or `package.module:Class`."""

    @field_validator("encoder", mode="before")
    @classmethod
    def _encoder(cls, given: object) -> object:
        return ENCODERS.parse(given) if given else given


class ReplaySettings(NetworkSettings):
    """Settings for an algorithm whose `learns_from` is `replay`.

    Example:
        ```python
        from kuaisim.extend import ReplaySettings


        class Settings(ReplaySettings):
            tau: float = 0.01


        print(Settings(replay_size=50_000))
        ```
    """

    updates_per_step: float = Field(1, gt=0, le=100)
    """The number of updates for each step of one worker's or runner's users."""
    replay_size: int = Field(100_000, ge=1, le=10_000_000)
    """The replay buffer's capacity in rows."""
    warmup: int = Field(2048, ge=0)
    """The number of user-steps before the first update. Each worker takes this many."""


class GroupSettings(NetworkSettings):
    """Settings for an algorithm whose `learns_from` is `groups`.

    Example:
        ```python
        from kuaisim.extend import GroupSettings


        class Settings(GroupSettings):
            lr: float = 1e-3


        print(Settings(group_size=16, steps_per_sync=5))
        ```
    """

    users: int = Field(256, ge=2, le=MAX_USERS)
    """The number of rollouts that each runner or worker steps together."""
    group_size: int = Field(8, ge=2, le=MAX_USERS)
    """The number of rollouts of each drawn user. If it does not divide `users`, the last group is
    smaller."""
    steps_per_sync: int = Field(1, ge=1, le=1000)
    """The most requests in a rollout. The user then goes on from one of their rollouts."""


LOG = "log"
"""As `data`, this names the training rows of the simulator's own log."""


class DataSettings(NetworkSettings):
    """Settings for an algorithm that can learn from stored requests, and take no step."""

    data: Annotated[str | None, Neutral(None), Field(min_length=1)] = None
    """A folder from `kuaisim collect`, or `log`. With none, it learns in the simulator."""


class OfflineSettings(ReplaySettings, DataSettings):
    """Settings for an algorithm that always learns offline. Replay shuffles the stored requests.

    Example:
        ```python
        from kuaisim.extend import OfflineSettings


        class Settings(OfflineSettings):
            lr: float = 1e-3


        print(Settings(data="logs/popular"))
        ```
    """

    data: str = Field(LOG, min_length=1)
    """A folder from `kuaisim collect`, or `log` for the training rows of the simulator's log."""


def data_of(settings: Settings) -> str | None:
    """Return what an offline learner trains on, or None for any other policy."""
    return settings.data if isinstance(settings, DataSettings) else None


def init_of(settings: Settings) -> str | None:
    """Return the label or the folder that a learner starts from, if it has one."""
    return settings.init if isinstance(settings, AlgorithmSettings) else None
