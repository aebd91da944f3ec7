"""A trained policy: stored without pickle, and usable without Ray or the simulator."""

import json
import re
from collections.abc import Iterable, Mapping
from copy import copy
from pathlib import PurePosixPath
from typing import Any, Self, cast
from urllib.parse import unquote
from warnings import warn

import pandas as pd
import torch
from pydantic import Field
from torch import Tensor

from kuaisim.algorithms.base import Algorithm, Problem
from kuaisim.algorithms.fixed import EXPORTED
from kuaisim.algorithms.registry import algorithm_named
from kuaisim.core.credentials import without_credentials
from kuaisim.core.errors import InputError, ResultWarning
from kuaisim.core.paths import Location, PathLike
from kuaisim.core.plugins.loading import is_plugin
from kuaisim.core.plugins.sources import plugins_in, source_digest
from kuaisim.core.serialization import Format
from kuaisim.core.settings import Settings
from kuaisim.policies.serving import Items, ServingRequests, rank
from kuaisim.ranking.candidates import Candidates
from kuaisim.simulator.catalogue import Catalogue

_CANDIDATES = re.compile(r"/(candidates/[0-9a-f]+/[^/?]+)(\?.*)?$")
_POLICY = re.compile(r"/(trials/\w+|artifacts/\w+/artifacts)/policy$")


def with_present_paths(about: dict[str, Any], folder: Location) -> dict[str, Any]:
    """Return the manifest's `about` for the policy in this folder.

    A trial's policy names its experiment's copy of the candidates by an absolute path. If storage
    has been moved or copied, it gets the copy that came with it. Credentials, which earlier
    releases stored in URIs, are removed.
    """
    about = about | {key: without_credentials(about[key]) for key in ("settings", "origin")}
    env = about["origin"].get("env", {})
    stored = str(env.get("candidates"))
    copy = _CANDIDATES.search(stored)
    experiment, is_in_storage = _POLICY.subn("", str(PurePosixPath(folder.resolve().path)))
    if copy and is_in_storage:
        name = unquote(copy[1]) if "://" in stored else copy[1]
        beside = Location(experiment, folder.uri) / name
        if beside.is_file():
            env["candidates"] = str(beside)
    return about


FORMAT = Format("policy", version=2, remake="kuaisim run")
"""Version 2 adds the heuristic baselines, RLlib's policies, `indexed`, amounts and item ages."""


class Policy:
    """A trained policy, as `load_policy` returns it. It needs neither Ray nor the simulator.

    Example:
        ```python
        policy = kuaisim.export("best_rate", "sims/kuairand")
        user_id = policy.catalogue.user_ids[0]
        print(policy.recommend(user_id, k=10, exclude=[1, 2]))
        ```
    """

    def __init__(
        self, about: dict[str, Any], catalogue: Catalogue, weights: Mapping[str, Tensor]
    ) -> None:
        self._about, self.catalogue, self._weights = about, catalogue, weights
        """The `Catalogue` of the users and items that it was trained on."""
        self.origin: dict[str, Any] = about["origin"]
        """The simulator's checksum, and the task, env and evaluation settings of its run."""
        self.slate_size: int = about["slate_size"]
        """K, the number of items in its slates."""
        self.action_kind: str = about["action"]
        """What `act` returns: `slate`, `hyper` or `fusion`."""
        self.indexed: bool = about.get("indexed", False)
        self._algorithm = self._build(candidates=None)

    def _build(self, candidates: Candidates | None) -> Algorithm:
        about = self._about
        algorithm_type = EXPORTED.get(about["algorithm"]) or algorithm_named(about["algorithm"])
        weights = torch.tensor(about["reward_weights"])
        skips_history = self.origin.get("env", {}).get("preset") != "paper"
        problem = Problem(
            self.catalogue,
            self.slate_size,
            self.action_kind,
            weights,
            skips_history,
            candidates,
            self.indexed,
        )
        stored = algorithm_type.settings_type.neutral_values() | about["settings"]
        settings = algorithm_type.settings_type.parse(stored, about["algorithm"])
        algorithm = algorithm_type.build(settings, problem, seed=0).for_acting()
        try:
            algorithm.load_state_dict(self._weights)
        except RuntimeError:
            raise InputError(
                f"the networks of {about['algorithm']} have changed since this policy was saved. "
                "Restore that version of its source, or train it again."
            ) from None
        return algorithm

    @property
    def candidates(self) -> Candidates | None:
        return self._algorithm.problem.candidates

    @property
    def plugins(self) -> list[str]:
        return list(self._about.get("plugin_sources", {}))

    def restricted(self, candidates: Candidates | None) -> Self:
        """Return the same policy with these as its algorithm's `problem.candidates`."""
        if candidates is self.candidates:
            return self
        policy = copy(self)
        policy._algorithm = self._build(candidates)
        return policy

    @classmethod
    def assemble(
        cls,
        name: str,
        algorithm: Algorithm,
        weights: Mapping[str, Tensor],
        origin: Mapping[str, Any],
    ) -> Self:
        """Build a policy from `algorithm`, whose registry name is `name`, and from `weights`."""
        about = {
            "algorithm": name,
            "settings": algorithm.settings.model_dump(),
            "slate_size": algorithm.problem.slate_size,
            "action": algorithm.problem.action,
            "reward_weights": algorithm.problem.reward_weights.tolist(),
            "indexed": algorithm.problem.indexed,
            "origin": origin,
        }
        if plugins := plugins_in([name, about["settings"], origin.get("env")]).values():
            about["plugin_sources"] = {plugin: source_digest(plugin) for plugin in plugins}
        acting = algorithm.acting_weights(weights).items()
        weights = {key: tensor.detach().cpu().clone() for key, tensor in acting}
        # Going through JSON makes a new policy and its reloaded copy equal.
        return cls(json.loads(json.dumps(about)), algorithm.problem.catalogue, weights)

    def save(self, path: PathLike | Location) -> None:
        """Write the policy to a folder or URI, which `load_policy` can open."""
        about, parts = self.catalogue.stored()
        FORMAT.write(path, FORMAT.pack(about | self._about, {**parts, "weights": self._weights}))

    def source_notes(self, env: Mapping[str, Any] | None = None) -> list[str]:
        """Warn of edits to the algorithm's plug-ins, and to the run's env plug-ins in `env`."""
        about, notes = self._about, []
        saved = about.get("plugin_sources", {})
        shared = {*plugins_in(env).values()} & {*plugins_in(self.origin.get("env")).values()}
        of_algorithm = plugins_in([about["algorithm"], about["settings"]]).values()
        for name in sorted({*of_algorithm, *shared}):
            if name not in saved:
                notes.append(
                    f"This policy does not record the source of {name}, so kuaisim cannot tell "
                    "whether that has changed since the policy was trained."
                )
            elif saved[name] != source_digest(name):
                notes.append(
                    f"The source of {name} has changed since this policy was trained, so its "
                    "results may differ from those of its run. Restore that source, or train again."
                )
        return notes

    @torch.no_grad()
    def act(self, observation: Tensor) -> Tensor:
        """Return the actions, of kind `action_kind`, for a batched env's observation."""
        return self._algorithm.act(observation).action

    @torch.no_grad()
    def item_scores(self, observation: Tensor) -> Tensor | None:
        """Return the (B, N) scores by which it ranks, or None if it has no single ranking."""
        if self.action_kind == "hyper":
            return self.act(observation) @ self.catalogue.item_vectors.T
        # The base class has no such method, which would hide a plug-in's submodule of that name.
        method = getattr(type(self._algorithm), "item_scores", None)
        return method(self._algorithm, observation) if callable(method) else None

    def recommend(
        self,
        user_id: object,
        history: pd.DataFrame | None = None,
        k: int | None = None,
        candidates: Items = None,
        exclude: Items = None,
    ) -> list[Any]:
        """Return item ids, best first, for the first request of a session.

        Items outside the catalogue are skipped, and a user outside it is served from the history
        alone. Fusion weights rank the whole catalogue here, not a pool.

        Args:
            user_id: One of the log's user ids, or a list of them.
            history: A table with `item_id` and behaviour columns, oldest first, and with `user_id`
                for a list of users. The primary behaviour is required, and another that is absent
                counts as 0. Its items come back only if too few others are left, or if your own
                algorithm puts them in its slate.
            k: How many items to return. By default, a slate.
            candidates: The only items that may be returned. Give a list of ids, a dict of such
                lists by user id, or a DataFrame with `item_id` and optionally `user_id`.
            exclude: The items that are never returned, in any of the same forms.

        Returns:
            A list of ids, which is shorter than `k` if too few items are allowed. For a list of
            users, it is a list of such lists.
        """
        size = self.slate_size if k is None else _Size.parse({"k": k}).k
        if isinstance(user_id, pd.DataFrame | Mapping):
            raise InputError("user_id must be one id or a list of ids, such as a table's column.")
        is_batch = pd.api.types.is_list_like(user_id)
        ids = list(cast(Iterable[Any], user_id)) if is_batch else [user_id]
        requests = ServingRequests.parse(
            self.catalogue, ids, history, candidates, exclude, is_batch
        )
        # A plug-in that chooses the items also decides whether they may repeat.
        may_repeat = self.action_kind == "slate" and is_plugin(self._about["algorithm"])
        ranked = rank(self, requests, size, may_repeat)
        lists = [self.catalogue.item_ids[it.numpy()].tolist() for it in ranked]
        return lists if is_batch else lists[0]


class _Size(Settings):
    k: int = Field(ge=1, le=10_000)


def load_policy(path: PathLike) -> Policy:
    """Open a stored policy, and verify its checksums.

    It warns if the policy is a plug-in's, and that plug-in has been edited since.

    Args:
        path: A folder or URI that `kuaisim run`, `kuaisim export` or `Policy.save` wrote.

    Returns:
        The `Policy`.

    Example:
        ```python
        kuaisim.export("popular", "sims/kuairand").save("policies/popular")
        policy = kuaisim.load_policy("policies/popular")
        print(policy.recommend(policy.catalogue.user_ids[0]))
        ```
    """
    bundle = FORMAT.read(path)
    about = with_present_paths(bundle.about, Location.of(path))
    policy = Policy(about, Catalogue.from_stored(bundle), bundle.tensors("weights"))
    for note in policy.source_notes():
        warn(note, ResultWarning, stacklevel=2)
    return policy
