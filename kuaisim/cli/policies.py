"""Commands on policies: evaluate, compare, watch and export."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kuaisim.cli.output import Json, quiet_stdout, show, stderr
from kuaisim.core.errors import InputError
from kuaisim.reporting.tables import Table, interval, number

if TYPE_CHECKING:
    from kuaisim.evaluation.compare import Comparison
    from kuaisim.evaluation.held_out import HeldOut


SimulatorOption = Annotated[str, typer.Option(help="A folder or URI written by `kuaisim fit`.")]
PolicyName = Annotated[
    str,
    typer.Argument(
        help="A saved policy's folder or URI; your ranker, as package.module:function or a table "
        "of item_id, score and optionally user_id; or a baseline: random, popular, best_rate, "
        "best_fixed, logging_policy or myopic_oracle, and for retention, random, uniform or "
        "click_only; or a scenario's planner."
    ),
]
EnvSettings = Annotated[
    list[str] | None, typer.Argument(metavar="[env.KEY=VALUE]...", help="Env settings.")
]
Task = Annotated[
    str | None,
    typer.Option(help="listwise, session or retention. By default the policy's, or else session."),
]
Users = Annotated[int | None, typer.Option(help="By default as in the policy's run, or else 2048.")]
Seed = Annotated[int | None, typer.Option(help="By default as in the policy's run, or else 0.")]


def evaluate(
    policy: PolicyName,
    simulator: SimulatorOption,
    settings: EnvSettings = None,
    task: Task = None,
    users: Users = None,
    seed: Seed = None,
    out: Annotated[str | None, typer.Option(help="A Parquet file for each user's totals.")] = None,
    trajectories: Annotated[
        str | None, typer.Option(help="A Parquet file with a row for each item that was shown.")
    ] = None,
    metric: Annotated[
        list[str] | None,
        typer.Option(
            help="A metric to add: category_entropy, gini, novelty or package.module:Class. You "
            "can repeat this option."
        ),
    ] = None,
    json: Json = False,
) -> None:
    """Score a policy on whole episodes, with 95% intervals over users."""
    from kuaisim.core.paths import Location
    from kuaisim.evaluation.evaluate import evaluate
    from kuaisim.platform.config.experiment import env_overrides
    from kuaisim.policies.resolve import default_task

    for option, path in (("--out", out), ("--trajectories", trajectories)):
        if path is not None:
            Location.of(path).check_persistent(f"Give {option} an absolute path or a URI.")
    with quiet_stdout():  # A ranker may print.
        task = task or default_task(policy)
        env = env_overrides(task, settings or [])
        asked: dict[str, Any] = {"metrics": metric or None, "trajectories": bool(trajectories)}
        result = evaluate(policy, simulator, task, users=users, seed=seed, **asked, **env)
    if trajectories and result.trajectories is not None:
        Location.of(trajectories).write(result.trajectories.to_parquet())
    if out is not None:
        Location.of(out).write(result.per_user.to_parquet())
    rows = [[name, interval(estimate, ".4f")] for name, estimate in result.metrics.items()]
    title = _conditions(policy, task, result.conditions)
    table = Table(["metric", "mean ± 95%"], rows)
    document = {"policy": policy, "task": task, **result.conditions, "metrics": result.metrics}
    document |= {"notes": result.notes, "kernels": result.kernels}
    show(document, json, [title, table, *result.notes])


def compare(
    a: PolicyName,
    b: Annotated[str, typer.Argument(help="The challenger, in any of the same forms.")],
    simulator: SimulatorOption,
    settings: EnvSettings = None,
    task: Task = None,
    users: Users = None,
    seed: Seed = None,
    refits: Annotated[
        int | None,
        typer.Option(
            help="In how many worlds to repeat it, to find the fit's own error. The default is 8, "
            "or 4 refits for a model without a posterior."
        ),
    ] = None,
    test_rows_unseen: Annotated[
        bool,
        typer.Option(
            "--test-rows-unseen",
            help="Neither policy was trained on the test rows, so those may decide the verdict.",
        ),
    ] = False,
    json: Json = False,
) -> None:
    """Give a verdict on B against A, from the simulated lift and the log's held-out rows."""
    from kuaisim.evaluation.compare import compare
    from kuaisim.platform.config.experiment import env_overrides
    from kuaisim.policies.resolve import default_task
    from kuaisim.simulator.simulator import load_simulator

    with quiet_stdout():
        task = task or default_task(a, b)
        env = env_overrides(task, settings or [])
        loaded = load_simulator(simulator)
        if loaded.log and not loaded.model.has_worlds and refits != 0 and stderr.is_terminal:
            stderr.print("Comparing on the simulator, and on refits of it")
        env |= {"refits": refits, "test_rows_unseen": test_rows_unseen}
        result = compare(a, b, loaded, task, users=users, seed=seed, **env)
    document = {"policies": {"a": a, "b": b}, "task": task, **asdict(result)}
    document |= document.pop("conditions")
    show(document, json, _comparison(result, a, b, task))


def export(
    baseline: Annotated[
        str,
        typer.Argument(
            help="popular, best_rate, best_fixed, uniform, click_only, or a table of item_id and "
            "score."
        ),
    ],
    simulator: SimulatorOption,
    out: Annotated[str, typer.Option(help="The folder or URI for the policy.")],
    settings: EnvSettings = None,
    task: Task = None,
    json: Json = False,
) -> None:
    """Save a baseline or a table of item scores as a policy that you can serve."""
    from kuaisim.core.paths import Location
    from kuaisim.evaluation.export import export
    from kuaisim.platform.config.experiment import env_overrides
    from kuaisim.policies.resolve import default_task

    Location.of(out).check_persistent("Give --out an absolute path or a URI.")
    task = task or default_task(baseline)
    export(baseline, simulator, task, **env_overrides(task, settings or [])).save(out)
    show({"policy": out, "task": task}, json, [f"Saved {baseline} to {out}."])


def watch(
    a: PolicyName,
    b: Annotated[str, typer.Argument(help="The second policy, in any of the same forms.")],
    simulator: SimulatorOption,
    settings: EnvSettings = None,
    out: Annotated[str, typer.Option(help="The HTML file to write.")] = "session.html",
    task: Task = None,
    users: Annotated[int, typer.Option(help="How many users the page holds, up to 100.")] = 8,
    seed: Seed = None,
    json: Json = False,
) -> None:
    """Write a page that shows what two policies do with the same users, request by request."""
    from kuaisim.core.paths import Location
    from kuaisim.extras.watch.episodes import render, watch
    from kuaisim.platform.config.experiment import env_overrides
    from kuaisim.policies.resolve import default_task

    if not out.lower().endswith((".html", ".htm")):
        raise InputError(f"--out must name an .html file, not {out!r}.")
    target = Location.of(out)
    target.check_persistent("Give --out an absolute path or a URI.")
    with quiet_stdout():  # A ranker may print.
        task = task or default_task(a, b)
        env = env_overrides(task, settings or [])
        recorded = watch(a, b, simulator, task, users=users, seed=seed, **env)
    recorded = {"policies": {"a": a, "b": b}, **recorded}
    target.write(render(recorded).encode())
    show(
        {"out": out, **recorded}, json, [*recorded["notes"], f"Wrote {out}. Open it in a browser."]
    )


def _conditions(subject: str, task: str, conditions: Mapping[str, Any]) -> str:
    env = ", ".join(
        f"{key}={value}" for key, value in conditions["env"].items() if value is not None
    )
    return f"{subject} on {task}: {conditions['users']:,} users, seed {conditions['seed']}\n{env}"


def _comparison(result: "Comparison", a: str, b: str, task: str) -> Iterator[Table | str]:
    from kuaisim.envs.registry import task_named

    yield f"A is {a}\nB is {b}"
    yield _conditions("B against A", task, result.conditions)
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
            names[check.metric],
            f"{check.users:,}",
            *(number(estimate["mean"]) for estimate in (check.a, check.b, check.simulator)),
            interval(check.lift, "+.4f"),
        ]
        for check in (held_out.logged, held_out.randomised)
        if check
    ]
    found = held_out.off_policy
    if found:
        means = (number(estimate["mean"] if estimate else None) for estimate in (found.a, found.b))
        lift = (
            "too little overlap"
            if found.warnings or not found.lift
            else interval(found.lift, "+.4f")
        )
        rows.append(["off-policy estimate: reward", f"{found.users:,}", *means, "", lift])
    if rows:
        yield Table(["real held-out rows", "users", "A", "B", "simulator", "lift ± 95%"], rows)
