"""A trained or exported policy, which is stored without pickle and needs no Ray or simulator."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any, Self, cast
from urllib.parse import unquote
from warnings import warn

import pandas as pd
import torch
from pydantic import Field
from torch import Tensor

from kuaisim.algorithms.base import Algorithm, Problem
from kuaisim.algorithms.exported import EXPORTED
from kuaisim.algorithms.registry import algorithm_named
from kuaisim.algorithms.start import Start
from kuaisim.core.credentials import without_credentials
from kuaisim.core.errors import InputError, ResultWarning
from kuaisim.core.paths import Location, PathLike
from kuaisim.core.plugins.sources import plugins_in, source_digest
from kuaisim.core.serialization import Format
from kuaisim.core.settings import Settings
from kuaisim.envs.registry import task_named
from kuaisim.policies.agents import Agent
from kuaisim.policies.base import Situation
from kuaisim.policies.serving import Items, Recipients, rank
from kuaisim.ranking.candidates import Candidates
from kuaisim.ranking.seen import narrowed, with_carried
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.simulator import Simulator

FORMAT = Format("policy", version=2, remake="kuaisim run")
"""Version 2 adds the baselines, RLlib's policies, `indexed`, amounts and item ages."""
_CANDIDATES = re.compile(r"/(candidates/[0-9a-f]+/[^/?]+)(\?.*)?$")
_POLICY = re.compile(r"/(trials/\w+|artifacts/\w+/artifacts)/policy$")


class SavedPolicy(Agent):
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
        super().__init__(about["algorithm"], catalogue)
        self._about, self._weights = about, weights
        self.catalogue: Catalogue = catalogue
        """The `Catalogue` of the users and items that it was trained on."""
        self.origin: dict[str, Any] = about["origin"]
        """The simulator's checksum, and the task, env and evaluation settings of its run."""
        self.slate_size: int = about["slate_size"]
        """K, the number of items in its slates."""
        self.action_kind: str = about["action"]
        """What `act` returns: `slate`, `hyper` or `fusion`."""
        self.indexed: bool = about.get("indexed", False)
        self._algorithm = self._build(candidates=None)
        self._last_restricted = self._algorithm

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

    def as_start(self, catalogue: Catalogue) -> Start:
        """Return what a learner on this catalogue needs in order to train on from this policy."""
        self._check_same_log(catalogue)
        if not torch.allclose(self.catalogue.item_vectors, catalogue.item_vectors, atol=1e-3):
            raise InputError(
                "the policy has learned other item vectors than this simulator's, so its weights "
                "would mean something else here. Use the simulator that it was trained on."
            )
        return Start(self._about["algorithm"], self.action_kind, self._weights)

    def plugins(self) -> list[str]:
        return list(self._about.get("plugin_sources", {}))

    def slates(self, situation: Situation) -> Tensor:
        """It keeps no state, so it acts only for the users who are asked about."""
        if self.action_kind != "fusion":  # The env keeps a pool for each place in the batch.
            everyone = torch.arange(len(situation.asked))
            situation = replace(situation, batch=situation.observation, asked=everyone)
        return super().slates(situation)

    def actions(self, situation: Situation) -> Tensor:
        return self.act_within(situation.batch, situation.candidates)

    def scores(self, situation: Situation) -> Tensor | None:
        return self.item_scores(situation.observation)

    def env_settings(
        self, simulator: Simulator, task: str, given: Mapping[str, Any]
    ) -> tuple[dict[str, Any], list[str]]:
        """The defaults are its run's settings, if that had this task and this preset."""
        env_type = task_named(task)
        trained = env_type.settings_type.neutral_values() | self.origin["env"]
        if (self.origin["task"], trained.get("preset", "calibrated")) != (task, simulator.preset):
            trained = {}
        if "candidates" not in given:
            _check_candidates_exist(trained.get("candidates"))
        settings = trained | {"slate_size": self.slate_size} | dict(given)
        self._check_compatible(simulator, task, settings["slate_size"])
        notes = self.source_notes(settings)
        held_out = env_type.settings_on(simulator, settings).held_out_users
        held_out_in_training = self.origin["env"].get("held_out_users", 0)
        if held_out > held_out_in_training:
            notes.append(
                f"The policy was trained with held_out_users={held_out_in_training:g}, so training "
                f"could meet users that held_out_users={held_out:g} evaluates on. Train it with "
                "that setting too."
            )
        return settings, notes

    def _check_compatible(self, simulator: Simulator, task: str, slate_size: object) -> None:
        if self.action_kind not in task_named(task).action_kinds:
            raise InputError(
                f"the policy gives {self.action_kind} actions, which the {task} task does not "
                f"take. Evaluate it on the {self.origin['task']} task."
            )
        if self.action_kind == "slate" and slate_size != self.slate_size:
            raise InputError(
                f"the policy gives slates of {self.slate_size} items. Set env.slate_size to that."
            )
        self._check_same_log(simulator.catalogue)

    def _check_same_log(self, given: Catalogue) -> None:
        trained = self.catalogue
        if not (
            trained.behaviours == given.behaviours
            and trained.user_ids.equals(given.user_ids)
            and trained.item_ids.equals(given.item_ids)
        ):
            raise InputError(
                "the policy was trained on other users or items than this simulator's. "
                "Use a simulator fitted to the same log with the same --min-interactions, and "
                "with the same new items."
            )

    def _catalogue_in(self, situation: Situation) -> Catalogue:
        """Another fit of the same log may have other item vectors than the policy has learned."""
        return self.catalogue

    def _searches_index(self, situation: Situation) -> bool:
        """Unless the env insists, it ranks as it did in training."""
        if situation.env is None:
            return self.indexed and situation.candidates is None
        insists = situation.env.settings.retrieval == "indexed"
        return (self.indexed or insists) and super()._searches_index(situation)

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
        plugins = plugins_in([name, about["settings"], origin.get("env")]).values()
        if plugins:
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
        """Return the actions, of kind `action_kind`, for a batched env's observation.

        Slates skip all of a session's items if the observation is from `env.with_session`.
        """
        return self._algorithm.act(self._as_read(observation)).action

    @torch.no_grad()
    def item_scores(self, observation: Tensor) -> Tensor | None:
        """Return the (B, N) scores by which it ranks, or None if it has no single ranking."""
        if self.action_kind == "hyper":
            return self.act(observation) @ self.catalogue.item_vectors.T
        return self._algorithm.item_scores(self._as_read(observation))

    @torch.no_grad()
    def act_within(self, observation: Tensor, candidates: Candidates | None) -> Tensor:
        # An algorithm is built for its candidates, so other ones need another build.
        if candidates is None:
            return self.act(observation)
        if candidates is not self._last_restricted.problem.candidates:
            self._last_restricted = self._build(candidates)
        return self._last_restricted.act(self._as_read(observation)).action

    def _as_read(self, observation: Tensor) -> Tensor:
        return with_carried(observation) if self._algorithm.reads_session else narrowed(observation)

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
                counts as 0. Its items come back only if too few others are left.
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
        recipients = Recipients.parse(self.catalogue, ids, history, candidates, exclude, is_batch)
        lists = [
            self.catalogue.item_ids[ids.numpy()].tolist() for ids in rank(self, recipients, size)
        ]
        return lists if is_batch else lists[0]


class _Size(Settings):
    k: int = Field(ge=1, le=10_000)


def load_policy(path: PathLike) -> SavedPolicy:
    """Open a stored policy, and verify its checksums.

    It warns if the policy is a plug-in's, and that plug-in has been edited since.

    Args:
        path: A folder or URI that `kuaisim run`, `kuaisim export` or `SavedPolicy.save` wrote.

    Returns:
        The `SavedPolicy`.

    Example:
        ```python
        kuaisim.export("popular", "sims/kuairand").save("policies/popular")
        policy = kuaisim.load_policy("policies/popular")
        print(policy.recommend(policy.catalogue.user_ids[0]))
        ```
    """
    bundle = FORMAT.read(path)
    about = _with_present_paths(bundle.about, Location.of(path))
    policy = SavedPolicy(about, Catalogue.from_stored(bundle), bundle.tensors("weights"))
    for note in policy.source_notes():
        warn(note, ResultWarning, stacklevel=2)
    return policy


def policy_checksum(path: PathLike | Location) -> str:
    """Identify a stored policy by its content, wherever it is kept."""
    return str(FORMAT.manifest(Location.of(path))["checksum"])[:16]


def _check_candidates_exist(name: object) -> None:
    if isinstance(name, str) and not Location.of(name).is_file():
        raise InputError(
            f"the policy was trained with the candidates in {name}, which is not there. Give "
            "env.candidates=PATH, or env.candidates=null to allow every item."
        )


def _with_present_paths(about: dict[str, Any], folder: Location) -> dict[str, Any]:
    """Return the manifest's `about` for the policy in this folder.

    A trial's policy names its experiment's copy of the candidates, and of the simulator that scored
    it, by an absolute path. If storage has been moved or copied, it gets the copies that came with
    it. Credentials, which earlier releases stored in URIs, are removed.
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
    scored_in = about["origin"].get("scored_in")
    if scored_in and is_in_storage:
        name = PurePosixPath(scored_in.partition("?")[0]).name
        beside = Location(str(PurePosixPath(experiment).parent), folder.uri) / "simulators" / name
        if beside.exists():
            about["origin"]["scored_in"] = str(beside)
    return about
