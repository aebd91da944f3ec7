"""The folder that `kuaisim collect` writes.

It holds Parquet files of whole episodes. The names of its other entries begin with `_`, so pandas
and Spark skip them: a manifest, which is written last, the simulator, and any candidates.
"""

import hashlib
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, Self

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import pad

from kuaisim.core.errors import InputError
from kuaisim.core.paths import Location, PathLike
from kuaisim.core.seeding import digest, tensor_digest
from kuaisim.core.serialization import MANIFEST, Format
from kuaisim.data.files.id_tables import table_content
from kuaisim.data.history import Histories
from kuaisim.envs.base import TaskEnv
from kuaisim.ranking.seen import carried_over, with_earlier
from kuaisim.simulator.observation import (
    GAP,
    HISTORY,
    REQUEST,
    SESSION,
    WIDTH,
    append,
    observations_before,
)
from kuaisim.simulator.simulator import Simulator, load_simulator

_LOGGED_EPISODE = 10
"""A user's logged rows are cut into episodes of this many slates' worth."""


@dataclass(frozen=True)
class LoggedRequests:
    """R requests of whole episodes, each in order. Fields mean what they do in `Step`."""

    observation: Tensor
    final_observation: Tensor
    slate: Tensor
    feedback: Tensor
    amounts: Tensor
    terminated: Tensor
    truncated: Tensor
    session_end: Tensor
    return_day: Tensor
    reward: Tensor | None = None
    """It is None for a real log's rows."""
    propensities: Tensor | None = None
    """(R, K) the probability with which each item was shown, or None for a real log's rows."""

    def __len__(self) -> int:
        return len(self.slate)

    @property
    def first(self) -> Tensor:
        """(R,) true where an episode begins."""
        return (self.terminated | self.truncated).roll(1)

    @property
    def episodes(self) -> Tensor:
        """(R,) the number of each request's episode, from 0."""
        return self.first.cumsum(0) - 1

    def select(self, rows: Tensor | slice) -> Self:
        columns = {name: column[rows] for name, column in vars(self).items() if column is not None}
        return type(self)(**columns)

    def with_sessions(self, env: TaskEnv) -> Self:
        """Add each session's earlier items to the observations, as `env.with_session` would."""
        count, size = env.cohort.earlier.shape[1], self.slate.shape[1]
        if not (count and len(self)):
            return self
        # Row r is the `count` items that end H items before request r's.
        shown = pad(self.slate.int().flatten(), (HISTORY + count, 0))
        earlier = shown.unfold(0, count, size)[: len(self)]
        before = with_earlier(self.observation, earlier, size)
        after = carried_over(before, self.final_observation, size)
        return replace(self, observation=before, final_observation=after)

    @classmethod
    def of_frame(
        cls,
        frame: pd.DataFrame,
        outcomes: Sequence[str],
        simulator: Simulator,
        is_cold_start: bool = False,
    ) -> Self:
        """Read what `collect` writes. `outcomes` names the behaviours' and the amounts' columns."""
        size = int(frame["position"].max()) + 1
        catalogue = simulator.catalogue
        heads = frame.iloc[::size]
        names = ("terminated", "truncated", "session_end", "return_day", "reward")
        of_request = {name: torch.tensor(heads[name].to_numpy()) for name in names}
        codes, items = pd.factorize(frame["item_id"])
        slate = catalogue.item_indices(items)[torch.tensor(codes)].view(-1, size)
        values = torch.tensor(frame[list(outcomes)].to_numpy("float32")).view(*slate.shape, -1)
        feedback, amounts = values.tensor_split([len(catalogue.behaviours)], 2)

        steps = torch.tensor(heads["request"].to_numpy())
        histories = simulator.histories
        users = catalogue.user_indices(heads["user_id"].iloc[(steps == 0).numpy()])
        before, after = torch.zeros(2, len(slate), WIDTH, dtype=torch.int32)
        lengths = torch.zeros_like(users) if is_cold_start else histories.lengths[users]
        before[steps == 0] = observations_before(histories, users, lengths)
        returns = (of_request["return_day"] > 0) & ~of_request["terminated"]
        for step in range(int(steps.max()) + 1):
            rows = (steps == step).nonzero()[:, 0]
            if step > 0:
                before[rows] = after[rows - 1]
            new = append(before[rows], slate[rows], feedback[rows])
            back = returns[rows]
            # A user who comes back begins the next session, at its request 0.
            new[:, REQUEST] = torch.where(back, 0, new[:, REQUEST] + 1)
            new[:, SESSION] += back
            new[:, GAP] = of_request["return_day"][rows].where(back, new[:, GAP])
            after[rows] = new
        propensities = torch.tensor(frame["propensity"].to_numpy()).view(-1, size)
        return cls(before, after, slate, feedback, amounts, **of_request, propensities=propensities)

    @classmethod
    def of_log(
        cls, histories: Histories, past_lengths: Tensor, rows: Tensor, slate_size: int
    ) -> Self:
        """Treat each of these rows as a request of one item. They are all of some users' rows.

        A log does not show that a user left for good, so its episodes end by truncation.
        An observation has only the rows that `past_lengths` counts, and so none of the same time.
        """
        users = histories.users[rows]
        positions = histories.positions[rows]
        slate = histories.items[rows, None]
        feedback = histories.feedback[rows, None].float()
        before = observations_before(histories, users, past_lengths[rows])
        after = append(before, slate, feedback)
        within = positions % (_LOGGED_EPISODE * slate_size)
        before[:, REQUEST] = within // slate_size
        after[:, REQUEST] = (within + 1) // slate_size
        last = (within.roll(-1) == 0) | (users.roll(-1) != users)
        amounts = feedback[..., :0] if histories.amounts is None else histories.amounts[rows, None]
        never = torch.zeros_like(last)
        return cls(
            before,
            after,
            slate,
            feedback,
            amounts.float(),
            terminated=never,
            truncated=last,
            session_end=last,
            return_day=never.long(),
        )


FORMAT = Format("trajectories", version=2, remake="kuaisim collect")
"""In version 1, an item was new again once it had left the last 50, even in the same session."""
_ABOUT = "_about"
_SIMULATOR = "_simulator"
_UNFINISHED = "_unfinished"
"""This file marks a folder that is being written, or whose writing was interrupted."""


class Collected:
    """An opened folder of trajectories. Its files are read one at a time."""

    def __init__(self, folder: PathLike | Location) -> None:
        self.folder = Location.of(folder)
        if not is_collected(self.folder):
            raise InputError(
                f"{self.folder} is not a finished folder of trajectories. Check the path, or make "
                "one with `kuaisim collect`."
            )
        bundle = FORMAT.read(self.folder / _ABOUT)
        self.about = bundle.about
        self.checksum = bundle.checksum[:16]
        self.pays_once: bool = (
            bundle.manifest["version"] > 1 and self.about["env"]["repeats"] == "ignored"
        )
        """Whether its sessions paid for an item only once, so that policies skipped them all."""

    def __len__(self) -> int:
        """Count the files."""
        return len(self.about["files"])

    @property
    def env(self) -> dict[str, Any]:
        """The env's settings, in which a table of candidates is the copy in this folder."""
        env = dict(self.about["env"])
        if isinstance(env["candidates"], str):
            env["candidates"] = str(self.folder / "_candidates" / Path(env["candidates"]).name)
        return env

    def simulator(self) -> Simulator:
        return load_simulator(self.folder / _SIMULATOR)

    def part(self, number: int, simulator: Simulator) -> LoggedRequests:
        file = self.folder / _part_name(number)
        content = file.read() or b""
        if hashlib.sha256(content).hexdigest() != self.about["files"][number]:
            raise InputError(f"{file} is missing or has changed. Copy it again, or collect anew.")
        frame = pd.read_parquet(io.BytesIO(content))
        is_cold_start = self.about["env"].get("history") == "none"
        return LoggedRequests.of_frame(frame, self.about["outcomes"], simulator, is_cold_start)

    def parts(self, simulator: Simulator) -> Iterator[LoggedRequests]:
        return (self.part(number, simulator) for number in range(len(self)))


def is_collected(folder: Location) -> bool:
    return not folder.is_file() and (folder / _ABOUT / MANIFEST).is_file()


def log_digest(simulator: Simulator) -> str:
    """Digest what a request's observation is made from. Every fit of one log has the same."""
    rows = simulator.histories
    catalogue = simulator.catalogue
    ids = [catalogue.user_ids.astype(str).tolist(), catalogue.item_ids.astype(str).tolist()]
    names = [simulator.behaviours, simulator.amounts]
    return digest([ids, names, tensor_digest(rows.users, rows.items, rows.feedback)])[:16]


def check_free(folder: Location) -> None:
    """Refuse a folder that holds anything but the remains of an interrupted `collect`."""
    folder.check_persistent("Give --out an absolute path or a URI.")
    if is_collected(folder):
        raise InputError(f"{folder} already holds trajectories. Choose another, or delete it.")
    if folder.is_file() or _holds_other_files(folder):
        raise InputError(f"{folder} holds something else. Choose a new or empty folder.")


def _holds_other_files(folder: Location) -> bool:
    names = [name for name in folder.names() if not name.startswith(".")]
    return bool(names) and _UNFINISHED not in names


def write_collected(
    folder: Location, simulator: Simulator, about: Mapping[str, Any], files: Iterable[bytes]
) -> None:
    """Write these Parquet files, the candidates and the simulator, and last the manifest."""
    files = iter(files)
    first = next(files)  # Most errors show here, before anything is written.
    (folder / _UNFINISHED).write(b"")
    for name in folder.names():
        if re.fullmatch(r"trajectories-\d{5}\.parquet", name):
            (folder / name).delete()
    env = dict(about["env"])
    checksums = []
    given = env["candidates"]
    if isinstance(given, pd.DataFrame):
        env["candidates"] = "candidates.parquet"
        (folder / "_candidates" / env["candidates"]).write(given.to_parquet())
    elif isinstance(given, str):
        env["candidates"] = Path(Location.of(given).path).name
        (folder / "_candidates" / env["candidates"]).write(table_content(given, "candidates"))
    for number, content in enumerate(chain([first], files)):
        (folder / _part_name(number)).write(content)
        checksums.append(hashlib.sha256(content).hexdigest())
    simulator.save(folder / _SIMULATOR)
    origin = {"simulator": simulator.checksum, "log": log_digest(simulator)}
    FORMAT.write(
        folder / _ABOUT, FORMAT.pack({**about, **origin, "env": env, "files": checksums}, {})
    )
    (folder / _UNFINISHED).delete()


def _part_name(number: int) -> str:
    return f"trajectories-{number:05}.parquet"
