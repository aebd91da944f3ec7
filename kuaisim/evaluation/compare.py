"""`compare`: the lift of each challenger over the current policy, and a verdict on it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, overload
from warnings import warn

import torch
from pydantic import Field, field_validator

from kuaisim.core.devices import CPU
from kuaisim.core.errors import InputError, ResultWarning
from kuaisim.core.plugins.user_modules import pinned
from kuaisim.core.seeding import one_thread
from kuaisim.core.settings import Settings
from kuaisim.core.statistics import (
    LEVEL,
    Estimate,
    at_level,
    half_width,
    is_significant,
    standard_error,
)
from kuaisim.envs.listwise import ListwiseSettings
from kuaisim.envs.metrics import Metrics
from kuaisim.envs.registry import task_named
from kuaisim.evaluation import gate
from kuaisim.evaluation.evaluate import evaluation_env, paired
from kuaisim.evaluation.gate import Guard, Limit, Segment, UserGroup
from kuaisim.evaluation.held_out import HeldOut, HeldOutRows
from kuaisim.evaluation.judge import JudgedLift, JudgedRewards, with_gains_only
from kuaisim.evaluation.question import faults, old_share, question, reward_words
from kuaisim.evaluation.row_scores import Pairs, policy_scores
from kuaisim.evaluation.simulation import EVERYONE, Episodes, SimulatedPair, Variant, simulate
from kuaisim.evaluation.verdict import (
    Evidence,
    Rule,
    Verdict,
    decide,
    with_guards,
    without_rounding,
)
from kuaisim.policies.base import Policy
from kuaisim.policies.baselines import Baseline
from kuaisim.policies.resolve import PolicyLike, default_task
from kuaisim.simulator.simulator import Simulator, SimulatorLike, as_simulator

MAX_CHALLENGERS = 32
_FITTED_MATCH_ERROR = 0.125
"""The weight of the match counts as fitted once its standard error is half of the prior's."""
_ASSUMPTIONS = {
    ("rho", 0): "the penalty on similar items (env.rho)",
    ("kappa", 1): "users' return to their starting state (env.kappa)",
    (
        "selection_correction",
        0,
    ): "the selection correction, which favours the logging policy's taste",
}
"""The variants that switch an assumption off."""
_CLEAR = 2.5
"""A ranker knows more than the simulator if its weight is this many standard deviations."""
_EXAMPLE_ITEMS = 5


class _Options(Settings):
    refits: int | None = Field(ge=0, le=32)
    guards: dict[str, float | str]
    segments: list[str]

    @field_validator("refits")
    @classmethod
    def _enough(cls, refits: int | None) -> int | None:
        if refits == 1:
            raise InputError("one refit says too little. Give 2 or more, or 0 for none.")
        return refits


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


@overload
def compare(
    a: PolicyLike, b: PolicyLike, simulator: SimulatorLike, task: str | None = None, **options: Any
) -> Comparison: ...


@overload
def compare(
    a: PolicyLike,
    b: list[PolicyLike] | tuple[PolicyLike, ...],
    simulator: SimulatorLike,
    task: str | None = None,
    **options: Any,
) -> list[Comparison]: ...


@pinned()
@one_thread()
@torch.no_grad()
def compare(
    a: PolicyLike,
    b: PolicyLike | list[PolicyLike] | tuple[PolicyLike, ...],
    simulator: SimulatorLike,
    task: str | None = None,
    *,
    users: int | None = None,
    seed: int | None = None,
    refits: int | None = None,
    test_rows_unseen: bool = False,
    min_lift: float | str = 0,
    guards: Mapping[str, float | str] | None = None,
    segments: str | Sequence[str] = (),
    **settings: Any,
) -> Comparison | list[Comparison]:
    """Measure the lift of `b` over `a` on the same simulated users, and give a verdict on `b`.

    Arguments that are left out come from the run of the first policy that was trained on this task.

    Args:
        a: The current policy. It is anything that `evaluate` takes.
        b: The challenger, in any of the same forms, or a list of up to 32 challengers.
        simulator: A simulator or its folder.
        task: `listwise`, `session` or `retention`. The default is a trained policy's own, or else
            `listwise`, unless the settings have a scenario or say how users leave.
        users: How many episodes each policy plays.
        seed: The seed of the users and of their random numbers.
        refits: In how many worlds the comparison is repeated, to find how much the lift depends on
            the fit. Give 2 or more, or 0. The default is 8. A model without a posterior is fitted
            again in place of each world, by default 4 times.
        test_rows_unseen: Whether no policy was trained on the log's test rows. Otherwise a ranker
            that knows more of them than the simulator does may be suspected of that.
        min_lift: The smallest gain that makes B `better`: a number in the primary metric's units,
            or a share of A's value, such as `"2%"`.
        guards: The most harm that B may do to other metrics, as in `{"is_hate": "5%"}`.
        segments: Features of the users, for each value of which the lift is given too.
        **settings: The env's settings, and the `metrics` that `evaluate` adds.

    Returns:
        A `Comparison`, which has the verdict, its reasons and the lifts. For a list of challengers,
        a list with one for each.

    Example:
        ```python
        result = kuaisim.compare("popular", "best_rate", "sims/kuairand", min_lift="2%")
        print(result.verdict, result.probability_better, *result.reasons, sep="\\n")
        ```
    """
    challengers = list(b) if isinstance(b, list | tuple) else [b]
    if not 1 <= len(challengers) <= MAX_CHALLENGERS:
        raise InputError(f"give 1 to {MAX_CHALLENGERS} challengers, and not {len(challengers)}.")
    features = [segments] if isinstance(segments, str) else list(segments)
    options = _Options.parse({"refits": refits, "guards": guards or {}, "segments": features})
    limits = {name: Limit.parse(size, f"guard {name}") for name, size in options.guards.items()}
    least = Limit.parse(min_lift, "min_lift")
    if least.sign < 0:
        raise InputError("min_lift is the size of a gain, so it cannot be negative.")
    task = task or task_for([a, *challengers], settings)
    task_named(task)
    loaded = as_simulator(simulator).to(CPU)
    groups = gate.user_groups(loaded, options.segments)
    arguments = settings | {"users": users, "seed": seed}
    (first, *others), conditions = paired([a, *challengers], loaded, task, arguments)

    current = simulate(first, loaded, task, conditions, options.refits)
    env = conditions["env"] | {"seed": conditions["seed"]}
    terms = _Terms(
        rows=HeldOutRows(loaded, task, env) if loaded.log else None,
        env=env,
        level=LEVEL / len(others),
        min_lift=least,
        guards=gate.guarded_metrics(limits, current.evaluation.metrics, loaded),
        groups=groups,
        test_rows_unseen=test_rows_unseen,
        chosen={
            *settings,
            *(key for each in (first, *others) for key in each.origin.get("env", ())),
        },
    )
    results = [
        _compared(
            SimulatedPair(current, simulate(other, loaded, task, conditions, options.refits)), terms
        )
        for other in others
    ]
    for note in dict.fromkeys(note for result in results for note in result.notes):
        warn(note, ResultWarning, stacklevel=5)  # This skips the decorators.
    return results if isinstance(b, list | tuple) else results[0]


def task_for(policies: Sequence[object], settings: Mapping[str, object]) -> str:
    """Choose the task that assumes no leave rule, unless a policy or a setting needs another."""
    others = task_named("session").settings_type.model_fields.keys() - ListwiseSettings.model_fields
    needs_sessions = settings.get("scenario") or others & settings.keys()
    return default_task(*policies, otherwise="session" if needs_sessions else "listwise")


class _Terms(NamedTuple):
    """What all the challengers are judged by."""

    rows: HeldOutRows | None
    env: dict[str, Any]
    level: float
    min_lift: Limit
    guards: list[tuple[str, Limit]]
    groups: list[UserGroup]
    test_rows_unseen: bool
    chosen: set[str]
    """The settings that the user or a policy's run gave."""


def _compared(pair: SimulatedPair, terms: _Terms) -> Comparison:
    a, b, metric = pair.a, pair.b, pair.metric
    simulator, sides = a.env.simulator, {"A": a, "B": b}
    base = a.evaluation.metrics[metric]["mean"]
    rule = Rule(terms.level, gate.direction(metric, simulator), terms.min_lift.of(base, "min_lift"))
    judged, trusting, suspects = _judged(pair, terms)
    lift, variants = judged.among(), pair.variants()
    evidence = Evidence(
        metric=metric,
        base=base,
        lift=lift,
        held_out=terms.rows.checks([a.policy, b.policy]) if terms.rows else HeldOut(),
        faults=faults(a, b),
        suspects=suspects,
        trusting_lift=trusting,
        saw_test_rows=[name for name in sides if _learned_from(sides[name].policy, simulator)],
        shifts=_without_assumptions(pair, variants, terms.chosen),
        noise=half_width(pair.primary_lift(EVERYONE)),
        filler={name: sides[name].substitutes["filler"] for name in sides},
        old=(0, 0) if a.env.tier == "retention" else (old_share(a), old_share(b)),
        simulated=pair.lifts[metric]["mean"],
        has_later_effects=a.env.tier == "retention" or bool(a.env.settings.scenario),
    )
    guards = [gate.check_guard(*guard, pair, terms.level) for guard in terms.guards]
    lift_verdict, reasons, lift = decide(evidence, rule)
    verdict, lift = lift_verdict, without_rounding(lift)
    if not evidence.faults:
        verdict, reasons = with_guards(lift_verdict, reasons, guards)
    changes = {
        name: gate.direction(name, simulator) * estimate["mean"]
        for name, estimate in pair.lifts.items()
        if is_significant(estimate)
    }
    # The failures are read only now, since a ranker may first fail on the held-out rows.
    notes = [*a.evaluation.notes, *b.evaluation.notes, *a.policy.failures(), *b.policy.failures()]
    notes = list(dict.fromkeys(notes))
    harmless = {*a.policy.harmless_notes(), *b.policy.harmless_notes()}
    suspects = sorted({*suspects, *_far_above_simulator(sides, evidence.held_out, terms)})
    caveats = [*map(_leak_warning, suspects), *_caveats(pair, variants)]
    items = gate.items_per_visit(a)
    return Comparison(
        verdict=verdict,
        lift_verdict=lift_verdict,
        question=question(a.env),
        reasons=reasons + caveats,
        warnings=caveats + [note for note in notes if note not in harmless],
        suspects=suspects,
        task=a.env.name,
        reward=reward_words(a.env),
        judged_lift=at_level(lift, terms.level),
        confidence=1 - terms.level,
        min_lift=rule.margin,
        probability_better=rule.probability_better(lift),
        sample_size=gate.sample_size(pair, rule.direction * lift["mean"], items),
        items_per_visit=items,
        guards=guards,
        segments=gate.segment_results(terms.groups, pair, judged.among),
        examples=list(_examples(a, b, terms.groups)),
        a=a.evaluation.metrics,
        b=b.evaluation.metrics,
        lift=pair.lifts,
        gains=[name for name in changes if changes[name] > 0],
        harms=[name for name in changes if changes[name] < 0],
        variants=variants,
        held_out=evidence.held_out,
        conditions=a.evaluation.conditions,
        notes=notes,
        kernels=a.evaluation.kernels,
    )


def _judged(pair: SimulatedPair, terms: _Terms) -> tuple[JudgedLift, Estimate | None, list[str]]:
    """Return the judged lift, and any suspects of a leak, after the lift if they are trusted."""
    env, rows, policies = pair.a.env, terms.rows, [pair.a.policy, pair.b.policy]
    settings = terms.env | {"scenario": None}
    gains_only = with_gains_only(settings)
    # The weights scale gains, and the retention task's metric is no sum of those.
    if rows is None or gains_only is None or env.tier == "retention":
        return JudgedLift(pair), None, []
    ranked = rows.ranked(policies)
    if ranked is None:
        return JudgedLift(pair), None, []
    may_know = [not _learned_from(policy, env.simulator) for policy in policies]

    def scores(ranker: int, pairs: Pairs) -> torch.Tensor:
        if not may_know[ranker]:
            return torch.zeros(len(pairs.users))
        return policy_scores(policies[ranker], env.simulator, env.name, settings, pairs)

    rankers = [partial(scores, ranker) for ranker in range(2)]
    gains = evaluation_env(policies[0], env.simulator, env.name, users=2, **gains_only).env
    rewards = JudgedRewards(gains, [pair.a.rollout, pair.b.rollout], rankers)
    weights = ranked.weights(may_know)
    trusting, suspects = JudgedLift(pair, rewards, weights), []
    # One ranker's leak can raise the other's weight too, so the clearest suspect goes first.
    for ranker in sorted(range(2), key=weights.clarity, reverse=True):
        if weights.clarity(ranker) > _CLEAR and not _is_cleared(policies[ranker], terms):
            may_know[ranker] = False
            suspects.append("AB"[ranker])
            weights = ranked.weights(may_know)
    if not suspects:
        return trusting, None, []
    return JudgedLift(pair, rewards, weights), trusting.among(), sorted(suspects)


def _is_cleared(policy: Policy, terms: _Terms) -> bool:
    is_trusted = terms.test_rows_unseen or isinstance(policy, Baseline)
    return is_trusted or terms.rows is None or terms.rows.shows_no_leak(policy)


def _far_above_simulator(
    sides: Mapping[str, Episodes], held_out: HeldOut, terms: _Terms
) -> Iterator[str]:
    """Find the suspects that the judge misses, as it does where it has no weights."""
    if held_out.logged is None:
        return
    for name, side in sides.items():
        lead = held_out.logged.above_simulator[name.lower()]
        is_far = lead["mean"] > _CLEAR * standard_error(lead)
        is_own = not _learned_from(side.policy, side.env.simulator)
        if is_far and is_own and not _is_cleared(side.policy, terms):
            yield name


def _leak_warning(name: str) -> str:
    return (
        f"{name} may have been trained on the test rows: it predicts them better than the "
        "simulator can explain. So its scores on those rows confirm nothing. Train it on "
        "`training_rows()`, or give --test-rows-unseen if it never saw them."
    )


def _learned_from(policy: Policy, simulator: Simulator) -> bool:
    """Return whether all that it knows is from the simulator, which has seen the test rows."""
    is_trained_here = policy.origin.get("simulator_checksum") == simulator.checksum
    return is_trained_here or policy.reads_hidden_state or policy.made_from == "response_model"


def _without_assumptions(
    pair: SimulatedPair, variants: list[Variant], chosen: set[str]
) -> dict[str, float]:
    simulator = pair.a.env.simulator
    correction = simulator.report and simulator.report.correction
    errors = correction and correction.standard_errors
    if errors and errors[simulator.catalogue.behaviours.primary]["match"] <= _FITTED_MATCH_ERROR:
        chosen = chosen | {"selection_correction"}
    found = {}
    for variant in variants:
        assumption = _ASSUMPTIONS.get((variant.setting, variant.value))
        if assumption and variant.setting not in chosen:
            without = variant.lift[pair.metric]["mean"]
            found[assumption] = without - pair.lifts[pair.metric]["mean"]
    return found


def _caveats(pair: SimulatedPair, variants: list[Variant]) -> Iterator[str]:
    """Name what else the lift depends on."""
    env = pair.a.env
    for variant in variants:
        if pair.metric in variant.sign_changes:
            yield f"With {variant.setting}={variant.value}, the simulated lift changes sign."
    has_rows = env.simulator.histories.items.bincount(minlength=env.simulator.n_items) > 0
    for name, side in (("A", pair.a), ("B", pair.b)):
        share = float((~has_rows)[side.rollout.slates[side.rollout.shown]].float().mean())
        if share:
            yield (
                f"{share:.1%} of {name}'s items are new, and are valued by their features alone. "
                "The fidelity report's section on new items says how well."
            )
    if env.settings.scenario:
        yield (
            f"The simulated lift assumes the scenarios {', '.join(env.settings.scenario)}. The "
            "log's held-out rows do not test them."
        )
    if env.simulator.log and not pair.a.worlds:
        yield "With no refits, the simulated lift's interval ignores the fit's own error."


def _examples(a: Episodes, b: Episodes, groups: list[UserGroup]) -> Iterator[Example]:
    """Take the first user at each level of activity, so that none is picked to flatter."""
    simulator, played = a.env.simulator, a.rollout.users
    rows, labels = simulator.histories, simulator.catalogue.item_labels
    liked = rows.select(rows.feedback[:, simulator.catalogue.behaviours.primary_index])
    for group in groups[:3]:
        for episode in group.members[played].nonzero()[:1, 0]:
            history = liked.items[liked.users == played[episode]][-_EXAMPLE_ITEMS:]
            first, second = (labels(side.rollout.slates[0, episode]) for side in (a, b))
            yield Example(group.value, labels(history), first, second)
