"""What a gate asks beside the lift: guardrails, segments of users, and an A/B test's size."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from kuaisim.core.errors import InputError, unknown
from kuaisim.core.statistics import LEVEL, Estimate, at_level
from kuaisim.data.files.sources import plain_name
from kuaisim.envs.metrics import per_episode
from kuaisim.evaluation.simulation import Episodes, Mask, SimulatedPair, item_rewards
from kuaisim.simulator.simulator import Simulator

POWER = 0.8
"""The chance with which an A/B test of `sample_size` finds the lift."""
_LOWER_IS_BETTER = ("retention/return_day", "retention/churn")
_MOST_SEGMENTS = 12
"""A feature's rarer values share one segment."""
_ACTIVITY_SHARE = 0.2


class Limit(NamedTuple):
    """A size of change: in a metric's own units, or as a share of A's value."""

    size: float
    is_relative: bool
    sign: int
    """1 or -1 if it was written with a sign, and otherwise 0."""

    @classmethod
    def parse(cls, given: object, what: str) -> Self:
        text = str(given).strip().replace("\N{MINUS SIGN}", "-")
        try:
            value = float(text.removesuffix("%"))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise InputError(f"{what}: {given!r} is neither a number nor a percentage such as 2%.")
        is_relative = text.endswith("%")
        size = abs(value) / 100 if is_relative else abs(value)
        return cls(size, is_relative, text.startswith("+") - text.startswith("-"))

    def of(self, value: float, what: str) -> float:
        """Return the size in the units of a metric on which A has this value."""
        if not self.is_relative and self.size >= 1 and self.size > abs(value) > 0:
            raise InputError(
                f"{what}: {self.size:g} is more than A's whole value, {value:.4g}. Did you mean "
                f"{self.size:g}%? Write a limit this large as a percentage."
            )
        return self.size * abs(value) if self.is_relative else self.size


def as_share(change: float, base: float) -> str:
    """Give a change as a share of A's value, where that is positive."""
    return f"{change / base:+z.1%}" if base > 0 else f"{change:+.4g}"


def as_shares(lift: Estimate, base: float) -> str:
    mean, low, high = (as_share(end, base) for end in (lift["mean"], lift["low"], lift["high"]))
    return f"{mean} ({low} to {high})"


def direction(metric: str, simulator: Simulator) -> int:
    """Return 1 if more is better, -1 if less is, and 0 if nothing says, as for a plug-in's."""
    if metric.startswith(("scenario/", "metric/")):
        return 0
    negative = [f"behaviour/{name}_rate" for name in simulator.catalogue.behaviours.negative]
    return -1 if metric in (*negative, *_LOWER_IS_BETTER) else 1


@dataclass(frozen=True)
class Guard:
    """A metric that B may harm only so far."""

    metric: str
    """The metric's full name."""
    a: float
    """A's value of it."""
    limit: float
    """The most that it may change, in its own units: negative for a fall, positive for a rise."""
    lift: Estimate
    """B minus A in the simulator."""
    status: Literal["passed", "failed", "uncertain"]
    """Whether the lift's interval is within the limit, beyond it, or on both sides of it."""

    def sentence(self) -> str:
        """Say what is wrong with a guardrail that has not passed."""
        finding = "is broken" if self.status == "failed" else "may be broken"
        cure = "" if self.status == "failed" else " More --users, or a wider limit, may settle it."
        return (
            f"The guardrail on {self.metric} {finding}: the change is "
            f"{as_shares(self.lift, self.a)}, and the limit {as_share(self.limit, self.a)}.{cure}"
        )


def guarded_metrics(
    limits: Mapping[str, Limit], metrics: Collection[str], simulator: Simulator
) -> list[tuple[str, Limit]]:
    """Give each guard its metric's full name, and its limit the sign of the harm."""
    found = []
    for name, limit in limits.items():
        matches = [each for each in metrics if plain_name(name) in _spellings(each)]
        if len(matches) != 1:
            raise unknown("metric to guard", name, matches or list(metrics))
        better = direction(matches[0], simulator)
        if not (limit.sign or better):
            raise InputError(
                f"guard: nothing says whether more of {matches[0]} is better. Write the limit "
                "with a sign: -5% for the most that it may fall, or +5% for the most it may rise."
            )
        if limit.sign == better:
            harm = "fall" if better > 0 else "rise"
            raise InputError(
                f"guard: it is a {harm} in {matches[0]} that does harm. Leave out the limit's sign."
            )
        found.append((matches[0], limit._replace(sign=limit.sign or -better)))
    return found


def _spellings(metric: str) -> set[str]:
    name = metric.partition("/")[2]
    return {*map(plain_name, (metric, name, re.sub("_(rate|per_item)$", "", name)))}


def check_guard(metric: str, limit: Limit, pair: SimulatedPair, level: float) -> Guard:
    lift = at_level(pair.lifts[metric], level)
    base = pair.a.evaluation.metrics[metric]["mean"]
    size = limit.of(base, f"guard {metric}")
    least, most = sorted(limit.sign * end for end in (lift["low"], lift["high"]))
    status: Literal["passed", "failed", "uncertain"] = "uncertain"
    if most <= size:
        status = "passed"
    elif least > size:
        status = "failed"
    return Guard(metric, base, math.copysign(size, limit.sign), lift, status)


@dataclass(frozen=True)
class Segment:
    """The result for some of the users."""

    feature: str
    """A feature of the users, or `activity`, which is their number of logged rows."""
    value: str
    """The feature's value. For `activity` it is `new`, `regular` or `heavy`."""
    description: str
    """Who they are, in words."""
    users: int
    """How many of them were simulated."""
    a: float
    """A's primary metric for them."""
    lift: Estimate
    """The judged lift for them, with a 95% interval that does not allow for the other segments."""


class UserGroup(NamedTuple):
    feature: str
    value: str
    description: str
    members: Tensor
    """(U,) booleans."""


def user_groups(simulator: Simulator, features: Sequence[str]) -> list[UserGroup]:
    """Split the users by their activity, and by each of these features."""
    groups, attributes = list(_by_activity(simulator)), simulator.catalogue.user_attributes
    plain = {plain_name(name): name for name in ("activity", *attributes.columns)}
    named = (plain.get(plain_name(name), name) for name in features)
    for feature in dict.fromkeys(named):
        if feature == "activity" and feature not in attributes.columns:
            continue
        if feature not in attributes.columns:
            raise unknown("user feature", feature, ["activity", *attributes.columns])
        attribute = attributes.column(feature)
        values, members = attribute.values[:_MOST_SEGMENTS], attribute.multi_hot.T[:_MOST_SEGMENTS]
        for value, marks in zip(values, members, strict=True):
            groups.append(UserGroup(feature, value, f"{feature} is {value}", marks))
        rest = ~members.any(0)
        groups.append(UserGroup(feature, "(other)", f"{feature} is another, or unknown", rest))
    return groups


def _by_activity(simulator: Simulator) -> Iterator[UserGroup]:
    """New users are the fifth with the fewest rows, and heavy ones the fifth with the most."""
    rows = simulator.histories.lengths
    ordered, count = rows.sort().values, max(1, int(_ACTIVITY_SHARE * len(rows)))
    few, many = int(ordered[count - 1]), int(ordered[-count])
    many = max(many, few + 1)
    yield UserGroup("activity", "new", f"new users, with {few:,} logged rows or fewer", rows <= few)
    yield UserGroup("activity", "regular", "regular users", (rows > few) & (rows < many))
    yield UserGroup(
        "activity", "heavy", f"heavy users, with {many:,} logged rows or more", rows >= many
    )


def segment_results(
    groups: Sequence[UserGroup], pair: SimulatedPair, lift_among: Callable[[Mask], Estimate]
) -> list[Segment]:
    """A group needs two simulated users, since one gives no interval."""
    played, found = pair.a.rollout.users, []
    for feature, value, description, members in groups:
        mask = members[played].numpy()
        users = len(torch.unique(played[mask]))
        if users > 1:
            base = float(per_episode(pair.a.evaluation.per_user[mask])[pair.metric].mean())
            found.append(Segment(feature, value, description, users, base, lift_among(mask)))
    return found


def items_per_visit(side: Episodes) -> float | None:
    """Return the mean rows of the log's sessions, if it has any and the metric is per item.

    The other tasks' metrics belong to a whole simulated session, so they suit no other length.
    """
    report = side.env.simulator.report
    lengths = report.responses.session_lengths if report and report.responses else None
    if side.env.tier != "request" or lengths is None:
        return None
    return float(np.average(lengths.rows, weights=lengths.sessions))


def sample_size(pair: SimulatedPair, gain: float, items: float | None) -> int | None:
    """Return the users that each arm needs, or None for no gain.

    Each user sees this many `items`, or else plays one episode.
    """
    if gain <= 0:
        return None
    variance = sum(_user_variance(side, pair.metric, items) for side in (pair.a, pair.b))
    return max(2, math.ceil((ndtri(1 - LEVEL / 2) + ndtri(POWER)) ** 2 * variance / gain**2))


def _user_variance(side: Episodes, metric: str, items: float | None) -> float:
    """Users differ however much they see, whereas the noise of single items averages out."""
    variance = float(np.var(per_episode(side.evaluation.per_user)[metric], ddof=1))
    rewards = item_rewards(side.rollout, side.env).transpose(0, 1).flatten(1)
    if items is None or rewards.shape[1] < 2:
        return variance
    noise = float(rewards.var(1).mean())
    return max(0, variance - noise / rewards.shape[1]) + noise / items
