"""cluster/slurm.sh and kuberay.yaml. docs/how-to/clusters.md says how to run all."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft4Validator

from kuaisim.platform.config.experiment import load_experiment

ROOT = Path(__file__).parents[3]
SCRIPT = ROOT / "cluster/slurm.sh"
IN_A_JOB = {"SLURM_JOB_ID": "1", "SLURMD_NODENAME": "node"}
TOKEN = "a1" * 32
EXPERIMENT = {
    "task": "session",
    "algorithms": {"ddpg": {"replay_size": 5000}},
    "seeds": [0],
    "user_steps": 100_000,
    "evaluation": {"every": 10_000, "users": 64},
    "resources": {"env_runners": 2, "checkpoint_seconds": 0},
}


@pytest.fixture
def ray_job():
    text = (ROOT / "cluster/kuberay.yaml").read_text()
    return yaml.safe_load(re.sub(r"<[\w .]+>", "filled", text))


def closed(schema):
    """Make a schema refuse unknown fields, which Kubernetes' own schemas would drop."""
    schema = dict(schema)
    if "properties" in schema:
        schema["properties"] = {name: closed(it) for name, it in schema["properties"].items()}
        schema.setdefault("additionalProperties", False)
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            schema[key] = closed(schema[key])
    return schema


@pytest.fixture(scope="module")
def validator():
    if not (file := os.environ.get("KUAISIM_RAYJOB_CRD")):
        pytest.skip("KUAISIM_RAYJOB_CRD does not name KubeRay's ray.io_rayjobs.yaml")
    versions = yaml.safe_load(Path(file).read_text())["spec"]["versions"]
    (version,) = (it for it in versions if it["name"] == "v1")
    return Draft4Validator(closed(version["schema"]["openAPIV3Schema"]))


def test_the_ray_job_fits_kuberays_schema(ray_job, validator):
    assert (ray_job["apiVersion"], ray_job["kind"]) == ("ray.io/v1", "RayJob")
    assert [error.message for error in validator.iter_errors(ray_job)] == []


@pytest.mark.parametrize(("field", "value"), [("imagee", "a"), ("image", 1)])
def test_the_schema_finds_a_mistake_deep_inside(ray_job, validator, field, value):
    (workers,) = ray_job["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    workers["template"]["spec"]["containers"][0][field] = value
    (error,) = validator.iter_errors(ray_job)
    assert "containers" in error.path


def test_the_ray_job_is_private_pinned_and_of_a_fixed_size(ray_job):
    cluster = ray_job["spec"]["rayClusterSpec"]
    assert cluster["authOptions"] == {"mode": "token"}
    assert cluster["headGroupSpec"]["serviceType"] == "ClusterIP"
    assert f"ray=={cluster['rayVersion']}" in (ROOT / "constraints.txt").read_text().split()
    (workers,) = cluster["workerGroupSpecs"]
    assert workers["minReplicas"] == workers["replicas"] == workers["maxReplicas"]


def test_the_ray_jobs_command_loads_a_mounted_experiment(ray_job):
    pod = ray_job["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]
    (mount,) = pod["containers"][0]["volumeMounts"]
    words = shlex.split(ray_job["spec"]["entrypoint"])
    assert words[:4] == ["python", "-m", "kuaisim", "run"]
    file = ROOT / "experiments" / Path(words[4]).relative_to(mount["mountPath"])
    assert load_experiment(file, words[5:]).resources.env_runners == 2


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        ([], IN_A_JOB, "give a kuaisim command"),
        (["run", "e.yaml"], {}, "submit this script with sbatch"),
        (["run", "e.yaml"], IN_A_JOB | {"KUAISIM_MAX_REQUEUES": "a"}, "must be a whole number"),
        (["run", "e.yaml"], IN_A_JOB, "kuaisim is not on the PATH"),
    ],
)
def test_the_batch_script_refuses_before_it_starts_anything(
    arguments, variables, message, tmp_path
):
    command = [shutil.which("bash"), SCRIPT, *arguments]
    environment = {"PATH": str(tmp_path), **variables}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 2
    assert message in done.stderr


def test_the_batch_script_refuses_a_folder_that_is_too_long_for_rays_sockets(tmp_path):
    folder = tmp_path / ("long" * 6)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = {"PATH": path, "RAY_TMPDIR": str(folder), **IN_A_JOB}
    command = ["bash", SCRIPT, "run", "e.yaml"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, list(folder.iterdir())) == (2, [])
    assert "RAY_TMPDIR may have 23 characters at most" in done.stderr


def test_sbatch_reads_the_options_that_continuing_needs():
    """sbatch reads no option after the first command."""
    header = re.match(r"(#.*\n)+", SCRIPT.read_text())[0]
    options = dict(re.findall(r"^#SBATCH --([\w-]+)=?(.*)", header, re.MULTILINE))
    assert (options["requeue"], options["open-mode"]) == ("", "append")
    warning = int(options["signal"].removeprefix("B:USR1@"))
    assert warning >= 2 * int(re.search(r"STOP_SECONDS=(\d+)", SCRIPT.read_text())[1])


def wait_until(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.5)
    return found


class SlurmJob:
    """A job of the batch script, with one CPU on each of two nodes."""

    def __init__(self, folder, arguments, variables):
        environment = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
        environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
        options = ["--parsable", "--nodes=2", "--cpus-per-task=1", "--mem=6G", "--time=15"]
        command = ["sbatch", *options, SCRIPT, "run", "e.yaml", *arguments]
        printed = subprocess.check_output(
            command, cwd=folder, env=environment | variables, text=True
        )
        self.id = printed.strip().partition(";")[0]
        self._log = folder / f"slurm-{self.id}.out"

    @property
    def log(self):
        return self._log.read_text() if self._log.exists() else ""

    def address(self):
        return wait_until(lambda: re.search(r"Ray is at (\S+)\. ", self.log))[1]

    def warn(self):
        """Send the signal that Slurm sends before the time limit."""
        subprocess.run(["scancel", "--batch", "--signal=USR1", self.id], check=True)

    def outcome(self):
        def ended():
            shown = subprocess.check_output(["scontrol", "show", "job", self.id], text=True)
            fields = dict(re.findall(r"(\w+)=(\S+)", shown))
            if fields["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"):
                return fields["JobState"], fields["ExitCode"], int(fields["Restarts"])
            return None

        return wait_until(ended)


@pytest.fixture
def slurm_folder(request):
    if not (shared := os.environ.get("KUAISIM_SLURM_FOLDER")):
        pytest.skip("KUAISIM_SLURM_FOLDER does not name a folder that two Slurm nodes mount")
    folder = Path(tempfile.mkdtemp(dir=shared))
    shutil.copytree(request.getfixturevalue("simulator_folder"), folder / "sim")
    (folder / "e.yaml").write_text(yaml.safe_dump(EXPERIMENT | {"name": "e", "simulator": "sim"}))
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def sbatch(slurm_folder):
    jobs = []

    def submit(*arguments, **variables):
        jobs.append(SlurmJob(slurm_folder, arguments, variables))
        return jobs[-1]

    yield submit
    for job in jobs:
        subprocess.run(["scancel", "--quiet", job.id], check=False)


def ray_status(address, **variables):
    command = [Path(sys.executable).with_name("ray"), "status", f"--address={address}"]
    environment = os.environ | variables
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


@pytest.mark.cluster
def test_a_requeued_job_ends_with_the_numbers_of_an_unbroken_one(sbatch, slurm_folder):
    broken, whole = sbatch("name=broken", "--rerun"), sbatch("name=whole")
    wait_until(lambda: list(slurm_folder.glob("runs/broken/trials/*/checkpoint*")))
    broken.warn()
    assert whole.outcome() == ("COMPLETED", "0:0", 0), whole.log
    assert broken.outcome() == ("COMPLETED", "0:0", 1), broken.log
    assert "Leaving out --rerun" in broken.log
    assert broken.log.count("has joined with 1 CPUs and 0 GPUs") == 4
    files = slurm_folder.glob("runs/*/trials/*/result.json")
    first, second = (json.loads(file.read_text()) for file in files)
    assert first["metrics"] == second["metrics"]
    assert len(set(first["runners"])) == 2


@pytest.mark.cluster
def test_a_job_keeps_others_out_and_is_not_requeued_for_ever(sbatch, slurm_folder):
    endless = "user_steps=100_000_000", "evaluation.every=10_000_000"
    job = sbatch(*endless, RAY_AUTH_TOKEN=TOKEN, KUAISIM_MAX_REQUEUES="0")
    address = job.address()
    assert ray_status(address, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=TOKEN).returncode == 0
    for client in ({"RAY_AUTH_MODE": "disabled"}, {"RAY_AUTH_TOKEN": "b2" * 32}):
        refused = ray_status(address, **{"RAY_AUTH_MODE": "token"} | client)
        assert refused.returncode != 0
        assert "token" in (refused.stdout + refused.stderr).lower()

    wait_until(lambda: list(slurm_folder.glob("runs/e/trials/*/checkpoint*")))
    second = sbatch()
    assert second.outcome() == ("FAILED", "2:0", 0), second.log
    assert "is being run by another process" in second.log

    job.warn()
    assert job.outcome() == ("FAILED", "130:0", 0), job.log
    assert "KUAISIM_MAX_REQUEUES=0 is used up" in job.log
