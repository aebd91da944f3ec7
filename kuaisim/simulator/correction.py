"""The selection correction, which adapts the response model to items that a policy chooses.

The response model predicts the response to an item that the logging policy chose to show. For any
other item, each behaviour's logit gains `level + a x match(user, item) + b x popularity(item)`.
`fit_correction` finds those three terms.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import embedding

from kuaisim.simulator.models.base import FittedModel
from kuaisim.simulator.models.link import JointBehaviours
from kuaisim.simulator.response import ResponseModel, State

TERMS = ("level", "match", "popularity")


@dataclass(frozen=True)
class Correction:
    terms: Tensor
    """(3, F) each behaviour's level, a and b."""
    exempt: Tensor
    """(F,) true for the behaviours that are drawn as if the others were not corrected. A negative
    behaviour often follows a click, and must not become rarer merely because clicks do."""

    def scaled(self, share: float) -> "Correction":
        return Correction(share * self.terms, self.exempt)


class Responses:
    """How users respond to a policy's items. This base class applies no correction."""

    def __init__(self, model: ResponseModel) -> None:
        self._model = model

    def draw(
        self, state: State, users: Tensor, slates: Tensor, noise: Tensor, noticed: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the (B, K, F) feedback that users give, and that which changes their state.

        Items outside the (B, K) booleans `noticed` get none.
        """
        feedback = self._model.draw(state, slates, noise) * noticed[..., None]
        return feedback, feedback

    def probabilities(
        self,
        state: State,
        users: Tensor,
        slates: Tensor | None,
        behaviours: int,
        shifts: Tensor | None = None,
    ) -> Tensor:
        """Return what `ResponseModel.probabilities` does, for the users with these (B,) indices.

        Any `shifts`, of the result's shape, are added to the logits.
        """
        if shifts is not None:
            return self._model.shifted_probabilities(state, slates, shifts)
        return self._model.probabilities(state, slates, behaviours)


class CorrectedResponses(Responses):
    """The responses with a correction, in one context.

    A user's state was fitted to logged feedback. So it is updated with the feedback that the same
    noise gives without the correction, in the commonest context. Otherwise the lower rates would
    make every user less keen, and well-matched items would make them keener.
    """

    _model: FittedModel

    def __init__(
        self,
        model: FittedModel,
        correction: Correction,
        factors: tuple[Tensor, Tensor],
        popularity: Tensor,
        context: Tensor,
    ) -> None:
        """`factors` are those of the match, and `context` holds the context's (C,) codes."""
        super().__init__(model)
        assert isinstance(model.link, JointBehaviours)
        self._link = model.link
        self._exempt = correction.exempt
        self._user_factors, self._item_factors = factors
        self._popularity = popularity
        self._slopes = correction.terms[1:].T.contiguous()
        self._levels = (
            correction.terms[0] + model.context_scores(context[None])[0] * self._link.scale
        )
        self._exempt_levels = self._levels * self._exempt
        self._both_levels = torch.stack([self._levels, self._exempt_levels], 1)[..., None]
        self._exempt_columns: list[int] = self._exempt.nonzero()[:, 0].tolist()

    def draw(
        self, state: State, users: Tensor, slates: Tensor, noise: Tensor, noticed: Tensor
    ) -> tuple[Tensor, Tensor]:
        count = noise.shape[-1]
        margins = self._link.margins(self._model.scores(state, slates, count), noise)
        both = margins[:, None] + self._both_levels
        both[:, 0].addmm_(self._slopes, self.covariates(users, slates).view(2, -1))
        self._link.decide(both.view(count, -1))
        corrected, plain = both.mul_(noticed.flatten().float()).unbind(1)
        for column in self._exempt_columns:
            corrected[column] = plain[column]
        return corrected.T.contiguous().view(noise.shape), plain.T.view(noise.shape)

    def probabilities(
        self,
        state: State,
        users: Tensor,
        slates: Tensor | None,
        behaviours: int,
        shifts: Tensor | None = None,
    ) -> Tensor:
        scores = self._model.scores(state, slates, behaviours)
        if shifts is not None:
            scores = scores + shifts / self._link.scale[:behaviours]
        return self.marginals(scores, users, slates)

    def marginals(self, scores: Tensor, users: Tensor, slates: Tensor | None) -> Tensor:
        """Turn the model's (B, K, F) scores into probabilities. They may be of the first few."""
        count = scores.shape[-1]
        covariates = self.covariates(users, slates).flatten(1)
        shifts = self._levels[:count, None].addmm(self._slopes[:count], covariates)
        corrected = self._link.marginals(scores, shifts.T.view(scores.shape))
        if not self._exempt_columns or self._exempt_columns[0] >= count:
            return corrected
        exempt = self._link.marginals(scores, self._exempt_levels[:count])
        return exempt.where(self._exempt[:count], corrected)

    def covariates(self, users: Tensor, slates: Tensor | None) -> Tensor:
        """Return the (2, B, K) match and popularity, or (2, B, N) for all items."""
        queries = self._user_factors.index_select(0, users)
        if slates is None:
            match = queries @ self._item_factors.T
            return torch.stack([match, self._popularity.expand_as(match)])
        match = embedding(slates, self._item_factors).bmm(queries[..., None])[..., 0]
        return torch.stack([match, self._popularity.take(slates)])
