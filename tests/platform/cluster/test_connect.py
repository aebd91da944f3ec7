"""Which Ray is used. These also cover the private parts of Ray that the choice relies on."""

import json
import os
import subprocess
import sys

import pytest

from kuaisim import InputError
from kuaisim.platform.cluster.connect import connected

DESCRIBE = """
import json, os, ray
from kuaisim.platform.cluster.connect import connected

@ray.remote
def home():
    return sorted(os.listdir(os.path.expanduser("~")))

with connected():
    (node,) = ray.nodes()
    seen = {"address": node["NodeManagerAddress"], "resources": node["Resources"]}
    seen["home"] = ray.get(home.remote())
print(json.dumps({**seen, "running": ray.is_initialized(), "own_home": os.environ["HOME"]}))
"""


def describe(environment):
    output = subprocess.check_output([sys.executable, "-c", DESCRIBE], env=environment, text=True)
    return json.loads(output.splitlines()[-1])


@pytest.mark.cluster
def test_the_embedded_ray_is_private_and_ends_with_the_block(tmp_path):
    (tmp_path / "mine.txt").touch()
    environment = {**os.environ, "HOME": str(tmp_path)}
    seen = describe(environment)
    assert seen["address"] == "127.0.0.1"
    assert {"mine.txt", "ray_bootstrap_config.yaml"} <= set(seen["home"])
    assert (seen["running"], seen["own_home"]) == (False, str(tmp_path))
    assert {path.name for path in tmp_path.iterdir()} <= {"mine.txt", ".ray"}


@pytest.mark.cluster
def test_a_cluster_that_is_there_is_used_and_left_running(no_ray):
    import ray

    context = ray.init(num_cpus=1, resources={"marker": 1}, include_dashboard=False)
    try:
        seen = describe({**os.environ, "RAY_ADDRESS": context.address_info["gcs_address"]})
        assert seen["resources"]["marker"] == 1
        assert ray.cluster_resources()["marker"] == 1
    finally:
        ray.shutdown()


@pytest.mark.parametrize("address", ["ray://127.0.0.1:10001", "http://127.0.0.1:8265"])
def test_an_address_for_a_remote_driver_is_refused(address, no_ray, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", address)
    with pytest.raises(InputError, match="Submit the command with `ray job submit"), connected():
        pass
