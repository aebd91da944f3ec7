"""Real servers for the platform's tests, and what must hold after any fault."""

import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import nullcontext, suppress

from mlflow import MlflowClient

REWARD = "session/total_reward"


class ProgressReporter:
    def __init__(self, show=None):
        self.show, self.said = show or (lambda *report: None), []
        self.notify, self.fit = self.said.append, None
        self.count = lambda *progress: None
        self.plain_lines = nullcontext


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return result


def answers(url):
    with suppress(OSError):
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=5)


class MlflowServer:
    def __init__(self, folder):
        self._folder, self._port, self._process = folder, free_port(), None
        self.uri = f"http://127.0.0.1:{self._port}"

    def start(self):
        arguments = ["--host", "127.0.0.1", "--port", str(self._port), "--workers", "1"]
        self._process = subprocess.Popen(
            [sys.executable, "-m", "mlflow", "server", *arguments],
            cwd=self._folder,
            env={**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
            start_new_session=True,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        wait_until(lambda: answers(f"{self.uri}/health"))

    def kill(self):
        if self._process is not None and self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def runs_of(uri, name):
    client = MlflowClient(uri)
    found = client.get_experiment_by_name(name)
    return client.search_runs([found.experiment_id]) if found else []


def assert_whole(uri, name, trials, steps):
    """Each trial is one finished run, with each step of each metric once."""
    client, runs = MlflowClient(uri), runs_of(uri, name)
    assert sorted(run.data.tags["kuaisim.trial"] for run in runs) == sorted(trials)
    for run in runs:
        assert run.info.status == "FINISHED"
        history = client.get_metric_history(run.info.run_id, REWARD)
        assert sorted(metric.step for metric in history) == list(steps)
        for metric in run.data.metrics:
            logged = [it.step for it in client.get_metric_history(run.info.run_id, metric)]
            assert len(logged) == len(set(logged))
        assert f"final/{REWARD}" in run.data.metrics
