"""Finding or starting Ray."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import ray
from ray._private import ray_constants, services
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

from kuaisim.errors import InputError, first_line

BOOTSTRAP = "ray_bootstrap_config.yaml"
"""In the home folder of a head node, this is the launcher's YAML."""


@contextmanager
def connected() -> Iterator[bool]:
    """Use the Ray that is there, or start one for the block. Gives whether it was there."""
    logging.getLogger("ray.rllib.algorithms.algorithm_config").setLevel(logging.ERROR)
    if ray.is_initialized():
        yield True
    elif _cluster_is_there():
        try:
            ray.init(logging_level=logging.ERROR, log_to_driver=False)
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
        with _embedded():
            yield False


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


def _cluster_is_there() -> bool:
    if address := os.environ.get("RAY_ADDRESS"):
        return address != "local"
    # Ray has no public way to ask. `ray start` leaves an address file, which can outlive it.
    return services.find_bootstrap_address(None) in services.find_gcs_addresses()


@contextmanager
def _embedded() -> Iterator[None]:
    """A Ray that listens on 127.0.0.1 and contacts nobody."""
    with tempfile.TemporaryDirectory(prefix="kuaisim-", ignore_cleanup_errors=True) as home:
        ensure_token_if_auth_enabled()  # In the real home: this process will remember the token.
        _mirror_home(Path(home))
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


def _mirror_home(mirror: Path) -> None:
    """Links to all in the user's home, plus the one file that stops Ray's cloud look-up.

    Without that file Ray asks the cloud metadata addresses where it runs, usage stats or not.
    """
    for entry in Path.home().glob("*"):
        if entry.name not in (BOOTSTRAP, "ray_results"):
            (mirror / entry.name).symlink_to(entry)
    (mirror / BOOTSTRAP).write_text("provider: {type: local}\n")
