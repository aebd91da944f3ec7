"""`compare`: the lift of each challenger over the current policy, and a verdict on it."""

from collections.abc import Iterator, Mapping, Sequence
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
    at_level,
    half_width,
    is_significant,
)
from kuaisim.envs.listwise import ListwiseSettings
from kuaisim.envs.registry import task_named
from kuaisim.evaluation import gate
from kuaisim.evaluation.comparison import Comparison, Example
from kuaisim.evaluation.evaluate import paired
from kuaisim.evaluation.gate import Limit, UserGroup
from kuaisim.evaluation.held_out import HeldOut, HeldOutRows
from kuaisim.evaluation.leaks import far_above_simulator, judged_lift, leak_warning, learned_from
from kuaisim.evaluation.question import already_logged_shares, faults, question, reward_words
from kuaisim.evaluation.simulation import EVERYONE, Episodes, SimulatedPair, Variant, simulate
from kuaisim.evaluation.verdict import (
    Evidence,
    Rule,
    decide,
    with_guards,
    without_rounding,
)
from kuaisim.policies.resolve import PolicyLike, default_task
from kuaisim.simulator.simulator import SimulatorLike, as_simulator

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
    judged, trusting, suspects = judged_lift(pair, terms.rows, terms.env, terms.test_rows_unseen)
    lift, variants = judged.among(), pair.variants()
    evidence = Evidence(
        metric=metric,
        base=base,
        lift=lift,
        held_out=terms.rows.checks([a.policy, b.policy]) if terms.rows else HeldOut(),
        faults=faults(a, b),
        suspects=suspects,
        trusting_lift=trusting,
        saw_test_rows=[name for name in sides if learned_from(sides[name].policy, simulator)],
        shifts=_without_assumptions(pair, variants, terms.chosen),
        noise=half_width(pair.primary_lift(EVERYONE)),
        filler={name: sides[name].substitutes["filler"] for name in sides},
        already_logged=already_logged_shares(a, b),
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
    far_above = far_above_simulator(sides, evidence.held_out, terms.rows, terms.test_rows_unseen)
    suspects = sorted({*suspects, *far_above})
    caveats = [*map(leak_warning, suspects), *_caveats(pair, variants)]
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
