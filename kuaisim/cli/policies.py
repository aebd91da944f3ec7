"""Commands on policies: evaluate, compare, watch and export."""

import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from kuaisim.cli.output import Json, quiet_stdout, show, stderr
from kuaisim.core.errors import InputError, unknown
from kuaisim.reporting.tables import Table, interval

if TYPE_CHECKING:
    from kuaisim.core.paths import Location


SimulatorOption = Annotated[str, typer.Option(help="A folder or URI written by `kuaisim fit`.")]
PolicyName = Annotated[
    str,
    typer.Argument(
        help="A saved policy's folder or URI; your ranker, as package.module:function or a table "
        "of item_id, score and optionally user_id; or a baseline: random, popular, best_rate, "
        "trending, ease, best_fixed, playlist, adaptive, myopic_adaptive, logging_policy or "
        "myopic_oracle, and for retention, random, uniform, click_only or gap_rule; or a "
        "scenario's planner."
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
AddedMetrics = Annotated[
    list[str] | None,
    typer.Option(
        help="A metric to add: category_entropy, gini, novelty or package.module:Class. You can "
        "repeat this option."
    ),
]
_SETTING = re.compile(r"\w+(\.\w+)*=")
"""How an env setting begins. A table's path or URI may have an equals sign further on."""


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
    metric: AddedMetrics = None,
    worlds: Annotated[
        int | None, typer.Option(help="Among how many drawn worlds the episodes are split.")
    ] = None,
    scored_in: Annotated[
        str | None, typer.Option(help="Another simulator, in which the episodes are played.")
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
        asked |= {"worlds": worlds, "scored_in": scored_in}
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
    challengers: Annotated[
        list[str],
        typer.Argument(
            metavar="B [C]... [env.KEY=VALUE]...",
            help="One or more challengers, in any of the same forms, and then any env settings.",
        ),
    ],
    simulator: SimulatorOption,
    task: Annotated[
        str | None,
        typer.Option(
            help="listwise, session or retention. By default a trained policy's, or else listwise."
        ),
    ] = None,
    min_lift: Annotated[
        str,
        typer.Option(
            help="The smallest gain that is worth having: a number, or a share of A's value such "
            "as 2%."
        ),
    ] = "0",
    guard: Annotated[
        list[str] | None,
        typer.Option(
            metavar="METRIC=LIMIT",
            help="The most harm that a challenger may do to a metric, as in is_hate=5%. You can "
            "repeat this option.",
        ),
    ] = None,
    segment: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FEATURE",
            help="A feature of the users, for each value of which the lift is given too. You can "
            "repeat this option.",
        ),
    ] = None,
    fail_on: Annotated[
        list[str] | None,
        typer.Option(
            metavar="VERDICT",
            help="Exit with code 3 if a challenger gets this verdict. You can repeat this option.",
        ),
    ] = None,
    out: Annotated[str | None, typer.Option(help="An HTML file for the decision's page.")] = None,
    test_rows_unseen: Annotated[
        bool,
        typer.Option(
            "--test-rows-unseen",
            help="No policy was trained on the test rows, so none is suspected of that.",
        ),
    ] = False,
    metric: AddedMetrics = None,
    users: Users = None,
    seed: Seed = None,
    refits: Annotated[
        int | None,
        typer.Option(
            help="In how many worlds to repeat it, to find the fit's own error. The default is 8, "
            "or 4 refits for a model without a posterior."
        ),
    ] = None,
    json: Json = False,
) -> None:
    """Give a verdict on each challenger against A: does it deserve an A/B test?"""
    from kuaisim.evaluation.compare import compare, task_for
    from kuaisim.evaluation.verdict import Verdict
    from kuaisim.platform.config.experiment import as_mapping, env_overrides
    from kuaisim.reporting.comparison import for_terminal, page
    from kuaisim.simulator.simulator import load_simulator

    failing = [verdict.strip() for given in fail_on or [] for verdict in given.split(",")]
    for verdict in failing:
        if verdict not in get_args(Verdict):
            raise unknown("verdict", verdict, get_args(Verdict))
    target = None if out is None else _page_file(out)
    settings = [text for text in challengers if _SETTING.match(text) and not Path(text).exists()]
    names = list(dict.fromkeys(text for text in challengers if text not in settings))
    options: dict[str, Any] = {"min_lift": min_lift, "guards": _limits(guard or [])}
    options |= {"segments": segment or [], "test_rows_unseen": test_rows_unseen, "refits": refits}
    options |= {"users": users, "seed": seed, "metrics": metric or None}
    with quiet_stdout():
        given = as_mapping([text.removeprefix("env.") for text in settings])
        task = task or task_for([a, *names], given)
        env = env_overrides(task, settings)
        loaded = load_simulator(simulator)
        if loaded.log and not loaded.model.has_worlds and refits != 0 and stderr.is_terminal:
            stderr.print("Comparing on the simulator, and on refits of it")
        results = dict(
            zip(names, compare(a, [*names], loaded, task, **options, **env), strict=True)
        )
    documents = []
    for b, result in results.items():
        document = {"policies": {"a": a, "b": b}, **asdict(result)}
        document |= document.pop("conditions")
        documents.append(document)
    conditions = _conditions("B against A", task, results[names[0]].conditions)
    parts = list(for_terminal(a, results, conditions))
    if target is not None:
        target.write(page(a, results).encode())
        parts.append(f"Wrote {out}. Open it in a browser.")
    show(documents[0] if len(documents) == 1 else {"challengers": documents}, json, parts)
    if any(result.verdict in failing for result in results.values()):
        raise typer.Exit(3)


def _limits(guards: list[str]) -> dict[str, str]:
    limits = {}
    for guard in guards:
        metric, equals, limit = (part.strip() for part in guard.rpartition("="))
        if not (metric and equals):
            raise InputError(f"--guard takes METRIC=LIMIT, as in is_hate=5%, and not {guard!r}.")
        if metric in limits:
            raise InputError(f"--guard gives {metric} two limits. Keep one.")
        limits[metric] = limit
    return limits


def _page_file(out: str) -> "Location":
    from kuaisim.core.paths import Location

    if not out.lower().endswith((".html", ".htm")):
        raise InputError(f"--out must name an .html file, not {out!r}.")
    target = Location.of(out)
    target.check_persistent("Give --out an absolute path or a URI.")
    return target


def export(
    baseline: Annotated[
        str,
        typer.Argument(
            help="popular, best_rate, trending, best_fixed, uniform, click_only, or a table of "
            "item_id and score."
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
    from kuaisim.extras.watch.episodes import render, watch
    from kuaisim.platform.config.experiment import env_overrides
    from kuaisim.policies.resolve import default_task

    target = _page_file(out)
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
    played = f"{conditions['users']:,} users, seed {conditions['seed']}"
    if "worlds" in conditions:
        played += f", {conditions['worlds']} drawn worlds"
    if "scored_in" in conditions:
        played += f", scored in the simulator {conditions['scored_in'][:8]}"
    return f"{subject} on {task}: {played}\n{env}"
