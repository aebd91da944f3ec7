"""The simulator as a reward function of TRL and of verl. It imports neither."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from threading import Lock
from typing import Any
from warnings import warn

import torch
from pydantic import Field
from torch import Tensor

from kuaisim.core.devices import CPU
from kuaisim.core.errors import InputError, ResultWarning
from kuaisim.core.settings import Settings
from kuaisim.envs.rewards import SlateRewards, kept_rewards, observations_of
from kuaisim.ranking.id_files import IdSource
from kuaisim.ranking.id_tokens import SemanticIds, semantic_ids
from kuaisim.ranking.item_lists import repeated, within
from kuaisim.simulator.observation import HISTORY, ITEMS, PADDING
from kuaisim.simulator.simulator import Simulator, SimulatorLike, as_simulator

_COUNTING = Lock()


class _Arguments(Settings):
    slate_size: int = Field(ge=1, le=HISTORY)
    penalty: float | None = Field(ge=0)
    pessimism: float


class RewardFunction:
    """Scores texts of semantic ids. Give it to TRL as it is, and give verl its `compute_score`.

    Example:
        ```python
        simulator = kuaisim.load_simulator("sims/kuairand")
        reward = kuaisim.reward_function(simulator, kuaisim.semantic_ids(simulator))
        user = {"user_id": simulator.user_ids[0]}
        print(reward.compute_score("kuaisim", "<a_0><b_1><c_2>", None, user))
        ```
    """

    def __init__(
        self,
        simulator: Simulator,
        ids: SemanticIds,
        arguments: _Arguments,
        weights: Mapping[str, float] | None,
        settings: Mapping[str, Any],
    ) -> None:
        self.__name__ = "kuaisim"  # TRL names its metrics by it.
        self._simulator, self._weights, self._settings = simulator, weights, settings
        self._ids, self._size, self._pessimism = ids, arguments.slate_size, arguments.pessimism
        rewards = self._rewards()
        # A mistake must show now, and not after a trainer has started its workers.
        rewards.check_slate_size(self._size)
        rewards(rewards.first_observations[:1], torch.zeros(1, 1).long(), self._pessimism)
        self.penalty: float = arguments.penalty or 0
        """A slot that is `invalid`, `repeated` or `seen` scores minus this."""
        if arguments.penalty is None:
            self.penalty = _default_penalty(rewards)
        self.counts: Counter[str] = Counter()
        """How many `slots` this process has scored, and how many were `invalid`, `repeated` or
        `seen`."""

    def __call__(
        self,
        prompts: object = None,
        completions: Sequence[Any] = (),
        *,
        user_id: Any = None,
        history: Any = None,
        log_metric: Callable[[str, float], None] | None = None,
        **columns: object,
    ) -> list[float]:
        """Return a reward for each completion. TRL gives each column of its data set by name."""
        if user_id is None:
            raise InputError("the data set has no column user_id. Add each prompt's user.")
        if not len(completions):
            return []
        texts = [
            completion if isinstance(completion, str) else completion[-1].get("content") or ""
            for completion in completions
        ]
        if not any(map(self._ids.parse, texts)):
            warn(
                f"No completion of a batch has a token such as {self._ids.tokens[0]}. TRL removes "
                "special tokens, so add the ids' tokens with `tokenizer.add_tokens`.",
                ResultWarning,
                stacklevel=2,
            )
        scores, shares = self._scores(texts, user_id, history)
        if log_metric is not None:
            for name, share in shares.items():
                log_metric(f"kuaisim/{name}", share)
        return scores

    def compute_score(
        self,
        data_source: object,
        solution_str: str,
        ground_truth: object,
        extra_info: Mapping[str, Any] | None = None,
        **others: object,
    ) -> dict[str, float]:
        """Return one text's `score`, and its shares of `invalid`, `repeated` and `seen` slots.

        `extra_info` has `user_id`, and may have `history`. The ground truth is not used.
        """
        if extra_info is None or extra_info.get("user_id") is None:
            raise InputError("extra_info has no user_id. Add each prompt's user to the data set.")
        history = extra_info.get("history")
        histories = None if history is None else [history]
        (score,), shares = self._scores([solution_str], [extra_info["user_id"]], histories)
        return {"score": score, **shares}

    def _rewards(self) -> SlateRewards:
        """The simulator keeps them, so that a pickle of this object need not."""
        return kept_rewards(self._simulator, self._weights, self._settings)

    def _scores(
        self, texts: list[str], user_ids: Any, histories: Any
    ) -> tuple[list[float], dict[str, float]]:
        rewards, slates = self._rewards(), self._slates(texts)
        observation = observations_of(rewards, user_ids, histories, len(texts))
        faults = {"invalid": slates == PADDING}
        faults["repeated"] = repeated(slates) & ~faults["invalid"]
        is_good = ~(faults["invalid"] | faults["repeated"])
        faults["seen"] = is_good & within(slates, observation[:, ITEMS])
        faults["seen"] &= rewards.env.settings.repeats == "ignored"
        is_good &= ~faults["seen"]

        # The good slots are scored as a slate of their own.
        sizes = is_good.sum(1)
        totals = -self.penalty * (self._size - sizes).double()
        for size in sizes[sizes > 0].unique().tolist():
            rows = sizes == size
            kept = slates[rows][is_good[rows]].view(-1, size)
            totals[rows] += size * rewards(observation[rows], kept, self._pessimism)
        counts = {name: int(is_faulty.sum()) for name, is_faulty in faults.items()}
        with _COUNTING:
            self.counts.update(counts, slots=slates.numel())
        shares = {name: count / slates.numel() for name, count in counts.items()}
        return (totals / self._size).tolist(), shares

    def _slates(self, texts: list[str]) -> Tensor:
        """Return each text's first K items, with `PADDING` for an invalid or a missing one."""
        # A model that reasons first may name items there, such as those of the history.
        answers = (self._ids.parse(text.rpartition("</think>")[2]) for text in texts)
        ids = [item for items in answers for item in (items + [None] * self._size)[: self._size]]
        slates = torch.full((len(ids),), PADDING)
        is_valid = torch.tensor([item is not None for item in ids])
        slates[is_valid] = self._simulator.catalogue.item_indices(
            [item for item in ids if item is not None]
        )
        return slates.view(-1, self._size)


def _default_penalty(rewards: SlateRewards) -> float:
    """It follows the weights' scale, so that an invalid id does not beat a disliked item."""
    env = rewards.env
    scales = torch.tensor(list(env.simulator.catalogue.amounts.values()))
    sizes = torch.cat([env.reward_weights, env.amount_weights * scales])
    return float(max(sizes.max(), -sizes.clamp_max(0).sum()))


def reward_function(
    simulator: SimulatorLike,
    ids: SemanticIds | IdSource,
    *,
    slate_size: int = 1,
    penalty: float | None = None,
    weights: Mapping[str, float] | None = None,
    pessimism: float = 0,
    **settings: Any,
) -> RewardFunction:
    """Return a function that gives `Simulator.reward` to a language model's completions.

    Each prompt needs its `user_id`, and may have a `history` of item ids. A completion's first
    `slate_size` semantic ids, after any `</think>`, are its slate.

    Args:
        simulator: A simulator or its folder.
        ids: The result of `semantic_ids`, or your own ids in any form that it takes.
        slate_size: K, the number of items that a completion should have.
        penalty: A slot scores minus this if its id is invalid or missing, repeats an earlier slot,
            or is among the user's last 50 under `repeats="ignored"`. It is 1 with the default
            weights, and by default follows their scale.
        weights: Each behaviour's or amount's weight, as in the env's `reward_weights`.
        pessimism: How many standard deviations over the worlds to subtract.
        **settings: The env's settings that `Simulator.reward` takes.

    Returns:
        A `RewardFunction`, which can be pickled.

    Example:
        ```python
        simulator = kuaisim.load_simulator("sims/kuairand")
        ids = kuaisim.semantic_ids(simulator)
        reward = kuaisim.reward_function(simulator, ids, slate_size=2)
        completions = [ids.text(simulator.item_ids[:2]), "Nothing."]
        print(reward(completions=completions, user_id=simulator.user_ids[:2]), reward.counts)
        ```
    """
    given = _Arguments.parse({"slate_size": slate_size, "penalty": penalty, "pessimism": pessimism})
    loaded = as_simulator(simulator).to(CPU)
    if not isinstance(ids, SemanticIds):
        ids = semantic_ids(loaded, ids)
    elif (loaded.catalogue.item_indices(ids.table["item_id"]) < 0).any():
        raise InputError("ids: some are of another simulator's items. Give `ids.table` instead.")
    return RewardFunction(loaded, ids, given, weights, settings)
