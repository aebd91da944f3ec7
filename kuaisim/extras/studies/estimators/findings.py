"""The study of estimators, as tables and a page."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from kuaisim.evaluation.off_policy.estimators import ESTIMATORS, NO_INTERVAL
from kuaisim.extras.studies.estimators.measurement import TARGET_EPSILON, Condition
from kuaisim.extras.studies.results import Findings, in_words
from kuaisim.reporting.page import LOG_AXIS, Bullets, Chart, Charts, Heading, Part, Series
from kuaisim.reporting.tables import Table, number

_SCORES = {"relative_error": ".1%", "rank_correlation": ".2f", "regret": ".4f", "coverage": ".0%"}
"""The format of each score."""
_HEADINGS = {
    "episodes": "The log's size, in episodes",
    "epsilon": "The logging policy's randomness",
    "slate_size": "The slate's size",
}


@dataclass(frozen=True)
class EstimatorFindings(Findings):
    title = "Which off-policy estimator can be trusted?"

    varied: Mapping[str, list[Condition]]
    """For each factor, the conditions that differ only in it."""
    results: Mapping[Condition, dict[str, Any]]
    simulator_name: str

    @property
    def base(self) -> Condition:
        """The condition in which every factor has its middle value."""
        conditions = self.varied["episodes"]
        return conditions[len(conditions) // 2]

    def page(self) -> Iterator[Part]:
        base = self.base
        truth = self.results[base]["truth"]
        yield (
            f"On {self.simulator_name}, the logging policy shows popular items, and draws each "
            f"slot uniformly from {base.items} items with probability epsilon. From each of "
            f"{base.repeats} such logs, each estimator values {len(truth)} target policies, which "
            f"have an epsilon of {TARGET_EPSILON}. The env has rho={base.rho:g}, and an episode "
            f"has {base.requests} request(s)."
        )
        yield Bullets(self._explanations())
        yield self._table(base)
        rows = [
            [name, f"{truth[name]:.4f}"] for name in sorted(truth, key=lambda name: -truth[name])
        ]
        yield Table(["target", "true reward per item"], rows, "The targets, in that condition")
        for factor, conditions in self.varied.items():
            yield Heading(_HEADINGS[factor])
            yield Charts([self._chart(factor, conditions, score) for score in _SCORES], columns=2)
            yield from (self._table(condition) for condition in conditions if condition != base)

    def tables(self) -> list[Table]:
        return [self._table(self.base)]

    def metrics(self) -> dict[str, float | None]:
        return {
            f"{key}/{estimator}": scores[key]
            for estimator, scores in self.results[self.base]["scores"].items()
            for key in _SCORES
        }

    def document(self) -> dict[str, Any]:
        conditions = [
            {factor: getattr(condition, factor) for factor in self.varied} | result
            for condition, result in self.results.items()
        ]
        return {"conditions": conditions}

    def _explanations(self) -> list[str]:
        lines = [
            "Relative error is the root mean squared error, over the targets' mean true value.",
            "Rank correlation is Kendall's tau between the estimated and the true values.",
            "Regret is the best true reward per item, minus that of the estimator's choice.",
            "Coverage is how often the 95% interval holds the true value. Below an effective "
            f"sample size of {NO_INTERVAL}, the interval is the whole range, and always does.",
        ]
        if self.base.requests == 1:
            lines.append("With one request, pdis is ips, so it is not drawn.")
        lines.append("These are simulated users. On real ones the estimators may rank differently.")
        return lines

    def _table(self, condition: Condition) -> Table:
        rows = [
            [name, *(number(scores[key], spec) for key, spec in _SCORES.items())]
            for name, scores in self.results[condition]["scores"].items()
        ]
        caption = (
            f"{condition.episodes:,} episodes, epsilon {condition.epsilon:g}, and slates of "
            f"{condition.slate_size}"
        )
        return Table(["estimator", *map(in_words, _SCORES)], rows, caption)

    def _chart(self, factor: str, conditions: list[Condition], score: str) -> Chart:
        x = [getattr(condition, factor) for condition in conditions]
        scores = [self.results[condition]["scores"] for condition in conditions]
        series = [
            Series(name, x, [by_estimator[name][score] for by_estimator in scores])
            for name in ESTIMATORS
            if name != "pdis" or self.base.requests > 1
        ]
        x_axis = {"tickvals": x} | ({"type": "log"} if factor == "episodes" else {})
        y_axis = LOG_AXIS if score == "relative_error" else {}
        return Chart(in_words(score), in_words(factor), in_words(score), series, x_axis, y_axis)
