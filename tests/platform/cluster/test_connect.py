"""Which Ray is used. These also cover the private parts of Ray that the choice relies on."""

import json
import os
import signal
import subprocess
import sys

import psutil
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


@pytest.mark.cluster
def test_ray_starts_in_a_folder_whose_path_is_too_long_for_a_socket(tmp_path):
    folder = tmp_path / ("long" * 30)
    assert describe({**os.environ, "RAY_TMPDIR": str(folder)})["address"] == "127.0.0.1"
    assert list(folder.glob("ray/session_2*/logs/raylet.out"))


@pytest.mark.cluster
def test_a_ray_that_misses_its_deadline_gives_a_message_and_leaves_no_process(no_ray, monkeypatch):
    monkeypatch.setenv("RAY_gcs_server_port_wait_time_s", "0")
    before, handler = psutil.Process().children(), signal.getsignal(signal.SIGTERM)
    with pytest.raises(InputError, match=r"Ray did not start \(.+\). If this"), connected():
        pass
    assert set(psutil.Process().children()) <= set(before)
    assert signal.getsignal(signal.SIGTERM) == handler


@pytest.mark.cluster
def test_a_ray_that_misses_its_deadline_once_is_started_again(no_ray, monkeypatch):
    import ray

    init, deadlines = ray.init, ["0", "60"]

    def init_with_next_deadline(*arguments, **options):
        monkeypatch.setenv("RAY_gcs_server_port_wait_time_s", deadlines.pop(0))
        return init(*arguments, **options)

    monkeypatch.setattr(ray, "init", init_with_next_deadline)
    with connected():
        assert (len(ray.nodes()), deadlines) == (1, [])


def test_windows_is_sent_to_wsl(cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        code, _, message = cli("demo")
    assert code == 2
    assert "Install it in WSL" in message


COLLECTING = """
import threading, time, ray
from kuaisim.platform.cluster.connect import connected

def leave_references_in_cycles():
    while references:
        cycle = [references.pop()]
        cycle.append(cycle)
        del cycle
        enough_to_start_the_collector = [[] for _ in range(2000)]
        time.sleep(0.001)

with connected():
    references = [ray.put(0) for _ in range(3000)]
    threading.Thread(target=leave_references_in_cycles, daemon=True).start()
"""


@pytest.mark.cluster
def test_a_thread_that_collects_garbage_while_ray_shuts_down_does_not_end_the_process():
    done = subprocess.run([sys.executable, "-c", COLLECTING], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
