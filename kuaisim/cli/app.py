"""The `kuaisim` command."""

import errno
import io
import signal
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import typer

from kuaisim.cli import data, experiments, housekeeping, offline, policies, speed, studies
from kuaisim.core.errors import InputError, ResultWarning, refuse_credentials
from kuaisim.core.signals import exiting_on

app = typer.Typer(
    help="Simulated users, fitted to real logs, for reinforcement learning in recommendation.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    experiments.demo,
    experiments.init,
    data.download,
    data.inspect,
    data.fit,
    experiments.run,
    experiments.sweep,
    policies.evaluate,
    policies.compare,
    policies.watch,
    policies.export,
    offline.collect,
    offline.convert,
    offline.estimate,
    experiments.report,
    experiments.ui,
    housekeeping.delete,
    housekeeping.clean,
    speed.bench,
    speed.check_device,
    data.synthesize,
):
    app.command()(command)
app.command("list")(housekeeping.list_experiments)
app.add_typer(studies.app, name="study")


def main() -> None:
    """Run the command. Bad input ends it with one message and exit code 2."""
    if sys.platform == "win32":
        _exit_with_error("kuaisim does not run on Windows itself. Install it in WSL.")
    if isinstance(sys.stdout, io.TextIOWrapper):  # Or a write could fail after the command ends.
        sys.stdout.reconfigure(line_buffering=True)
    # Plug-ins are found here, as under `python -m`. It is last, so it shadows nothing installed.
    sys.path.append(str(Path.cwd()))
    try:
        refuse_credentials(sys.argv[1:])  # Usage errors echo arguments, and Ray records them.
        with (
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
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        _drop_unwritable_output()
        target = error.filename or "the output"
        _exit_with_error(f"cannot write {target} ({error.strerror}). Free some space there.")


def _drop_unwritable_output() -> None:
    """Python would try to write it again as it exits, and then change the exit code."""
    try:
        sys.stdout.flush()
    except OSError:
        with suppress(OSError):
            sys.stdout.close()


def _exit_with_error(message: str) -> None:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(2)
