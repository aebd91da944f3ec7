"""How a user's ranker gets its slates, whether it is a table of scores or a function."""

from abc import abstractmethod

import torch
from torch import Tensor
from torch.nn.functional import pad

from kuaisim.envs.paper import without_history
from kuaisim.policies.base import Policy, Situation
from kuaisim.ranking.candidates import Candidates
from kuaisim.ranking.item_lists import within
from kuaisim.ranking.seen import seen_items
from kuaisim.ranking.topk import best_items, first_unseen, users_at_once
from kuaisim.simulator.catalogue import Catalogue, LogIndex
from kuaisim.simulator.observation import PADDING


class Ranker(Policy):
    """Lists items for each user, who is shown the first candidates that they have not seen lately.

    In a simulator, an unknown item is skipped, and popular items fill a slate whose list has run
    out. On a real log neither happens, because an estimate must value the ranker's own choices. An
    item that the log lacks is then numbered N, and a short list ends in `PADDING`.
    """

    def __init__(self, name: str, catalogue: LogIndex) -> None:
        super().__init__(name, catalogue)
        self._is_simulated = isinstance(catalogue, Catalogue)
        self._source = "the simulator" if self._is_simulated else "the log"
        self._masked = Candidates(torch.zeros(0, dtype=torch.int64), None, catalogue.n_items)
        """The items that must not be shown, even to fill a slate."""
        self._filled = self._shown = 0

    @abstractmethod
    def lists(self, situation: Situation) -> Tensor:
        """Return (R, L) distinct item indices for each user, best first, and padded with -1.

        Any that are not among the user's candidates are skipped. A list need not go past its first
        `situation.depth` candidates.
        """

    def skipped(self, situation: Situation) -> Tensor:
        """Return the (R, WIDTH) observations, with only the history that a slate skips."""
        return situation.for_ranking(situation.observation)

    def slates(self, situation: Situation) -> Tensor:
        own, size = self.lists(situation), situation.slate_size
        own = pad(own, (0, max(0, size - own.shape[1])), value=PADDING)
        if situation.candidates is not None:
            own = own.where(situation.candidates.allows(situation.users, own), PADDING)
        observation = self.skipped(situation)
        slates = first_unseen(own, observation, size)
        if not self._is_simulated:
            return slates
        is_short = (within(slates, seen_items(observation)) | (slates == PADDING)).any(1)
        if is_short.any():
            short = situation.only(situation.asked[is_short])
            slates[is_short] = self._filled_slates(short, own[is_short], observation[is_short])
        self._filled += int((~within(slates, own)).sum())
        self._shown += slates.numel()
        return slates

    def order(self, situation: Situation, places: Tensor, items: Tensor) -> Tensor:
        """An item gets minus its position in its user's list."""
        lists = self.lists(situation.only(torch.arange(len(situation.batch))))
        values = torch.full((len(items),), -torch.inf, dtype=torch.float64)
        for pairs in torch.arange(len(items)).split(users_at_once(lists.shape[1])):
            found, position = (lists[places[pairs]] == items[pairs, None]).max(1)
            values[pairs[found]] = (-position[found]).double()
        return values

    def filler_share(self) -> float:
        return self._filled / max(1, self._shown)

    def can_repeat(self) -> bool:
        return False

    def notes(self) -> list[str]:
        if not self._filled:
            return []
        return [
            f"{self.filler_share():.1%} of the items shown are popular ones, where "
            f"{self.name} had no unseen item left for the user."
        ]

    def _filled_slates(self, situation: Situation, own: Tensor, observation: Tensor) -> Tensor:
        """Unseen popular items come before the ranker's seen ones, and masked items come last."""
        size, popular = situation.slate_size, self._popular(situation)
        unmasked = popular.masked_fill(self._masked.allows(situation.users, popular), PADDING)
        fillers = unmasked.masked_fill(within(unmasked, own), PADDING)
        slates = first_unseen(torch.cat([own, fillers], 1), observation, size)
        # A slate must be full, so masked items, or those that are no candidates, complete it.
        masked = popular.masked_fill(unmasked != PADDING, PADDING)
        completed = torch.cat([slates, masked], 1)
        return first_unseen(completed, without_history(observation), size, situation.candidates)

    def _popular(self, situation: Situation) -> Tensor:
        """Return enough of each user's most popular candidates for a slate, masked ones last."""
        count = situation.depth + situation.slate_size
        depth = count + int(self._masked.counts(situation.users).max())
        parts = []
        for users in situation.users.split(users_at_once(depth)):
            items = best_items(self.catalogue.item_counts, users, depth, situation.candidates)
            is_last = self._masked.allows(users, items).int() + 2 * (items == PADDING)
            parts.append(items.gather(1, is_last.argsort(stable=True)[:, :count]))
        return torch.cat(parts)
