"""The study of estimators, as tables and a page."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from kuaisim.evaluation.off_policy.estimators import ESTIMATORS, NO_INTERVAL
from kuaisim.extras.studies.estimators.measurement import TARGET_EPSILON, Condition
from kuaisim.reporting.page import LOG_AXIS, Bullets, Chart, Charts, Heading, Part, Series
from kuaisim.reporting.tables import Table, number

TITLE = "Which off-policy estimator can be trusted?"
_SCORES = {"relative_error": ".1%", "rank_correlation": ".2f", "regret": ".4f", "coverage": ".0%"}
_FACTORS = {
    "episodes": "The log's size, in episodes",
    "epsilon": "The logging policy's randomness",
    "slate_size": "The slate's size",
}


@dataclass(frozen=True)
class Findings:
    simulator: str
    varied: Mapping[str, list[Condition]]
    results: Mapping[Condition, dict[str, Any]]

    @property
    def base(self) -> Condition:
        conditions = self.varied["episodes"]
        return conditions[len(conditions) // 2]

    def parts(self) -> Iterator[Part]:
        base, truth = self.base, self.results[self.base]["truth"]
        yield (
            f"On {self.simulator}, the logging policy shows popular items, and draws each slot "
            f"uniformly from {base.items} items with probability epsilon. From each of "
            f"{base.repeats} such logs, each estimator values {len(truth)} target policies, which "
            f"have an epsilon of {TARGET_EPSILON}. The env has rho={base.rho:g}, and an episode "
            f"has {base.requests} request(s)."
        )
        yield Bullets(
            [
                "Relative error is the root mean squared error, over the targets' mean true value.",
                "Rank correlation is Kendall's tau between the estimated and the true values.",
                "Regret is the best true reward per item, minus that of the estimator's choice.",
                "Coverage is how often the 95% interval holds the true value. Below an effective "
                f"sample size of {NO_INTERVAL}, the interval is the whole range, and always does.",
                *["With one request, pdis is ips, so it is not drawn."] * (base.requests == 1),
                "These are simulated users. On real ones the estimators may rank differently.",
            ]
        )
        yield self.table(base)
        rows = [[name, f"{it:.4f}"] for name, it in sorted(truth.items(), key=lambda it: -it[1])]
        yield Table(["target", "true reward per item"], rows, "The targets, in that condition")
        for factor, conditions in self.varied.items():
            yield Heading(_FACTORS[factor])
            yield Charts([self._chart(factor, conditions, it) for it in _SCORES], columns=2)
            yield from (self.table(it) for it in conditions if it != base)

    def table(self, condition: Condition) -> Table:
        rows = [
            [name, *(number(scores[key], spec) for key, spec in _SCORES.items())]
            for name, scores in self.results[condition]["scores"].items()
        ]
        caption = (
            f"{condition.episodes:,} episodes, epsilon {condition.epsilon:g}, and slates of "
            f"{condition.slate_size}"
        )
        return Table(["estimator", *map(_words, _SCORES)], rows, caption)

    def metrics(self) -> dict[str, float | None]:
        scores = self.results[self.base]["scores"]
        return {f"{key}/{name}": it[key] for name, it in scores.items() for key in _SCORES}

    def _chart(self, factor: str, conditions: list[Condition], score: str) -> Chart:
        x = [getattr(it, factor) for it in conditions]
        series = [
            Series(name, x, [self.results[it]["scores"][name][score] for it in conditions])
            for name in ESTIMATORS
            if name != "pdis" or self.base.requests > 1
        ]
        x_axis = {"tickvals": x} | ({"type": "log"} if factor == "episodes" else {})
        y_axis = LOG_AXIS if score == "relative_error" else {}
        return Chart(_words(score), _words(factor), _words(score), series, x_axis, y_axis)


def _words(key: str) -> str:
    return key.replace("_", " ")
