"""The `kuaisim` command: its list of commands, and how it ends after an error."""

import atexit
import gc
import io
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperGroup

from kuaisim.cli import (
    benchmark,
    data,
    experiments,
    housekeeping,
    offline,
    policies,
    speed,
    studies,
)
from kuaisim.core.errors import InputError, ResultWarning, refuse_credentials
from kuaisim.core.signals import exiting_on

COMMANDS: dict[str, list[tuple[str, Callable[..., None] | typer.Typer, str]]] = {
    "Main commands": [
        ("demo", experiments.demo, "Try kuaisim on a synthetic log. Nothing is downloaded."),
        ("fit", data.fit, "Fit simulated users to a log of real interactions."),
        ("run", experiments.run, "Train and rank the algorithms of an experiment file."),
        ("report", experiments.report, "Make tables and figures of finished experiments."),
        ("compare", policies.compare, "Judge whether a new ranker beats your current one."),
        ("benchmark", benchmark.benchmark, "Score an algorithm beside the published rows."),
    ],
    "Logs": [
        ("download", data.download, "Download a public data set, such as KuaiRand."),
        ("inspect", data.inspect, "Check how a log will be read, before you fit it."),
        ("synthesize", data.synthesize, "Write a made-up log to practise on."),
    ],
    "Experiments": [
        ("init", experiments.init, "Write example experiment files to start from."),
        ("sweep", experiments.sweep, "Search for an algorithm's best settings."),
        ("ui", experiments.ui, "Browse learning curves and runs in MLflow."),
        ("list", housekeeping.list_experiments, "List the stored experiments and their sizes."),
        ("delete", housekeeping.delete, "Delete an experiment and all its results."),
        ("clean", housekeeping.clean, "Free disk space, and keep every result."),
    ],
    "Policies": [
        ("evaluate", policies.evaluate, "Score one policy on simulated users."),
        ("watch", policies.watch, "See what two policies show the same users, on a web page."),
        ("export", policies.export, "Save a policy, such as a baseline, so that you can serve it."),
    ],
    "Offline learning and evaluation": [
        ("collect", offline.collect, "Record a policy's simulated episodes as a data set."),
        ("convert", offline.convert, "Convert collected episodes for Minari or RLlib."),
        ("estimate", offline.estimate, "Estimate a policy's reward from another policy's log."),
    ],
    "Studies and speed": [
        ("study", studies.app, "Test how far simulators and estimators can be trusted."),
        ("bench", speed.bench, "Time the envs and training on this machine's CPU."),
        ("check-device", speed.check_device, "Check and time training on a GPU."),
    ],
}
"""The headings of `--help`. Under each are its commands' names, functions and one-line helps."""
_OBJECTS_PER_COLLECTION = 20_000
"""How many more objects there may be before garbage is collected. Python's default is 700."""


class _GroupWithHeadings(TyperGroup):
    """Lists the commands under headings. Typer does so only if it draws all help in Rich boxes."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(len(name) for name in self.commands)
        for heading, commands in COMMANDS.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(width), line) for name, _, line in commands])


def _make_app() -> typer.Typer:
    app = typer.Typer(
        cls=_GroupWithHeadings,
        help="Simulated users, fitted to real logs, for reinforcement learning in recommendation.",
        epilog="`kuaisim COMMAND --help` explains a command and its options.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for commands in COMMANDS.values():
        for name, command, _ in commands:
            if isinstance(command, typer.Typer):
                app.add_typer(command, name=name)
            else:
                app.command(name)(command)
    return app


app = _make_app()


def main() -> None:
    """Run the command. Bad input ends it with one message and exit code 2."""
    if sys.platform == "win32":
        _exit_with_error("kuaisim does not run on Windows itself. Install it in WSL.")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # With a larger buffer, a full disk would show only at exit, too late for the handler below.
        sys.stdout.reconfigure(line_buffering=True)
    # Plug-ins may be in the working folder. It comes last, so that it hides no installed package.
    sys.path.append(str(Path.cwd()))
    try:
        refuse_credentials(sys.argv[1:])  # Usage errors echo arguments, and Ray records them.
        with (
            _fewer_collections(),
            exiting_on(signal.SIGINT, signal.SIGTERM, signal.SIGHUP),
            # The commands print these warnings themselves, as notes.
            warnings.catch_warnings(action="ignore", category=ResultWarning),
        ):
            app(prog_name="kuaisim")
    except InputError as error:
        _exit_with_error(str(error))
    except (PermissionError, NotADirectoryError, IsADirectoryError, FileExistsError) as error:
        _exit_with_error(f"cannot use {error.filename}: {error.strerror}. Give another path.")
    except OSError as error:
        from kuaisim.core.paths import NO_SPACE

        if error.errno not in NO_SPACE:
            raise
        _drop_unwritable_output()
        target = error.filename or "the output"
        _exit_with_error(f"cannot write {target} ({error.strerror}). Free some space there.")


@contextmanager
def _fewer_collections() -> Iterator[None]:
    """Python's collector would scan torch's and MLflow's modules again and again as they load."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    atexit.register(gc.freeze)  # It would also scan them several times at exit.
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _drop_unwritable_output() -> None:
    """Discard output that cannot be written, or Python retries at exit, with exit code 120."""
    try:
        sys.stdout.flush()
    except OSError:
        with suppress(OSError):
            sys.stdout.close()


def _exit_with_error(message: str) -> None:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(2)
