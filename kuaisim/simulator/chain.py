"""Dependent behaviours: each one's logit gets an offset for every earlier one that fired."""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from kuaisim.data.behaviours import unpack

MAX_CAUSES = 6
"""Only this many first behaviours move later ones, since a marginal sums over their patterns."""


class Chain(nn.Module):
    """Turns a model's (..., F) scores into a joint law of the behaviours.

    A logit is scale * score + bias + the offsets of the earlier behaviours that fired.
    """

    allowed: Tensor

    def __init__(self, behaviours: int) -> None:
        super().__init__()
        self.causes = min(behaviours - 1, MAX_CAUSES)
        self.scale = nn.Parameter(torch.ones(behaviours))
        self.bias = nn.Parameter(torch.zeros(behaviours))
        self.links = nn.Parameter(torch.zeros(self.causes, behaviours))
        self.register_buffer("allowed", torch.ones_like(self.links).triu(1), persistent=False)

    @property
    def offsets(self) -> Tensor:
        """(causes, F) what the row's behaviour adds to the column's logit."""
        return self.links * self.allowed

    def loss(self, scores: Tensor, feedback: Tensor) -> Tensor:
        """The negative log-likelihood of (R, F) feedback, summed over rows and behaviours."""
        logits = self._logits(scores) + feedback[:, : self.causes] @ self.offsets
        return binary_cross_entropy_with_logits(logits, feedback, reduction="sum")

    def draw(self, scores: Tensor, noise: Tensor) -> Tensor:
        """A behaviour fires where its uniform number is below its conditional probability."""
        # With a row for each behaviour, every operation runs along the long dimension.
        rows = scores.flatten(0, -2).T
        luck = noise.flatten(0, -2).T.contiguous()
        margins = (1 - luck).div_(luck).log_().add_(self.bias[:, None])
        margins.addcmul_(rows, self.scale[:, None])
        for margin, offsets in zip(margins.unbind(), self.offsets.unbind(), strict=False):
            margins.addr_(offsets, margin.sign().relu_())
        return margins.sign_().relu_().T.contiguous().view(scores.shape)

    def marginals(self, scores: Tensor) -> Tensor:
        """The exact probabilities of the behaviours, which may be the first few of the F."""
        logits, count = self._logits(scores), scores.shape[-1]
        marginals = []
        # chances[p] is the probability that the causes so far fired in the pattern with code p.
        chances = torch.ones_like(logits[None, ..., 0])
        for behaviour in range(count):
            causes = min(behaviour, self.causes)
            patterns = unpack(torch.arange(2**causes, device=logits.device), causes)
            offsets = patterns @ self.offsets[:causes, behaviour]
            shifted = logits[..., behaviour] + offsets.view(-1, *[1] * (logits.dim() - 1))
            fires = chances * shifted.sigmoid()
            marginals.append(fires.sum(0))
            if behaviour < min(self.causes, count - 1):
                chances = torch.cat([chances - fires, fires])
        return torch.stack(marginals, -1)

    def refit(self, scores: Tensor, feedback: Tensor, spread: float) -> None:
        """Fit to fixed scores, with a Gaussian prior of this `spread` around the present values.

        The prior is what keeps a behaviour with a handful of positives in its place.
        """
        parameters = list(self.parameters())
        priors = [parameter.detach().clone() for parameter in parameters]
        optimizer = torch.optim.LBFGS(
            parameters, max_iter=100, tolerance_change=1e-3, line_search_fn="strong_wolfe"
        )

        def objective() -> Tensor:
            optimizer.zero_grad()
            moved = sum(
                (now - was).square().sum() for now, was in zip(parameters, priors, strict=True)
            )
            loss = self.loss(scores, feedback) + moved / (2 * spread**2)
            loss.backward()
            return loss.detach()

        optimizer.step(objective)

    def _logits(self, scores: Tensor) -> Tensor:
        count = scores.shape[-1]
        return torch.addcmul(self.bias[:count], scores, self.scale[:count])
