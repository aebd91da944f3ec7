"""Finding or starting Ray."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants, services
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

from kuaisim.core.errors import InputError, first_line
from kuaisim.platform.storage.provenance import JOB_VARIABLE

BOOTSTRAP = "ray_bootstrap_config.yaml"
"""In the home folder of a head node, this is the launcher's YAML."""


@contextmanager
def connected() -> Iterator[bool]:
    """Join the running Ray, or start one for the block. Yield whether it was already running."""
    logging.getLogger("ray.rllib.algorithms.algorithm_config").setLevel(logging.ERROR)
    _refuse_remote_driver()
    if ray.is_initialized():
        yield True
    elif _cluster_exists():
        try:
            ray.init(logging_level=logging.ERROR, log_to_driver=False, runtime_env=_runtime_env())
        except (ConnectionError, ValueError) as error:
            raise InputError(
                f"cannot connect to the Ray cluster: {first_line(error)}. "
                "Check RAY_ADDRESS, or set RAY_ADDRESS=local to run on this machine alone."
            ) from None
        try:
            yield True
        finally:
            ray.shutdown()
    else:
        with _start_local_ray():
            yield False


@contextmanager
def environment(**variables: str) -> Iterator[None]:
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


def _cluster_exists() -> bool:
    if address := os.environ.get("RAY_ADDRESS"):
        return address != "local"
    # Ray has no public way to ask. `ray start` leaves an address file, which can outlive it.
    return services.find_bootstrap_address(None) in services.find_gcs_addresses()


@contextmanager
def _start_local_ray() -> Iterator[None]:
    """Start a Ray that listens only on 127.0.0.1 and contacts no other host."""
    with tempfile.TemporaryDirectory(prefix="kuaisim-", ignore_cleanup_errors=True) as home:
        ensure_token_if_auth_enabled()  # In the real home: this process will remember the token.
        _link_home(Path(home))
        # Ray read the variable below when it was imported, so this process needs the constant set.
        was_open, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
        try:
            with environment(
                HOME=home, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"
            ):
                ray.init(
                    "local",
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                    log_to_driver=False,
                )
            yield
        finally:
            ray.shutdown()
            ray_constants.ENABLE_RAY_CLUSTER = was_open


def _link_home(temporary_home: Path) -> None:
    """Link to everything in the user's home, and add the file that stops Ray's cloud look-up.

    Without that file Ray asks the cloud metadata addresses where it runs, usage stats or not.
    """
    for entry in Path.home().glob("*"):
        if entry.name not in (BOOTSTRAP, "ray_results"):
            (temporary_home / entry.name).symlink_to(entry)
    (temporary_home / BOOTSTRAP).write_text("provider: {type: local}\n")
