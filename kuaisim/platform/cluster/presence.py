"""Whether there is a Ray to join. Importing Ray is slow, so this avoids it wherever it can."""

import os
import sys
from pathlib import Path

from kuaisim.platform.storage.provenance import JOB_VARIABLE


def has_ray() -> bool:
    """Return whether this process is connected to Ray, or has a cluster to connect to."""
    ray = sys.modules.get("ray")
    if ray is not None and ray.is_initialized():
        return True
    return JOB_VARIABLE in os.environ or cluster_exists()


def named_cluster() -> bool:
    return os.environ.get("RAY_ADDRESS", "") not in ("", "local")


def cluster_exists() -> bool:
    if os.environ.get("RAY_ADDRESS"):
        return named_cluster()
    if not os.access(address_file(), os.F_OK):
        return False
    from ray._private import services

    # Ray has no public way to ask. The address file can outlive its cluster.
    return services.find_bootstrap_address(None) in services.find_gcs_addresses()


def address_file() -> Path:
    """Return the file in which `ray start` leaves its cluster's address."""
    system = os.environ.get("TMPDIR", "/tmp") if sys.platform == "linux" else "/tmp"
    return Path(os.environ.get("RAY_TMPDIR", system), "ray", "ray_current_cluster")
