"""What response models that are fitted by cross-entropy have in common."""

from abc import abstractmethod

from torch import Tensor

from kuaisim.data.history import Histories
from kuaisim.settings import Settings
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.chain import Chain
from kuaisim.simulator.response import ResponseModel, State


class FittedModel(ResponseModel):
    """Scores each behaviour of each item, and leaves their joint law to a `Chain`."""

    def __init__(self, catalogue: Catalogue, settings: Settings) -> None:
        super().__init__(catalogue, settings)
        self.chain = Chain(len(catalogue.behaviours))

    @abstractmethod
    def scores(self, state: State, slates: Tensor | None, behaviours: int) -> Tensor:
        """Shaped as `probabilities`."""

    @abstractmethod
    def row_scores(self, rows: Histories, past_lengths: Tensor) -> Tensor:
        """(R, F) scores of logged rows. Row r sees only its user's first `past_lengths[r]` rows."""

    @abstractmethod
    def log_prior(self) -> Tensor:
        """Of the weights, up to a constant. It counts once against the whole log's likelihood."""

    def draw(self, state: State, slates: Tensor, noise: Tensor) -> Tensor:
        return self.chain.draw(self.scores(state, slates, noise.shape[-1]), noise)

    def probabilities(self, state: State, slates: Tensor | None, behaviours: int) -> Tensor:
        return self.chain.marginals(self.scores(state, slates, behaviours))
