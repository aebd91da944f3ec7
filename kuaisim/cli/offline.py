"""Commands on logged trajectories: collect, convert and estimate."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kuaisim.cli.output import Json, quiet_stdout, show
from kuaisim.cli.policies import EnvSettings, PolicyName, SimulatorOption, Task
from kuaisim.core.errors import InputError
from kuaisim.reporting.tables import Table

if TYPE_CHECKING:
    from kuaisim.evaluation.off_policy.estimate import Estimates

Temperature = Annotated[
    float | None,
    typer.Option(help="Draw slots from a softmax of the policy's standardised scores."),
]


def collect(
    policy: PolicyName,
    simulator: SimulatorOption,
    out: Annotated[str, typer.Option(help="A new folder or URI for the Parquet files.")],
    settings: EnvSettings = None,
    task: Task = None,
    episodes: Annotated[int, typer.Option(help="How many episodes to play.")] = 10_000,
    epsilon: Annotated[
        float | None,
        typer.Option(
            help="The probability that a slot holds a uniformly drawn item. By default 0.1, unless "
            "the policy is already stochastic."
        ),
    ] = None,
    temperature: Temperature = None,
    independent: Annotated[
        bool, typer.Option("--independent", help="Draw the slots independently.")
    ] = False,
    seed: Annotated[int, typer.Option(help="The seed of the users and of the draws.")] = 0,
    workers: Annotated[
        int | None, typer.Option(help="Ray tasks at once. By default, Ray is used if it pays.")
    ] = None,
    json: Json = False,
) -> None:
    """Write a policy's trajectories as Parquet, with exact propensities."""
    from kuaisim.platform.collection import collect
    from kuaisim.platform.config.experiment import env_overrides
    from kuaisim.policies.resolve import default_task

    with quiet_stdout():  # A ranker may print.
        task = task or default_task(policy)
        options: dict[str, Any] = {"episodes": episodes, "seed": seed, "workers": workers}
        options |= {"epsilon": epsilon, "temperature": temperature, "independent": independent}
        found = collect(
            policy, simulator, task, out, **options, **env_overrides(task, settings or [])
        )
    drawn = f"epsilon {found.epsilon:g}"
    if temperature:
        drawn += f" and temperature {temperature}"
    lines = [
        f"Played {found.episodes:,} episodes of the {task} task with {drawn}. Their mean total "
        f"reward is {found.mean_return:.3f}.",
        f"Wrote {found.rows:,} rows of {found.requests:,} requests to {found.path}.",
    ]
    show({"policy": policy, "task": task, **asdict(found)}, json, [*lines, *found.notes])


def convert(
    trajectories: Annotated[str, typer.Argument(help="A folder or URI from `kuaisim collect`.")],
    to: Annotated[str, typer.Option(help="minari or rllib.")],
    out: Annotated[str, typer.Option(help="A new folder. Name a Minari one as in popular-v0.")],
    json: Json = False,
) -> None:
    """Export collected trajectories to Minari, or to RLlib's offline format."""
    from kuaisim.evaluation.off_policy.convert import convert

    spaces = {name: str(space) for name, space in convert(trajectories, to, out).items()}
    lines = [f"Wrote {out}.", *(f"The {name} is {space}." for name, space in spaces.items())]
    show({"path": out, "format": to, **spaces}, json, lines)


def estimate(
    policy: PolicyName,
    log: Annotated[
        str, typer.Option(help="A real log or its description, or a folder from `kuaisim collect`.")
    ],
    settings: Annotated[
        list[str] | None,
        typer.Argument(metavar="[env.KEY=VALUE]...", help="slate_size, reward_weights or history."),
    ] = None,
    estimator: Annotated[
        list[str] | None,
        typer.Option(
            help="ips, snips, dm, dr, iips, rips, pseudo_inverse or pdis. You can repeat this "
            "option. By default, all that the log allows."
        ),
    ] = None,
    uniform: Annotated[
        bool, typer.Option("--uniform", help="The log's items were drawn uniformly.")
    ] = False,
    slots: Annotated[
        str | None, typer.Option(help="How the log's slates were drawn: sequential or independent.")
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(help="Use the rows from this day on, which the policy was not trained on."),
    ] = None,
    simulator: Annotated[
        str | None, typer.Option(help="The simulator that a baseline is made from.")
    ] = None,
    epsilon: Annotated[float, typer.Option(help="As in `collect`, for collected data.")] = 0,
    temperature: Temperature = None,
    gamma: Annotated[float, typer.Option(help="The discount of pdis.")] = 1,
    json: Json = False,
) -> None:
    """Estimate a policy's value from rows that another policy logged."""
    from kuaisim.core.native.library import path_name
    from kuaisim.evaluation.off_policy.estimate import estimate
    from kuaisim.platform.config.experiment import as_mapping

    options = as_mapping([setting.removeprefix("env.") for setting in settings or []])
    other = options.keys() - {"slate_size", "reward_weights", "history"}
    if other:
        raise InputError(
            "an estimate takes only env.slate_size, env.reward_weights and env.history, "
            f"not {other.pop()}."
        )
    options |= {"estimators": estimator or None, "uniform": uniform, "slots": slots, "gamma": gamma}
    options |= {"simulator": simulator, "epsilon": epsilon, "temperature": temperature}
    with quiet_stdout():
        found = estimate(policy, log, since=since, **options)
    document = {"policy": policy, "log": log, **asdict(found), "kernels": path_name()}
    show(document, json, _printed(policy, log, found))


def _printed(policy: str, log: str, found: "Estimates") -> Iterator[Table | str]:
    yield f"{policy} on {found.rows:,} rows of {log}"
    named = {"pdis (per episode)" if name == "pdis" else name: name for name in found.estimates}
    rows = [
        [label, *_numbers(found.estimates[name]), f"{found.effective_sample_sizes[name]:,.0f}"]
        for label, name in named.items()
    ]
    rows.append(["the logging policy", *_numbers(found.logged), ""])
    yield Table(["estimator", "reward per item", "95% interval", "effective sample size"], rows)
    yield from (f"WARNING: {warning}" for warning in found.warnings)
    yield from found.notes
    for reason in dict.fromkeys(found.refused.values()):
        names = ", ".join(name for name, why in found.refused.items() if why == reason)
        yield f"Not used ({names}): {reason}."


def _numbers(estimate: Any) -> list[str]:
    return [f"{estimate['mean']:.4g}", f"{estimate['low']:.4g} to {estimate['high']:.4g}"]
