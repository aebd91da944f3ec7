"""What `compare` returns."""

from dataclasses import dataclass
from typing import Any

from kuaisim.core.statistics import (
    Estimate,
)
from kuaisim.envs.metrics import Metrics
from kuaisim.evaluation.gate import Guard, Segment
from kuaisim.evaluation.held_out import HeldOut
from kuaisim.evaluation.simulation import Variant
from kuaisim.evaluation.verdict import (
    Verdict,
)


@dataclass(frozen=True)
class Example:
    """One user's first slates. An item is given by its title, or else by its id."""

    user: str
    """Whether the user is `new`, `regular` or `heavy`."""
    history: list[str]
    """The last few items to which they gave the primary behaviour."""
    a: list[str]
    """A's slate."""
    b: list[str]
    """B's slate."""


@dataclass(frozen=True)
class Comparison:
    """What `compare` found about one challenger, B, against the current policy, A."""

    verdict: Verdict
    """Whether B is `better`, `worse` or a `tie`, or else `cannot_judge`."""
    lift_verdict: Verdict
    """What the verdict would be without the guardrails."""
    question: str
    """The question that the verdict answers, in one sentence."""
    reasons: list[str]
    """The sentences that explain the verdict."""
    warnings: list[str]
    """Those of the `reasons` and `notes` that call for caution."""
    suspects: list[str]
    """`A` or `B`, if it predicts the test rows so well that it may have been trained on them."""
    task: str
    """The task on which they were compared."""
    reward: str
    """What an item's reward counts, such as `click + 2 x like`."""
    judged_lift: Estimate
    """B minus A in the task's primary metric, for a judge that knows what both rankers know.

    Where real rows overrule the judge, it is their lift, as the same share of A's value.
    """
    confidence: float
    """The level of its interval and of the guards'. It is 0.95, or more for several challengers."""
    min_lift: float
    """The smallest gain that is worth having, in the primary metric's units."""
    probability_better: float
    """The probability, by the judged lift, that B gains more than `min_lift`."""
    sample_size: int | None
    """The users that each arm of an A/B test needs to find the judged lift, if it is a gain."""
    items_per_visit: float | None
    """How many items each of them sees: the mean of the log's sessions. If it is None, each plays
    one simulated episode."""
    guards: list[Guard]
    """The result of each guardrail."""
    segments: list[Segment]
    """The judged lift for new, regular and heavy users, and by each of the given features."""
    examples: list[Example]
    """Both policies' first slates for a few users."""
    a: Metrics
    """The first policy's metrics, as in `Evaluation.metrics`."""
    b: Metrics
    """The second policy's metrics."""
    lift: Metrics
    """B minus A in the simulator as it is. Its 95% intervals cover the users and the worlds."""
    gains: list[str]
    """The metrics on which B is significantly better in the simulator."""
    harms: list[str]
    """The metrics on which B is significantly worse, such as more of a negative behaviour."""
    variants: list[Variant]
    """The comparison again, with each assumption weakened and strengthened."""
    held_out: HeldOut
    """Both policies and the simulator, scored on the log's held-out rows."""
    conditions: dict[str, Any]
    """The `users`, `seed` and `env` settings that both policies had."""
    notes: list[str]
    """Warnings about the env and the policies."""
    kernels: str
    """Which kernels computed it, as in `Evaluation.kernels`."""
