"""Links turn scores into feedback: the interface, the original KuaiSim's link, and the default."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from kuaisim.data.behaviours import unpack
from kuaisim.simulator.solvers import minimise

_MIN_ROWS, _MAX_CHANCE = 20, 1e-6
"""A pair that no row has is ruled out if each of the two has this many rows, and if independent
outcomes would miss each other this rarely. Otherwise a pair would be ruled out for being rare."""
_ROWS_AT_ONCE = 2**18
QUADRATURE = ((0.0, 2 / 3), (3**0.5, 1 / 6), (-(3**0.5), 1 / 6))
"""The Gauss-Hermite points and weights by which a mean is taken over a normal logit."""


def expected_sigmoid(logits: Tensor, variances: Tensor | None) -> Tensor:
    """Return the mean probability of normal logits. None stands for logits that are certain."""
    if variances is None:
        return logits.sigmoid()
    stds = variances.sqrt()
    first, *others = (weight * (logits + point * stds).sigmoid() for point, weight in QUADRATURE)
    return sum(others, first)


class Exclusion(NamedTuple):
    """Two behaviours, by index, and the two values that they never have in the same row."""

    earlier: int
    earlier_occurs: bool
    later: int
    later_occurs: bool


def find_exclusions(feedback: Tensor) -> list[Exclusion]:
    """Return the exclusions of (R, F) booleans, together with all those that they imply.

    Because the implied ones are listed, behaviours that are drawn in order never reach a later one
    that may neither occur nor fail to.
    """
    from scipy.stats import hypergeom  # A training worker never needs it.

    count = feedback.shape[1]
    # Outcome f is that behaviour f does not occur, and outcome F + f is that it does.
    parts = (torch.cat([~part, part], 1).float() for part in feedback.split(_ROWS_AT_ONCE))
    together = torch.stack([(part.T @ part).cpu() for part in parts]).double().sum(0)
    counts = together.diag().numpy()
    chance = torch.from_numpy(hypergeom.pmf(0, len(feedback), counts[:, None], counts))
    is_common = together.diag() >= _MIN_ROWS
    excluded = (together == 0) & (chance < _MAX_CHANCE) & is_common.outer(is_common)
    # If p excludes an outcome and q excludes its opposite, then p excludes q.
    for outcome in range(2 * count):
        excluded |= excluded[:, outcome].outer(excluded[(outcome + count) % (2 * count)])
    return [
        Exclusion(first % count, first >= count, second % count, second >= count)
        for first, second in excluded.nonzero().tolist()
        if first % count < second % count
    ]


class Link(nn.Module, ABC):
    """Turns a model's (..., F) scores into a joint distribution of the behaviours."""

    exclusions: Sequence[Exclusion] = ()
    """The pairs of outcomes that it never draws together."""

    @abstractmethod
    def losses(self, scores: Tensor, feedback: Tensor) -> Tensor:
        """Return the (R, F) training losses of (R, F) feedback."""

    @abstractmethod
    def draw(self, scores: Tensor, noise: Tensor) -> Tensor:
        """Draw zeros and ones, using one uniform number for each."""

    @abstractmethod
    def marginals(self, scores: Tensor, *, variances: Tensor | None = None) -> Tensor:
        """Return each behaviour's probability. `scores` may hold only the first few.

        Scores that are uncertain have `variances`, and count as independent. Only the posterior
        model has those, and its link's scale is 1.
        """

    @abstractmethod
    def initialise(self, feedback: Tensor) -> None:
        """Initialise the link from a sample of the training feedback."""

    def rule_out(self, feedback: Tensor) -> None:
        """Rule out the pairs of outcomes that these (R, F) logged booleans exclude."""

    def recalibrate(self, scores: Tensor, feedback: Tensor) -> None:
        """Adjust to the validation rows, once the model is trained."""


class DoubledSigmoid(Link):
    """The original KuaiSim's link: independent probabilities of sigmoid(sigmoid(score)).

    Those lie between .5 and .73. In the loss, a behaviour's negatives together weigh as much as its
    positives.
    """

    odds: Tensor

    def __init__(self, behaviours: int) -> None:
        super().__init__()
        self.register_buffer("odds", torch.ones(behaviours))

    def losses(self, scores: Tensor, feedback: Tensor) -> Tensor:
        weights = feedback + (1 - feedback) * self.odds
        return binary_cross_entropy_with_logits(
            scores.sigmoid(), feedback, weights, reduction="none"
        )

    def draw(self, scores: Tensor, noise: Tensor) -> Tensor:
        return (noise < self.marginals(scores)).float()

    def marginals(self, scores: Tensor, *, variances: Tensor | None = None) -> Tensor:
        return scores.sigmoid().sigmoid()

    def initialise(self, feedback: Tensor) -> None:
        self.odds = feedback.sum(0) / (1 - feedback).sum(0).clamp_min(1)


MAX_CAUSES = 6
"""Only the first few behaviours affect later ones, because a marginal sums over their patterns."""
_CERTAIN = 30.0
"""The logit of a behaviour that has to occur. It is finite, so that a loss always is."""

_Fixed = frozenset[tuple[int, bool]]
"""Later behaviours, each with the only value that it can still take."""


class JointBehaviours(Link):
    """A logit is scale * score + bias + the offsets of the earlier behaviours that occurred.

    Where the earlier behaviours leave it only one value under the `exclusions`, it has that value.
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
        """(causes, F) what the row's behaviour adds to the logit of the column's behaviour."""
        return self.links * self.allowed

    def losses(self, scores: Tensor, feedback: Tensor) -> Tensor:
        """Return each behaviour's negative log-likelihood, given the row's earlier behaviours."""
        logits = self.conditional_logits(scores, feedback)
        return binary_cross_entropy_with_logits(logits, feedback, reduction="none")

    def conditional_logits(self, scores: Tensor, feedback: Tensor) -> Tensor:
        logits = self._logits(scores) + feedback[:, : self.causes] @ self.offsets
        for exclusion in self.exclusions:
            applies = feedback[:, exclusion.earlier] == exclusion.earlier_occurs
            logits[:, exclusion.later].masked_fill_(applies, _logit_under(exclusion))
        return logits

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
        offsets = self.offsets
        for behaviour, margin in enumerate(margins.unbind()):
            for exclusion in self._exclusions_of(behaviour):
                applies = (margins[exclusion.earlier] > 0) == exclusion.earlier_occurs
                margin.masked_fill_(applies, _logit_under(exclusion))
            if behaviour < self.causes:
                margins.addr_(offsets[behaviour], margin.sign().relu_())
        return margins.sign_().relu_()

    def marginals(
        self, scores: Tensor, shifts: Tensor | None = None, *, variances: Tensor | None = None
    ) -> Tensor:
        """Return the probabilities, after adding any `shifts` to the logits."""
        count = scores.shape[-1]
        logits = self._logits(scores)
        logits = logits if shifts is None else logits + shifts
        marginals = []
        # A branch holds, at p, the probability that the causes so far have the pattern with code p,
        # and that the other earlier behaviours fix the values in its key. Usually there is one.
        branches: dict[_Fixed, Tensor] = {frozenset(): torch.ones_like(logits[None, ..., 0])}
        for behaviour in range(count):
            free = expected_sigmoid(
                self._given_causes(logits[..., behaviour], behaviour),
                None if variances is None else variances[..., behaviour],
            )
            outcomes = []
            total = torch.zeros_like(free[0])
            for fixed, probabilities in branches.items():
                occurs = probabilities * dict(fixed).get(behaviour, free)
                outcomes.append((fixed, probabilities, occurs))
                total += occurs.sum(0)
            marginals.append(total)
            if behaviour < count - 1:
                branches = self._next_branches(outcomes, behaviour)
        return torch.stack(marginals, -1)

    def _given_causes(self, logits: Tensor, behaviour: int) -> Tensor:
        """Return a behaviour's logits, with a first dimension for the causes' patterns."""
        causes = min(behaviour, self.causes)
        shape = (-1, *[1] * logits.dim())
        patterns = unpack(torch.arange(2**causes, device=logits.device), causes)
        shifted = logits + (patterns @ self.offsets[:causes, behaviour]).view(shape)
        for exclusion in self._exclusions_of(behaviour):
            if exclusion.earlier < causes:
                applies = patterns[:, exclusion.earlier] == exclusion.earlier_occurs
                shifted.masked_fill_(applies.view(shape), _logit_under(exclusion) * torch.inf)
        return shifted

    def _next_branches(
        self, outcomes: list[tuple[_Fixed, Tensor, Tensor]], behaviour: int
    ) -> dict[_Fixed, Tensor]:
        """Split each branch's probabilities by whether this behaviour occurs."""
        if behaviour < self.causes:
            return {fixed: torch.cat([both - occurs, occurs]) for fixed, both, occurs in outcomes}
        exclusions = [exclusion for exclusion in self.exclusions if exclusion.earlier == behaviour]
        branches: dict[_Fixed, Tensor] = {}
        for fixed, both, occurs in outcomes:
            remaining = frozenset(pair for pair in fixed if pair[0] != behaviour)
            parts = {False: both - occurs, True: occurs} if exclusions else {False: both}
            for value, part in parts.items():
                if exclusions and (behaviour, not value) in fixed:
                    continue
                key = remaining | {
                    (exclusion.later, not exclusion.later_occurs)
                    for exclusion in exclusions
                    if exclusion.earlier_occurs == value
                }
                branches[key] = branches[key] + part if key in branches else part
        return branches

    def _exclusions_of(self, behaviour: int) -> list[Exclusion]:
        return [exclusion for exclusion in self.exclusions if exclusion.later == behaviour]

    def initialise(self, feedback: Tensor) -> None:
        """Start at the base rates. Adam would take longer than the fit to reach a logit of -7."""
        self.refit(torch.zeros_like(feedback), feedback, prior_std=3.0)
        # With a free scale, the model's weights could evade their priors by shrinking together.
        self.scale.requires_grad_(False)

    def rule_out(self, feedback: Tensor) -> None:
        self.exclusions = find_exclusions(feedback)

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


def _logit_under(exclusion: Exclusion) -> float:
    """Return the later behaviour's logit, where the earlier one has the excluding value."""
    return -_CERTAIN if exclusion.later_occurs else _CERTAIN
