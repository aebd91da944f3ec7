"""The default link. Each behaviour's logit gets an offset for every earlier one that occurred."""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from kuaisim.data.behaviours import unpack
from kuaisim.simulator.models.link import Link
from kuaisim.simulator.solvers import minimise

MAX_CAUSES = 6
"""Only the first few behaviours affect later ones, because a marginal sums over their patterns."""


class JointBehaviours(Link):
    """A logit is scale * score + bias + the offsets of the earlier behaviours that occurred."""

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
        """(causes, F) what the row's behaviour adds to the logit of the column's behaviour."""
        return self.links * self.allowed

    def losses(self, scores: Tensor, feedback: Tensor) -> Tensor:
        """Return each behaviour's negative log-likelihood, given the row's earlier behaviours."""
        logits = self.conditional_logits(scores, feedback)
        return binary_cross_entropy_with_logits(logits, feedback, reduction="none")

    def conditional_logits(self, scores: Tensor, feedback: Tensor) -> Tensor:
        return self._logits(scores) + feedback[:, : self.causes] @ self.offsets

    def draw(self, scores: Tensor, noise: Tensor) -> Tensor:
        """A behaviour occurs where its uniform number is below its conditional probability."""
        return self.decide(self.margins(scores, noise)).T.contiguous().view(scores.shape)

    def margins(self, scores: Tensor, noise: Tensor) -> Tensor:
        """Return the (F, R) amounts by which the logits exceed those of the noise."""
        # With a row for each behaviour, every operation runs along the long dimension.
        noise = noise.flatten(0, -2).T.contiguous()
        margins = (1 - noise).div_(noise).log_().add_(self.bias[:, None])
        return margins.addcmul_(scores.flatten(0, -2).T, self.scale[:, None])

    def decide(self, margins: Tensor) -> Tensor:
        """Turn `margins` into (F, R) feedback, in place."""
        for margin, offsets in zip(margins.unbind(), self.offsets.unbind(), strict=False):
            margins.addr_(offsets, margin.sign().relu_())
        return margins.sign_().relu_()

    def marginals(self, scores: Tensor, shifts: Tensor | None = None) -> Tensor:
        """Return the exact probabilities, after adding any `shifts` to the logits."""
        logits, count = self._logits(scores), scores.shape[-1]
        logits = logits if shifts is None else logits + shifts
        marginals = []
        # probabilities[p] is that of the earlier behaviours having the pattern with code p.
        probabilities = torch.ones_like(logits[None, ..., 0])
        for behaviour in range(count):
            causes = min(behaviour, self.causes)
            patterns = unpack(torch.arange(2**causes, device=logits.device), causes)
            offsets = patterns @ self.offsets[:causes, behaviour]
            shifted = logits[..., behaviour] + offsets.view(-1, *[1] * (logits.dim() - 1))
            occurs = probabilities * shifted.sigmoid()
            marginals.append(occurs.sum(0))
            if behaviour < min(self.causes, count - 1):
                probabilities = torch.cat([probabilities - occurs, occurs])
        return torch.stack(marginals, -1)

    def initialise(self, feedback: Tensor) -> None:
        """Start at the base rates. Adam would take longer than the fit to reach a logit of -7."""
        self.refit(torch.zeros_like(feedback), feedback, prior_std=3.0)
        # With a free scale, the model's weights could evade their priors by shrinking together.
        self.scale.requires_grad_(False)

    def recalibrate(self, scores: Tensor, feedback: Tensor) -> None:
        self.scale.requires_grad_(True)
        self.refit(scores, feedback, prior_std=0.1)

    def refit(self, scores: Tensor, feedback: Tensor, prior_std: float) -> None:
        """Fit to fixed scores, with a Gaussian prior centred on the current parameters.

        The prior keeps a behaviour with very few positives from being overfitted.
        """
        parameters = list(self.parameters())
        priors = [parameter.detach().clone() for parameter in parameters]

        def loss() -> Tensor:
            pairs = zip(parameters, priors, strict=True)
            distance = sum((parameter - prior).square().sum() for parameter, prior in pairs)
            return self.losses(scores, feedback).sum() + distance / (2 * prior_std**2)

        minimise(parameters, loss, tolerance=1e-3)

    def _logits(self, scores: Tensor) -> Tensor:
        count = scores.shape[-1]
        return torch.addcmul(self.bias[:count], scores, self.scale[:count])
