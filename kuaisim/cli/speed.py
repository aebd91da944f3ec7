"""Commands that measure speed: bench and check-device."""

from typing import Annotated

import typer

from kuaisim.cli.output import Json, show, stderr
from kuaisim.cli.policies import SimulatorOption
from kuaisim.reporting.tables import Table


def bench(
    simulator: SimulatorOption,
    seconds: Annotated[
        float, typer.Option(min=0, max=3600, help="The CPU time to spend on each figure.")
    ] = 5,
    json: Json = False,
) -> None:
    """Measure the speed of the envs and of training, on one thread. Use a quiet machine."""
    from kuaisim.core.native.library import path_name
    from kuaisim.extras.speed.bench import bench
    from kuaisim.simulator.simulator import load_simulator

    loaded = load_simulator(simulator)
    stderr.print("Timing a matrix product, the three envs, then DDPG")
    speeds = bench(loaded, seconds)
    work = {
        "listwise_env_steps_per_s": "listwise env, 256 users",
        "env_steps_per_s": "session env, 256 users",
        "retention_env_steps_per_s": "retention env, 256 users",
        "sample_steps_per_s": "sampling, with DDPG acting",
        "train_steps_per_s": "DDPG, 32 users, 128 rows a step",
    }
    rows = [["1024 x 1024 float32 product", f"{speeds['sgemm_gflops']:,.0f}", "GFLOP"]]
    rows += ([name, f"{speeds[key]:,.0f}", "user-steps"] for key, name in work.items())
    table = Table(["work", "per CPU-second", ""], rows)
    show({**speeds, "kernels": path_name()}, json, [table, f"The kernels are {path_name()}."])


def check_device(
    device: Annotated[str, typer.Argument(help="A torch device.")] = "cuda",
    simulator: Annotated[
        str | None, typer.Option(help="A simulator's folder or URI. By default, a synthetic one.")
    ] = None,
    users: Annotated[
        list[int] | None,
        typer.Option(
            min=1, max=100_000, help="How many users to step together. You can repeat this option."
        ),
    ] = None,
    compile: Annotated[bool, typer.Option("--compile", help="Compile the step on a GPU.")] = False,
    seconds: Annotated[
        float, typer.Option(min=0, max=3600, help="The time to spend on each figure.")
    ] = 2,
    json: Json = False,
) -> None:
    """Check and time training on a GPU, without Ray. A failed check gives exit code 1."""
    from kuaisim.core.devices import resolve_device
    from kuaisim.extras.speed import device_check
    from kuaisim.simulator.simulator import load_simulator

    target = resolve_device(device)
    loaded = load_simulator(simulator) if simulator else device_check.synthetic_simulator()
    stderr.print("Comparing the env with the CPU's, training DDPG and A2C, then timing them")
    found = device_check.check_device(loaded, target, users or [256, 4096, 32768], compile, seconds)
    checks = [
        [name, f"{check['value']:.3g}", "passed" if check["passed"] else "FAILED"]
        for name, check in found["checks"].items()
    ]
    rates = [[f"{rate:,.0f}" for rate in row.values()] for row in found["rates"]]
    speeds = Table(list(found["rates"][0]), rates)
    show(found, json, [Table([found["device"], "", ""], checks), "User-steps a second:", speeds])
    if not all(check["passed"] for check in found["checks"].values()):
        raise typer.Exit(1)
