"""A trained policy: stored without pickle, and usable without Ray or the simulator."""

from collections.abc import Callable, Mapping
from copy import copy
from functools import cached_property
from typing import Any, Self
from warnings import warn

import pandas as pd
import torch
from torch import Tensor

from kuaisim.algorithms.base import Algorithm, Problem
from kuaisim.algorithms.registry import algorithm_named
from kuaisim.core.errors import InputError, ResultWarning
from kuaisim.core.paths import Location, PathLike
from kuaisim.core.plugin_sources import plugins_in, source_digest
from kuaisim.core.serialization import Bundle, Format
from kuaisim.data.files.sources import plain_names
from kuaisim.data.history import Histories
from kuaisim.envs.actions import ACTIONS, Actions, FusionActions
from kuaisim.envs.candidates import Candidates
from kuaisim.envs.observation import USER, first_observations
from kuaisim.simulator.catalogue import Catalogue

FORMAT = Format("policy", version=1, remake="kuaisim run")


class Policy:
    """A trained policy, as `load_policy` returns it. It is always built from its stored form."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        about = bundle.about
        self.origin: dict[str, Any] = about["origin"]
        """The simulator's checksum, and the task, env and evaluation settings of its run."""
        self.catalogue = Catalogue.from_stored(bundle)
        self.slate_size: int = about["slate_size"]
        self.action_kind: str = about["action"]
        self._algorithm = self._build(candidates=None)

    def _build(self, candidates: Candidates | None) -> Algorithm:
        about = self._bundle.about
        algorithm_type = algorithm_named(about["algorithm"])
        weights = torch.tensor(about["reward_weights"])
        skips_history = self.origin.get("env", {}).get("preset") != "paper"
        problem = Problem(
            self.catalogue, self.slate_size, self.action_kind, weights, skips_history, candidates
        )
        stored = algorithm_type.settings_type.neutral_values() | about["settings"]
        settings = algorithm_type.settings_type.parse(stored, about["algorithm"])
        algorithm = algorithm_type.build(settings, problem, seed=0).for_acting()
        try:
            algorithm.load_state_dict(self._bundle.tensors("weights"))
        except RuntimeError:
            raise InputError(
                f"the networks of {about['algorithm']} have changed since this policy was saved. "
                "Restore that version of its source, or train it again."
            ) from None
        return algorithm

    def restricted(self, candidates: Candidates | None) -> Self:
        """Return the same policy with these as its algorithm's `problem.candidates`."""
        if candidates is self._algorithm.problem.candidates:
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
        digest_of: Callable[[str], str] = source_digest,
    ) -> Self:
        """Build a policy from `algorithm`, whose registry name is `name`, and from `weights`.

        `digest_of` gives the digest of the source that a plug-in had during training.
        """
        about, parts = algorithm.problem.catalogue.stored()
        about |= {
            "algorithm": name,
            "settings": algorithm.settings.model_dump(),
            "slate_size": algorithm.problem.slate_size,
            "action": algorithm.problem.action,
            "reward_weights": algorithm.problem.reward_weights.tolist(),
            "origin": origin,
        }
        if plugins := plugins_in([name, about["settings"], origin.get("env")]).values():
            about["plugin_sources"] = {plugin: digest_of(plugin) for plugin in plugins}
        weights = {
            key: tensor
            for key, tensor in weights.items()
            if key.split(".")[0] not in algorithm.learning_only
        }
        return cls(FORMAT.pack(about, {**parts, "weights": weights}))

    def save(self, path: PathLike | Location) -> None:
        FORMAT.write(path, self._bundle)

    def source_notes(self, env: Mapping[str, Any] | None = None) -> list[str]:
        """Warn of edits to the algorithm's plug-ins, and to the run's env plug-ins in `env`."""
        about, notes = self._bundle.about, []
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

    def recommend(self, user_id: object, history: pd.DataFrame | None = None) -> list[Any]:
        """Return a slate for the first request of a session, best first, in the log's own ids.

        `history` has `item_id` and behaviour columns, oldest first. The primary behaviour is
        required, and another that is absent counts as 0. Items outside the catalogue are skipped,
        and a user outside it is served from the history alone. Fusion weights rank the whole
        catalogue here, not a pool.
        """
        observation = first_observations(self._history(history))
        # An unknown id gets -1, which is also the observation's mark for an unknown user.
        observation[0, USER] = self.catalogue.user_indices([user_id])[0]
        action = self.act(observation)
        slate = self._actions.slates(action, observation, lambda n: torch.zeros(1, n))
        return list(self.catalogue.item_ids[slate[0].numpy()].tolist())

    @cached_property
    def _actions(self) -> Actions:
        if self.action_kind == "fusion":
            return FusionActions(self.catalogue, self.slate_size, pool=self.catalogue.n_items)
        return ACTIONS[self.action_kind](self.catalogue, self.slate_size)

    def _history(self, history: pd.DataFrame | None) -> Histories:
        behaviours = self.catalogue.behaviours
        required = ["item_id", behaviours.primary]
        if history is None or (isinstance(history, pd.DataFrame) and not len(history)):
            history = pd.DataFrame(columns=required)
        if isinstance(history, pd.DataFrame):
            history = history.set_axis(plain_names(history.columns, required), axis=1)
        if not (
            isinstance(history, pd.DataFrame)
            and set(required) <= set(history.columns)
            and history.columns.is_unique
        ):
            raise InputError(
                f"history must be a DataFrame with the columns {' and '.join(required)}, "
                "and no column twice."
            )
        labels = history.reindex(columns=list(behaviours.names), fill_value=0)
        for name, column in labels.items():
            if len(wrong := column[~column.isin([0, 1, False, True])]):
                row, value = wrong.index[0], wrong.tolist()[0]
                raise InputError(f"history, row {row}: {name} is {value!r}. It must be 0 or 1.")
        items = self.catalogue.item_indices(history["item_id"])
        if len(items) and (items < 0).all():
            example = self.catalogue.item_ids[:1].tolist()[0]
            warn(f"no item of the history is known. Ids look like {example!r}.", stacklevel=3)
        rows = Histories(1, torch.zeros_like(items), items, torch.tensor(labels.to_numpy(bool)))
        return rows.select(items >= 0)


def load_policy(path: PathLike) -> Policy:
    """Open a policy's folder or URI, written by `kuaisim run`, verifying its checksums.

    It warns if the policy is a plug-in's, and that plug-in has been edited since.
    """
    policy = Policy(FORMAT.read(path))
    for note in policy.source_notes():
        warn(note, ResultWarning, stacklevel=2)
    return policy
