"""What `compare` prints."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from rich.console import RenderableType

from kuaisim.cli.output import table
from kuaisim.reporting.tables import interval, number

if TYPE_CHECKING:
    from kuaisim.evaluation.compare import Comparison


def heading(subject: str, task: str, conditions: Mapping[str, Any]) -> str:
    env = ", ".join(f"{key}={it}" for key, it in conditions["env"].items() if it is not None)
    return f"{subject} on {task}: {conditions['users']:,} users, seed {conditions['seed']}\n{env}"


def comparison(result: "Comparison", a: str, b: str, task: str) -> Iterator[RenderableType]:
    from kuaisim.envs.registry import task_named

    yield f"A is {a}\nB is {b}"
    yield heading("B against A", task, result.conditions)
    verdicts = dict.fromkeys(result.gains, "better") | dict.fromkeys(result.harms, "WORSE")
    rows = (
        [
            name,
            *(number(metrics[name]["mean"]) for metrics in (result.a, result.b)),
            interval(lift, "+.4f"),
            verdicts.get(name, ""),
        ]
        for name, lift in result.lift.items()
    )
    yield table(["metric", "A", "B", "lift ± 95%", "B is"], rows)

    primary_metric = task_named(task).primary_metric
    settings = [f"{variant.setting}={variant.value}" for variant in result.variants]
    lifts = [interval(variant.lift[primary_metric], "+.4f") for variant in result.variants]
    yield table(["with", f"lift in {primary_metric}"], zip(settings, lifts, strict=True))
    changes = [
        f"With {setting}, the lift changes sign in {', '.join(variant.sign_changes)}."
        for setting, variant in zip(settings, result.variants, strict=True)
        if variant.sign_changes
    ]
    yield from changes or ["No clear lift changes sign under these assumptions."]
    yield from result.notes
