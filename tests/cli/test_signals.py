"""A command that is told to stop does so in good order, and leaves nothing behind."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
import yaml

from kuaisim.core.signals import exiting_on
from kuaisim.platform.storage.layout import Storage
from tests.helpers import command
from tests.platform.helpers import runs_of, wait_until

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}

# The query stands in for those on a huge log. It would take hours.
ENDLESS_QUERY = """
from kuaisim.cli.app import main
from kuaisim.data.files.table import InputTable

def finish(table):
    print("reading", flush=True)
    table.query("CREATE TABLE endless AS SELECT sum(hash(i)) FROM range(10000000000000) AS t(i)")

InputTable.finish = finish
main()
"""


@pytest.fixture
def tmpdir_variable(tmp_path):
    (tmp_path / "tmp").mkdir()
    return os.environ | {"TMPDIR": str(tmp_path / "tmp")}


def test_a_second_signal_does_not_cut_the_clean_up_short():
    def work(steps):
        try:
            signal.raise_signal(signal.SIGUSR1)
        finally:
            signal.raise_signal(signal.SIGUSR1)
            steps.append("cleaned up")

    steps = []
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)  # Tune leaves a handler in an earlier test.
    with pytest.raises(SystemExit) as end, exiting_on(signal.SIGUSR1):
        work(steps)
    assert (end.value.code, steps) == (128 + signal.SIGUSR1, ["cleaned up"])
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL


def test_an_ignored_signal_stays_ignored_as_under_nohup():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with exiting_on(signal.SIGHUP):
            assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    finally:
        signal.signal(signal.SIGHUP, before)


@pytest.mark.fault
@pytest.mark.parametrize(
    ("name", "code"), [("SIGTERM", 143), ("SIGHUP", 129), ("SIGINT", 130), ("SIGKILL", -9)]
)
def test_no_copy_of_a_log_is_left(log_folder, tmp_path, tmpdir_variable, name, code):
    arguments = [sys.executable, "-c", ENDLESS_QUERY, "inspect", log_folder]
    with subprocess.Popen(arguments, env=tmpdir_variable, **PIPES) as reader:
        try:
            assert reader.stdout.readline() == "reading\n"
            assert list(tmp_path.glob("tmp/*/rows.csv"))
            process = psutil.Process(reader.pid)
            before = process.cpu_times().user
            wait_until(lambda: process.cpu_times().user > before + 0.2)  # It is inside the query.
            reader.send_signal(getattr(signal, name))
            _, errors = reader.communicate(timeout=60)
        finally:
            reader.kill()
    assert (reader.returncode, errors) == (code, "")
    assert not list(tmp_path.glob("tmp/*"))


@pytest.mark.fault
@pytest.mark.parametrize("kind", ["local", "ray"])
def test_a_run_stops_and_continues(simulator_folder, tmp_path, tmpdir_variable, kind):
    values = {"name": "e", "simulator": str(simulator_folder), "storage": str(tmp_path / "runs")}
    values |= {"task": "session", "algorithms": {"ddpg": {"replay_size": 5000}}}
    values |= {"user_steps": 60_000, "evaluation": {"every": 10_000, "users": 32}}
    values |= {"resources": {"backend": kind}}
    (tmp_path / "e.yaml").write_text(yaml.safe_dump(values))
    arguments = command("run", tmp_path / "e.yaml", "resources.checkpoint_seconds=0", "--json")
    uri = Storage(values["storage"]).database_uri
    options = {"env": tmpdir_variable, "start_new_session": True, **PIPES}

    # A closed terminal signals the whole group, and so Ray's processes too.
    for send, number in ((os.kill, signal.SIGTERM), (os.killpg, signal.SIGHUP)):
        with subprocess.Popen(arguments, **options) as run:
            next(line for line in run.stderr if "0,000 user-steps" in line)
            daemons = psutil.Process(run.pid).children(recursive=True)
            send(run.pid, number)
            output, notes = run.communicate()
        assert (run.returncode, output) == (128 + number, "")
        assert notes.endswith("Interrupted. The same command continues.\n")
        assert all("user-steps" in line for line in notes.splitlines()[:-1]), notes
        assert [found.info.status for found in runs_of(uri, "e")] == ["KILLED"]
        assert not list(tmp_path.glob("tmp/kuaisim-*"))
        wait_until(lambda daemons=daemons: not any(map(is_alive, daemons)))

    done = subprocess.run(arguments, check=True, **PIPES)
    result = json.loads(done.stdout)
    assert (len(result["runs"]), result["backend"]) == (1, kind)
    assert "at 0 user-steps" not in done.stderr
    assert [found.info.status for found in runs_of(uri, "e")] == ["FINISHED"]


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
