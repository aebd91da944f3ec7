"""The command that writes a page of simulated sessions."""

from typing import Annotated

import typer

from kuaisim.cli.output import Json, quiet_stdout, show
from kuaisim.cli.policies import EnvSettings, PolicyName, Seed, SimulatorOption, Task
from kuaisim.core.errors import InputError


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
    from kuaisim.evaluation.evaluate import default_task
    from kuaisim.evaluation.watch import watch
    from kuaisim.platform.config.loader import env_overrides
    from kuaisim.reporting.watch import render

    if not out.lower().endswith((".html", ".htm")):
        raise InputError(f"--out must name an .html file, not {out!r}.")
    (target := Location.of(out)).check_persistent("Give --out an absolute path or a URI.")
    with quiet_stdout():  # A ranker may print.
        task = task or default_task(a, b)
        env = env_overrides(task, settings or [])
        recorded = watch(a, b, simulator, task, users=users, seed=seed, **env)
    recorded = {"policies": {"a": a, "b": b}, **recorded}
    target.write(render(recorded).encode())
    show(
        {"out": out, **recorded}, json, [*recorded["notes"], f"Wrote {out}. Open it in a browser."]
    )
