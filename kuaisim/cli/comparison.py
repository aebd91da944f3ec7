"""What `compare` prints."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from kuaisim.reporting.tables import Table, interval, number

if TYPE_CHECKING:
    from kuaisim.evaluation.compare import Comparison
    from kuaisim.evaluation.held_out import HeldOut


def conditions_text(subject: str, task: str, conditions: Mapping[str, Any]) -> str:
    env = ", ".join(f"{key}={it}" for key, it in conditions["env"].items() if it is not None)
    return f"{subject} on {task}: {conditions['users']:,} users, seed {conditions['seed']}\n{env}"


def comparison(result: "Comparison", a: str, b: str, task: str) -> Iterator[Table | str]:
    from kuaisim.envs.registry import task_named

    yield f"A is {a}\nB is {b}"
    yield conditions_text("B against A", task, result.conditions)
    verdicts = dict.fromkeys(result.gains, "better") | dict.fromkeys(result.harms, "WORSE")
    rows = []
    for name, lift in result.lift.items():
        means = (number(metrics[name]["mean"]) for metrics in (result.a, result.b))
        rows.append([name, *means, interval(lift, "+.4f"), verdicts.get(name, "")])
    yield Table(["metric", "A", "B", "lift ± 95%", "simulated B is"], rows)

    primary_metric = task_named(task).primary_metric
    settings = [f"{variant.setting}={variant.value}" for variant in result.variants]
    lifts = [interval(variant.lift[primary_metric], "+.4f") for variant in result.variants]
    yield Table(["with", f"lift in {primary_metric}"], list(zip(settings, lifts, strict=True)))
    changes = [
        f"With {setting}, the lift changes sign in {', '.join(variant.sign_changes)}."
        for setting, variant in zip(settings, result.variants, strict=True)
        if variant.sign_changes
    ]
    yield from changes or ["No significant lift changes sign under these assumptions."]
    yield from _held_out(result.held_out)
    yield from result.notes
    yield f"\nVerdict on B: {result.verdict}"
    yield from (f"- {reason}" for reason in result.reasons)


def _held_out(held_out: "HeldOut") -> Iterator[Table]:
    names = {
        "user_auc": "logged: per-user AUC",
        "later_reward": "logged: reward per new item",
        "avg_l_reward": "randomised: reward",
    }
    rows = [
        [
            names[it.metric],
            f"{it.users:,}",
            *(number(estimate["mean"]) for estimate in (it.a, it.b, it.simulator)),
            interval(it.lift, "+.4f"),
        ]
        for it in (held_out.logged, held_out.randomised)
        if it
    ]
    if found := held_out.off_policy:
        means = (number(it["mean"] if it else None) for it in (found.a, found.b))
        lift = (
            "too little overlap"
            if found.warnings or not found.lift
            else interval(found.lift, "+.4f")
        )
        rows.append(["off-policy estimate: reward", f"{found.users:,}", *means, "", lift])
    if rows:
        yield Table(["real held-out rows", "users", "A", "B", "simulator", "lift ± 95%"], rows)
