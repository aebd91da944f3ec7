"""Finding or starting Ray."""

import gc
import logging
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import ray
from ray._common.utils import get_default_ray_temp_dir
from ray._private import ray_constants
from ray._private import utils as ray_utils
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.node import Node
from ray.exceptions import RayError

from kuaisim.core.errors import InputError, first_line
from kuaisim.core.signals import exiting_on
from kuaisim.core.temporary import temporary_folder
from kuaisim.platform.cluster.presence import cluster_exists
from kuaisim.platform.storage.provenance import JOB_VARIABLE

BOOTSTRAP = "ray_bootstrap_config.yaml"
"""In the home folder of a head node, this is the launcher's YAML."""
_LONGEST_RAY_FOLDER = 39
"""A socket's path may have 103 bytes on macOS and 107 on Linux, and Ray adds up to 64."""


@contextmanager
def connected() -> Iterator[bool]:
    """Join the running Ray, or start one for the block. Yield whether it was already running."""
    logging.getLogger("ray.rllib.algorithms.algorithm_config").setLevel(logging.ERROR)
    if sys.platform == "win32":
        raise InputError("kuaisim cannot use Ray on Windows itself. Install it in WSL.")
    _refuse_remote_driver()
    if ray.is_initialized():
        yield True
        return
    with (
        exiting_on(signal.SIGTERM, signal.SIGHUP),
        # Ray would answer SIGTERM with a stack dump and exit code 15, even after its shutdown.
        _replaced(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
        _replaced(ray_utils, "set_sigterm_handler", lambda handler: None),
    ):
        exists = cluster_exists()
        with _join_cluster() if exists else _start_local_ray():
            yield exists


@contextmanager
def environment(**variables: str) -> Iterator[None]:
    """Set environment variables for the block."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _refuse_remote_driver() -> None:
    address = os.environ.get("RAY_ADDRESS", "")
    if ray.util.client.ray.is_connected() or ("://" in address and not ray.is_initialized()):
        raise InputError(
            f"kuaisim cannot drive a cluster through {address or 'Ray Client'}: its driver has to "
            "run on one of the nodes. Submit the command with `ray job submit --working-dir . -- "
            "python -m kuaisim ...`, or set RAY_ADDRESS=local to run on this machine alone."
        )


def _runtime_env() -> dict[str, Any] | None:
    """A runtime env that starts workers in the driver's directory, on the nodes that have it.

    A plug-in's relative paths then mean the same everywhere. A job's workers are there already.
    """
    if JOB_VARIABLE in os.environ:
        return None
    folder = Path.cwd()

    def enter() -> None:
        with suppress(OSError):
            os.chdir(folder)

    return {"worker_process_setup_hook": enter}


@contextmanager
def _replaced(module: ModuleType, name: str, value: object) -> Iterator[None]:
    before = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, before)


@contextmanager
def _join_cluster() -> Iterator[None]:
    try:
        ray.init(logging_level=logging.ERROR, log_to_driver=False, runtime_env=_runtime_env())
    except (ConnectionError, ValueError, RayError) as error:
        raise InputError(
            f"cannot connect to the Ray cluster: {first_line(error)}. "
            "Check RAY_ADDRESS, or set RAY_ADDRESS=local to run on this machine alone."
        ) from None
    try:
        yield
    finally:
        _shut_down()


@contextmanager
def _start_local_ray() -> Iterator[None]:
    """Start a Ray that listens only on 127.0.0.1 and contacts no other host."""
    ensure_token_if_auth_enabled()  # In the real home: this process will remember the token.
    logs = Path(get_default_ray_temp_dir()).absolute()
    with (
        temporary_folder() as home,
        _with_room_for_sockets(logs) as folder,
        # Ray read RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER into this when it was imported.
        _replaced(ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        _link_home(home)
        try:
            with environment(
                HOME=str(home), RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"
            ):
                _init_local_ray(folder, logs)
            yield
        finally:
            _shut_down()


def _shut_down() -> None:
    """Ray ends the process if another thread frees one of its references during the shutdown.

    Tune leaves such references in cycles, and any busy thread can start the garbage collector.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        ray.shutdown()
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _with_room_for_sockets(folder: Path) -> Iterator[Path]:
    """Yield Ray's folder, or a short link to it if the sockets in it would have too long a path."""
    if len(bytes(folder)) <= _LONGEST_RAY_FOLDER:
        yield folder
        return
    folder.mkdir(parents=True, exist_ok=True)
    with temporary_folder(Path("/tmp")) as short:
        (short / "ray").symlink_to(folder)
        yield short / "ray"


def _init_local_ray(folder: Path, logs: Path) -> None:
    """Try twice, since a busy machine can miss Ray's deadlines while the disk's cache is cold."""
    for _ in range(2):
        try:
            ray.init(
                "local",
                include_dashboard=False,
                logging_level=logging.ERROR,
                log_to_driver=False,
                _temp_dir=str(folder),
            )
            return
        except Exception as error:  # noqa: BLE001 - Ray raises a plain Exception at a deadline.
            cause = first_line(error)
            _end_half_started_node(error)
    raise InputError(
        f"Ray did not start ({cause}). If this machine is busy or short of memory, repeat the "
        f"command later. Ray needs room for its logs in {logs}, which RAY_TMPDIR can move."
    )


def _end_half_started_node(error: Exception) -> None:
    """Ray forgets a node that fails to start, so only the traceback leads to its processes."""
    ray.shutdown()
    for frame, _ in traceback.walk_tb(error.__traceback__):
        node = frame.f_locals.get("self")
        if isinstance(node, Node) and hasattr(node, "all_processes"):
            node.kill_all_processes(check_alive=False, wait=True)


def _link_home(temporary_home: Path) -> None:
    """Link to everything in the user's home, and add the file that stops Ray's cloud look-up.

    Without that file Ray asks the cloud metadata addresses where it runs, usage stats or not.
    """
    for entry in Path.home().glob("*"):
        if entry.name not in (BOOTSTRAP, "ray_results"):
            (temporary_home / entry.name).symlink_to(entry)
    (temporary_home / BOOTSTRAP).write_text("provider: {type: local}\n")
