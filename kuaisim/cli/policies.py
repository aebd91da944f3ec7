"""Commands on a simulator: evaluate and bench."""

from typing import Annotated

import typer

from kuaisim.cli.output import Json, interval, notes, quiet_stdout, show, table

SimulatorOption = Annotated[str, typer.Option(help="A folder or URI written by `kuaisim fit`.")]


def evaluate(
    policy: Annotated[
        str,
        typer.Argument(
            help="A saved policy's folder or URI, or a reference: random, popular, best_rate or "
            "myopic_oracle; for retention, random, uniform or click_only."
        ),
    ],
    simulator: SimulatorOption,
    settings: Annotated[
        list[str] | None, typer.Argument(metavar="[env.KEY=VALUE]...", help="Env settings.")
    ] = None,
    task: Annotated[
        str | None,
        typer.Option(help="listwise, session or retention. As in the policy's run, or session."),
    ] = None,
    users: Annotated[int | None, typer.Option(help="As in the policy's run, or 2048.")] = None,
    seed: Annotated[int | None, typer.Option(help="As in the policy's run, or 0.")] = None,
    out: Annotated[str | None, typer.Option(help="A Parquet file for each user's totals.")] = None,
    json: Json = False,
) -> None:
    """Score a policy on whole episodes, with 95% intervals over users."""
    from kuaisim.algorithms.evaluation import evaluate, own_task
    from kuaisim.location import Location
    from kuaisim.platform.experiment_file import env_overrides

    if out is not None:
        Location.of(out).check_lasting("Give --out an absolute path or a URI.")
    task = task or own_task(policy)
    env = env_overrides(task, settings or [])
    result = evaluate(policy, simulator, task, users=users, seed=seed, **env)
    if out is not None:
        Location.of(out).write(result.per_user.to_parquet())
    used = result.conditions
    given = ", ".join(f"{key}={value}" for key, value in used["env"].items() if value is not None)
    rows = ([name, interval(estimate, ".4f")] for name, estimate in result.metrics.items())
    heading = f"{policy} on {task}: {used['users']:,} users, seed {used['seed']}\n{given}"
    document = {"policy": policy, "task": task, **used, "metrics": result.metrics}
    show(document, json, [heading, table(["metric", "mean ± 95%"], rows)])


def bench(
    simulator: SimulatorOption,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="CPU time for each figure.")] = 5,
    json: Json = False,
) -> None:
    """Measure the speed of the envs and of training, on one thread. Use a quiet machine."""
    from kuaisim.simulator.simulator import load_simulator

    loaded = load_simulator(simulator)
    notes.print("Timing a matrix product, the three envs, then DDPG through RLlib")
    with quiet_stdout():
        from kuaisim.platform.bench import bench

        speeds = bench(loaded, seconds)
    work = {
        "listwise_env_steps_per_s": "listwise env, 256 users",
        "env_steps_per_s": "session env, 256 users",
        "retention_env_steps_per_s": "retention env, 256 users",
        "train_steps_per_s": "DDPG, 32 users, 128 rows a step",
    }
    rows = [["1024 x 1024 float32 product", f"{speeds['sgemm_gflops']:,.0f}", "GFLOP"]]
    rows += ([name, f"{speeds[key]:,.0f}", "user-steps"] for key, name in work.items())
    show(speeds, json, [table(["work", "per CPU-second", ""], rows)])
