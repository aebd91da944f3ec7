"""Collected trajectories in other libraries' formats.

An observation is the flat feature vector of the Gymnasium envs, and an action is a slate of item
indices. So a policy that is trained on them can be passed to `evaluate`.
"""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from gymnasium import spaces

from kuaisim.algorithms.training.collected import Collected
from kuaisim.core.errors import InputError, unknown
from kuaisim.core.paths import Location, PathLike, local_path
from kuaisim.core.temporary import temporary_folder
from kuaisim.envs.features import LIMIT, Features
from kuaisim.evaluation.off_policy.weighted_log import Array


class _Steps:
    """The requests as RLlib's columns, a file at a time."""

    def __init__(self, collected: Collected) -> None:
        self.collected, self._simulator = collected, collected.simulator()
        size = collected.env["slate_size"]
        self._features = Features(self._simulator.catalogue, size)
        self.observation_space = spaces.Box(-LIMIT, LIMIT, (self._features.width,), np.float32)
        self.action_space = spaces.MultiDiscrete([self._simulator.n_items] * size)

    def __iter__(self) -> Iterator[dict[str, Array]]:
        episodes = 0
        for part in self.collected.parts(self._simulator):
            assert part.reward is not None
            assert part.propensities is not None
            columns = {
                "eps_id": episodes + part.episodes,
                "t": torch.arange(len(part)) - part.first.nonzero()[part.episodes, 0],
                "obs": self._features(part.observation),
                "actions": part.slate,
                "rewards": part.reward,
                "new_obs": self._features(part.final_observation),
                "terminateds": part.terminated,
                "truncateds": part.truncated,
                "action_logp": part.propensities.log().sum(1).float(),
            }
            episodes += int(part.first.sum())
            yield {name: column.numpy() for name, column in columns.items()}


def _to_rllib(steps: _Steps, folder: Path) -> None:
    for number, columns in enumerate(steps):
        table = {
            name: pa.FixedShapeTensorArray.from_numpy_ndarray(values) if values.ndim > 1 else values
            for name, values in columns.items()
        }
        pq.write_table(pa.table(table), folder / f"part-{number:05}.parquet")


def _to_minari(steps: _Steps, folder: Path) -> None:
    try:
        import minari
        from minari.data_collector import EpisodeBuffer
        from minari.dataset.minari_storage import MinariStorage
    except ImportError:
        raise InputError("Minari is not installed. Install it as kuaisim[minari].") from None

    about = steps.collected.about
    storage = MinariStorage.new(folder / "data", steps.observation_space, steps.action_space)
    storage.update_metadata(
        {
            "dataset_id": folder.name,
            "minari_version": minari.__version__,
            "algorithm_name": about["policy"],
            "description": f"Trajectories of kuaisim's {about['task']} task.",
        }
    )
    for columns in steps:
        starts = (columns["t"] == 0).nonzero()[0][1:]
        pieces = zip(*(np.split(values, starts) for values in columns.values()), strict=True)
        episodes = (dict(zip(columns, piece, strict=True)) for piece in pieces)
        storage.update_episodes(
            EpisodeBuffer(
                observations=np.concatenate([episode["obs"], episode["new_obs"][-1:]]),
                actions=episode["actions"],
                rewards=episode["rewards"],
                terminations=episode["terminateds"],
                truncations=episode["truncateds"],
                infos={},
            )
            for episode in episodes
        )


FORMATS: dict[str, Callable[[_Steps, Path], None]] = {"minari": _to_minari, "rllib": _to_rllib}


def convert(trajectories: PathLike, to: str, out: PathLike) -> dict[str, spaces.Space[Array]]:
    """Write a new local folder, and return the `observation_space` and the `action_space`."""
    if to not in FORMATS:
        raise unknown("format", to, FORMATS)
    folder = local_path(out).absolute()
    Location.of(folder).check_persistent("Give an absolute --out.")
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} is not empty. Choose a new folder.")
    steps = _Steps(Collected(trajectories))
    folder.parent.mkdir(parents=True, exist_ok=True)
    with temporary_folder(folder.parent) as scratch:
        partial = Path(scratch, folder.name)
        partial.mkdir()
        FORMATS[to](steps, partial)
        partial.replace(folder)
    return {"observation_space": steps.observation_space, "action_space": steps.action_space}
