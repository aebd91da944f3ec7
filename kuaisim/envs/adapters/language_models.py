"""The simulator as a reward function of TRL and of verl. It imports neither."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from threading import Lock
from typing import Any
from warnings import warn

import torch
from pandas.api.types import is_list_like
from pydantic import Field
from torch import Tensor

from kuaisim.core.devices import CPU
from kuaisim.core.errors import InputError, ResultWarning
from kuaisim.core.settings import Settings
from kuaisim.envs.rewards import SlateRewards, kept_rewards, observations_of, users_of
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
    """Scores semantic ids. Call it or give it to TRL, and give verl its `compute_score`.

    A call is `reward(completions, user_id, history=None)`, with a row of each for every slate. A
    completion is a chat, or a text or codes as `SemanticIds.parse` takes them.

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
        completions: Any = None,
        user_id: Any = None,
        history: Any = None,
        *,
        log_metric: Callable[[str, float], None] | None = None,
        **columns: object,
    ) -> list[float]:
        """Return a reward for each completion. TRL gives each column of its data set by name."""
        if not is_list_like(completions) or user_id is None:
            raise InputError(
                "give a list of `completions`, and each one's `user_id`, as in "
                "`reward(completions, user_id)`. With TRL, the data set needs a column user_id."
            )
        if history is None:
            _refuse_misnamed_history(columns)
        if not len(completions):
            return []
        rows = completions.tolist() if isinstance(completions, Tensor) else completions
        answers = [self._items(completion) for completion in rows]
        if not any(answers):
            warn(
                f"No completion of a batch has a token such as {self._ids.tokens[0]}. TRL removes "
                "special tokens, so add the ids' tokens with `tokenizer.add_tokens`.",
                ResultWarning,
                stacklevel=2,
            )
        scores, shares = self._scores(answers, user_id, history)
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
        if "history" not in extra_info:
            _refuse_misnamed_history(extra_info)
        history, items = extra_info.get("history"), self._items(solution_str)
        histories = None if history is None else [history]
        (score,), shares = self._scores([items], [extra_info["user_id"]], histories)
        return {"score": score, **shares}

    def _rewards(self) -> SlateRewards:
        """The simulator keeps them, so that a pickle of this object need not."""
        return kept_rewards(self._simulator, self._weights, self._settings)

    def _items(self, completion: Any) -> list[Any]:
        if isinstance(completion, list) and completion and isinstance(completion[-1], Mapping):
            completion = completion[-1].get("content") or ""
        if isinstance(completion, str):
            # A model that reasons first may name items there, such as those of the history.
            completion = completion.rpartition("</think>")[2]
        return self._ids.parse(completion)

    def _scores(
        self, answers: list[list[Any]], user_ids: Any, histories: Any
    ) -> tuple[list[float], dict[str, float]]:
        rewards, slates = self._rewards(), self._slates(answers)
        users = users_of(self._simulator, user_ids, len(slates))
        observation = observations_of(rewards, users, histories, slates)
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

    def _slates(self, answers: list[list[Any]]) -> Tensor:
        """Return each answer's first K items, with `PADDING` for an invalid or a missing one."""
        ids = [item for items in answers for item in (items + [None] * self._size)[: self._size]]
        slates = torch.full((len(ids),), PADDING)
        is_valid = torch.tensor([item is not None for item in ids])
        slates[is_valid] = self._simulator.catalogue.item_indices(
            [item for item in ids if item is not None]
        )
        return slates.view(-1, self._size)


def _refuse_misnamed_history(columns: Iterable[str]) -> None:
    """A trainer passes every column of its data set, so not every unknown name can be refused."""
    for name in columns:
        if "hist" in name.lower() or get_close_matches(name.lower(), ["history"], cutoff=0.85):
            raise InputError(
                f"{name} would be ignored. Name it `history` if it holds the ids of the items that "
                "each user has seen, and otherwise give it a name unlike that."
            )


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
            or under `repeats="ignored"` is in the `history`, which defaults to the user's last 50
            items. It is 1 with the default weights, and by default follows their scale.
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
