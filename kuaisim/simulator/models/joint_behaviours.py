"""Dependent behaviours: each one's logit gets an offset for every earlier one that fired."""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from kuaisim.data.behaviours import unpack
from kuaisim.simulator.models.link import Link

MAX_CAUSES = 6
"""Only this many first behaviours move later ones, since a marginal sums over their patterns."""


class JointBehaviours(Link):
    """A logit is scale * score + bias + the offsets of the earlier behaviours that fired."""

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

    def losses(self, scores: Tensor, feedback: Tensor) -> Tensor:
        """Negative log-likelihoods, each given the row's earlier behaviours."""
        logits = self._logits(scores) + feedback[:, : self.causes] @ self.offsets
        return binary_cross_entropy_with_logits(logits, feedback, reduction="none")

    def draw(self, scores: Tensor, noise: Tensor) -> Tensor:
        """A behaviour fires where its uniform number is below its conditional probability."""
        # With a row for each behaviour, every operation runs along the long dimension.
        rows = scores.flatten(0, -2).T
        noise = noise.flatten(0, -2).T.contiguous()
        margins = (1 - noise).div_(noise).log_().add_(self.bias[:, None])
        margins.addcmul_(rows, self.scale[:, None])
        for margin, offsets in zip(margins.unbind(), self.offsets.unbind(), strict=False):
            margins.addr_(offsets, margin.sign().relu_())
        return margins.sign_().relu_().T.contiguous().view(scores.shape)

    def marginals(self, scores: Tensor) -> Tensor:
        logits, count = self._logits(scores), scores.shape[-1]
        marginals = []
        # chances[p] is the probability that the causes so far fired in the pattern with code p.
        probabilities = torch.ones_like(logits[None, ..., 0])
        for behaviour in range(count):
            causes = min(behaviour, self.causes)
            patterns = unpack(torch.arange(2**causes, device=logits.device), causes)
            offsets = patterns @ self.offsets[:causes, behaviour]
            shifted = logits[..., behaviour] + offsets.view(-1, *[1] * (logits.dim() - 1))
            fires = probabilities * shifted.sigmoid()
            marginals.append(fires.sum(0))
            if behaviour < min(self.causes, count - 1):
                probabilities = torch.cat([probabilities - fires, fires])
        return torch.stack(marginals, -1)

    def begin(self, feedback: Tensor) -> None:
        """Adam's small steps would take longer than the whole fit to reach a logit of -7."""
        self.refit(torch.zeros_like(feedback), feedback, spread=3.0)
        # A free scale would let the model's weights slip their priors by shrinking together.
        self.scale.requires_grad_(False)

    def recalibrate(self, scores: Tensor, feedback: Tensor) -> None:
        self.scale.requires_grad_(True)
        self.refit(scores, feedback, spread=0.1)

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
            loss = self.losses(scores, feedback).sum() + moved / (2 * spread**2)
            loss.backward()
            return loss.detach()

        optimizer.step(objective)

    def _logits(self, scores: Tensor) -> Tensor:
        count = scores.shape[-1]
        return torch.addcmul(self.bias[:count], scores, self.scale[:count])
