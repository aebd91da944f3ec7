"""The report of a fit: what it measured, as typed parts.

To add a part, give it a dataclass and a field of `FitReport` here, measure it in `fit.py`, and lay
it out in `reporting/fidelity`. A new field needs a default, because the reports of earlier
releases lack it. The fields' names are keys of `Simulator.fit_report` and of stored simulators, so
they do not change. A metric is None where it is undefined, as an AUC is without positives.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from functools import cache
from typing import Any, Literal

from pydantic import TypeAdapter

from kuaisim.data.dataset import SplitKind

_LEAK_AUC, _LEAK_POSITIVES = 0.98, 30
"""An AUC above this suggests a leak, if the behaviour has at least this many positives."""
_STALE_SHARE = 0.5
"""Items go stale if those of the training days get less than this share of later responses."""


@dataclass(frozen=True)
class CalibrationBin:
    """Rows with similar predictions: their mean prediction, and their logged rate."""

    rows: int
    predicted: float
    logged: float


@dataclass(frozen=True)
class Accuracy:
    """How well one predictor predicts one behaviour."""

    auc: float | None
    log_loss: float
    calibration: list[CalibrationBin]
    calibration_error: float
    user_auc: float | None
    """The mean AUC among one user's rows in one context."""


@dataclass(frozen=True)
class BehaviourReport:
    """One behaviour on some held-out rows, as the simulator and simpler predictors see it."""

    positives: int
    logged_rate: float
    simulated_rate: float
    logged_given: dict[str, float | None]
    """The share of this behaviour's logged rows that have each behaviour too."""
    simulated_given: dict[str, float | None]
    simulator: Accuracy
    two_means: Accuracy
    """A logistic regression on the item's mean and the user's running mean."""
    item_mean: Accuracy
    uncorrected: Accuracy | None = None
    """The simulator without its selection correction. Only unbiased rows have this and its rate."""
    uncorrected_rate: float | None = None


@dataclass(frozen=True)
class UnbiasedReport:
    """The responses on rows whose items no recommender chose."""

    rows: int
    behaviours: dict[str, BehaviourReport]
    randomised: bool = False
    """False if the rows are a dense block of users and items, and not a random sample."""


@dataclass(frozen=True)
class ValidationReport:
    """The metrics by which a model and its settings are chosen."""

    loss: float
    auc: dict[str, float | None]


@dataclass(frozen=True)
class CorrectionReport:
    """The selection correction. Each mapping's keys are behaviours."""

    source: Literal["randomised_rows", "random_rates", "default"]
    rows: int
    """The number of randomised rows that it was fitted on."""
    stated_rates: dict[str, float]
    exempt: list[str]
    terms: dict[str, dict[str, float]]
    """Each behaviour's `level`, and its weights of `match` and `popularity`."""
    standard_errors: dict[str, dict[str, float]] | None
    random_rates: dict[str, float]
    """The simulated rates of uniformly drawn items."""
    uncorrected_rates: dict[str, float]


@dataclass(frozen=True)
class DriftReport:
    """How users change in a long rollout. A propensity is a user's rate on fixed probe items."""

    items: int
    propensity_before: float
    propensity_after: float
    correlation: float | None
    """The correlation across users between their primary propensities before and after."""
    requests: list[int]
    rates: dict[str, list[float]]
    """Each behaviour's mean propensity after each number of `requests`."""
    free_rates: dict[str, list[float]]
    """The same with a `kappa` of 1, so that nothing pulls users back to where they began."""


@dataclass(frozen=True)
class SessionLengths:
    """How many logged `sessions` have each number of `rows`."""

    rows: list[int]
    sessions: list[int]


@dataclass(frozen=True)
class TasteReport:
    """What a model with a posterior over users found, in logits of the primary behaviour."""

    factors: int
    """The number of latent factors that were kept."""
    factor_std: float
    features: dict[str, float]
    """The standard deviation of users' taste for an item feature's values, where any was found."""
    contexts: dict[str, float]
    """The same for the context columns."""
    user_std: float
    item_std: float
    trend_std: float
    """How far items' effects move with time. It is 0 if they do not."""

    @property
    def is_personal(self) -> bool:
        """Whether users differ in which items they prefer."""
        return bool(self.factors or self.features)


@dataclass(frozen=True)
class ResponseReport:
    """The checks of a response model that was fitted to the items that users were shown."""

    validation: ValidationReport
    test: dict[str, BehaviourReport]
    unbiased: UnbiasedReport | None
    session_lengths: SessionLengths | None
    correction: CorrectionReport | None = None
    epoch: int | None = None
    """The epoch whose weights were kept, if the model is trained in epochs."""
    drift: DriftReport | None = None
    """None if the model's users do not change in an episode."""
    taste: TasteReport | None = None


@dataclass(frozen=True)
class ChoiceReport:
    """The checks of the choice model, which is fitted to a log of positives."""

    rate: float
    """The rate of the primary behaviour on uniformly drawn items."""
    rate_is_stated: bool
    users: int
    top: int
    precision: float
    """The share of a user's `top` new items that they chose on the test rows."""
    popularity_precision: float
    repeat_share: float
    """The share of the choices on the test rows that the user had made before."""


@dataclass(frozen=True)
class OrdinaryReport:
    """An ordinary model's score, and the paired 95% interval of the simulator's lead over it."""

    score: float
    lead_low: float
    lead_high: float


@dataclass(frozen=True)
class RankingReport:
    """How well the simulator and some ordinary models rank each user's test rows.

    A score is the primary behaviour's per-user AUC. For a log of positives, it is the precision of
    a user's top new items. With too few `users` to compare on, there are no scores.
    """

    users: int
    score: float | None = None
    margin: float | None = None
    """The half-width of the 95% interval of the simulator's `score`."""
    ordinary: dict[str, OrdinaryReport] = field(default_factory=dict)
    """The first model is the same for every user, and the others are personalised."""
    sampled_users: int | None = None
    """How many users the personalised models learned from, if the log was too large for all."""
    chance: float = 0.5
    """The expected score of a random ranking."""


@dataclass(frozen=True)
class NewItemReport:
    """The primary behaviour's per-user AUC on the test rows of `items` that were held out whole."""

    items: int
    score: float
    """With each item known only by its features."""
    margin: float
    """The half-width of its 95% interval, over five folds of the items."""
    known_score: float
    """With each item known by its rows too."""


@dataclass(frozen=True)
class AmountSummary:
    mean: float
    median: float
    p90: float


@dataclass(frozen=True)
class AmountReport:
    """One amount on the test rows."""

    logged: AmountSummary
    simulated: AmountSummary


@dataclass(frozen=True)
class ExposureReport:
    personal: bool
    """Whether the validation rows show that the logging policy personalised."""
    auc: float | None
    """How well the model tells a user's test item from an equally popular one."""
    gain: float | None
    """Its gain in a test row's log-likelihood over popularity alone."""


@dataclass(frozen=True)
class ReturnReport:
    """The return model on held-out users. Their metrics are None if none of them came back."""

    held_out_sessions: int
    fitted_lambda: float
    """The effect of a session's reward on the logit of returning, as the log shows it."""
    observed_days: int | None = None
    """On how many of the days after a session the log could have shown a return."""
    log_likelihood: float | None = None
    constant_log_likelihood: float | None = None
    """The log-likelihood of one hazard for everyone on each day."""
    logged_days: list[float] | None = None
    """The share of the logged returns that came after 1 day, after 2 days, and so on."""
    simulated_days: list[float] | None = None
    total_variation: float | None = None


@dataclass(frozen=True)
class FitReport:
    """All that a fit measured. It has `choices` for a log of positives, or else `responses`."""

    model: str
    preset: str
    seed: int
    split: SplitKind
    rows: dict[str, int]
    """The number of rows in `train`, `valid` and `test`."""
    days: dict[str, tuple[str, str] | None]
    """The first and the last date of each of those, if the log has times."""
    notes: list[str]
    """What was guessed or left out when the log was read."""
    returns: ReturnReport | None
    responses: ResponseReport | None = None
    choices: ChoiceReport | None = None
    amounts: dict[str, AmountReport] | None = None
    exposure: ExposureReport | None = None
    context: dict[str, str] = field(default_factory=dict)
    """The log's commonest context, which an env serves by default."""
    partial: bool = False
    """Whether the log holds only some of the items that its users were shown."""
    known_item_share: float | None = None
    """The share of the test days' primary responses that go to the training days' items."""
    ranking: RankingReport | None = None
    """None if the simulator was fitted by release 0.2.0 or earlier."""
    new_items: NewItemReport | None = None
    """None unless the model has a posterior, and the items have features and enough test rows."""

    @property
    def correction(self) -> CorrectionReport | None:
        return self.responses.correction if self.responses else None

    @property
    def knows_test_rows(self) -> bool:
        """Whether the saved model learned from the whole log, and stands at its end."""
        if self.responses is None:
            return self.ranking is not None  # Release 0.2.0's choice models have neither.
        return self.responses.taste is not None

    def leak_notes(self) -> list[str]:
        """Warn of each behaviour that is more predictable than real responses ever are."""
        if self.responses is None:
            return []
        notes = []
        for name, behaviour in self.responses.test.items():
            auc = behaviour.simulator.auc
            if auc is not None and auc > _LEAK_AUC and behaviour.positives >= _LEAK_POSITIVES:
                notes.append(
                    f"{name} is predicted with an AUC of {auc:.4f}, which suggests a leak. Check "
                    "whether an impression and its action are separate rows (`rows: events`), "
                    "whether rows are duplicated, and whether a feature or a context is recorded "
                    "after the response."
                )
        return notes

    @property
    def items_turn_over(self) -> bool:
        """Whether most of the test days' responses go to items without a training row."""
        return self.known_item_share is not None and self.known_item_share < _STALE_SHARE

    def stale_item_notes(self) -> list[str]:
        if not self.items_turn_over:
            return []
        if self.knows_test_rows:
            effect = (
                "The simulator stands at the log's end, but `popular`, `best_rate` and the item "
                "vectors come from the training days, and the test rows check little of it."
            )
        else:
            effect = (
                "The simulator knows the newer items only by their features, and treats old ones "
                "as if they were still new. Fit it again, so that it stands at the log's end."
            )
        return [
            f"Items go stale fast: those of the training days get only {self.known_item_share:.1%} "
            f"of the responses on the test days. {effect}"
        ]

    def as_dict(self) -> dict[str, Any]:
        """Return the report as users see it and as it is stored.

        There, the checks of the responses are at the top level, and a metric's key comes before a
        behaviour's, as in `fit_report["two_means_auc"]["is_click"]`.
        """
        report = asdict(self)
        for key in ("choices", "amounts"):
            if report[key] is None:
                del report[key]
        responses = report.pop("responses")
        if responses is not None:
            responses |= _by_metric(responses.pop("test"))
            if responses["unbiased"] is not None:
                responses["unbiased"] |= _by_metric(responses["unbiased"].pop("behaviours"))
            report |= responses
        return report

    @staticmethod
    def from_dict(stored: Mapping[str, Any]) -> "FitReport":
        """Read what `as_dict` returns, in this release or in an earlier one."""
        report = dict(stored)
        if "choices" not in stored:
            report["responses"] = {**stored, "test": _by_behaviour(stored)}
            unbiased = stored["unbiased"]
            if unbiased is not None:
                report["responses"]["unbiased"] = unbiased | {"behaviours": _by_behaviour(unbiased)}
        return _reader().validate_python(report)


@cache
def _reader() -> TypeAdapter[FitReport]:
    return TypeAdapter(FitReport)


_PREFIXES = {
    "simulator": "",
    "two_means": "two_means_",
    "item_mean": "item_mean_",
    "uncorrected": "uncorrected_",
}
"""Each `Accuracy` of a `BehaviourReport`, with what its metrics' keys begin with in the dict."""


def _by_metric(behaviours: Mapping[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    metrics: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, behaviour in behaviours.items():
        for key, value in behaviour.items():
            if value is None:  # The test rows have nothing uncorrected.
                continue
            if key in _PREFIXES:
                for metric, measured in value.items():
                    metrics[_PREFIXES[key] + metric][name] = measured
            else:
                metrics[key][name] = value
    return metrics


def _by_behaviour(metrics: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    def values_of(name: str, part: type, prefix: str = "") -> dict[str, Any]:
        keys = [member.name for member in fields(part) if prefix + member.name in metrics]
        return {key: metrics[prefix + key][name] for key in keys}

    behaviours = {}
    for name in metrics["positives"]:
        behaviours[name] = values_of(name, BehaviourReport)
        for predictor, prefix in _PREFIXES.items():
            behaviours[name][predictor] = values_of(name, Accuracy, prefix) or None
    return behaviours
