"""The files in cluster/, checked offline. These use private parts of Ray's launcher."""

import os
import re
import runpy
import shutil
import subprocess
import tomllib
from pathlib import Path
from zipfile import ZipFile

import botocore.session
import pytest
import yaml
from botocore.validate import validate_parameters
from mlflow.server.security_utils import get_default_allowed_hosts, is_allowed_host_header
from packaging.requirements import Requirement
from ray._private.runtime_env.packaging import create_package
from ray.autoscaler._private.util import prepare_config, validate_config

from kuaisim.platform.cluster.capacity import Capacity

FOLDER = Path(__file__).parents[3] / "cluster"


def prepared(name):
    text = re.sub(r"<[\w .]+>", "filled", (FOLDER / f"{name}.yaml").read_text())
    return prepare_config(yaml.safe_load(text))


@pytest.mark.parametrize("name", ["local", "aws", "gcp"])
def test_it_is_valid_pinned_and_private(name):
    config = prepared(name)
    validate_config(config)
    assert config["auth_mode"] == "token"
    for role in ("head", "worker"):
        assert config[f"{role}_setup_commands"] == config["setup_commands"]
    assert "cluster/install.sh" in config["setup_commands"][0]
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    assert "0.0.0.0" not in yaml.safe_dump(config)


@pytest.mark.parametrize("name", ["aws", "gcp"])
def test_a_clouds_workers_scale_from_zero(name):
    kinds = prepared(name)["available_node_types"]
    assert [kind["min_workers"] for kind in kinds.values()] == [0, 0, 0]
    assert kinds["learner"]["resources"]["GPU"] == 1


def test_ec2_knows_each_nodes_settings():
    ec2 = botocore.session.get_session().get_service_model("ec2")
    shape = ec2.operation_model("RunInstances").input_shape
    for kind in prepared("aws")["available_node_types"].values():
        validate_parameters({**kind["node_config"], "MinCount": 1, "MaxCount": 1}, shape)
        assert kind["node_config"]["InstanceType"] in shape.members["InstanceType"].enum


@pytest.mark.parametrize(
    ("bundles", "problem"),
    [
        ([{"CPU": 1}] * 144, None),
        ([{"CPU": 1}] * 140 + [{"GPU": 1}] * 2, None),
        ([{"CPU": 1}] * 145, "needs 145 CPUs, and the cluster can scale to 144"),
        ([{"GPU": 1}] * 3, "needs 3 GPUs, and the cluster can scale to 2"),
        ([{"GPU": 2}], "each needs its GPUs on one node"),
    ],
)
def test_a_trial_is_checked_against_what_the_cluster_can_scale_to(bundles, problem):
    found = Capacity.of_launcher(prepared("aws")).shortfall(bundles, present=[{"CPU": 0}])
    assert found is None if problem is None else problem in found


def test_listed_workers_are_waited_for():
    assert Capacity.of_launcher(prepared("local")) == Capacity(scalable=[], expected=2)


def test_configure_sets_the_variables_once_and_as_text(tmp_path):
    script = shutil.copytree(FOLDER, tmp_path / "kuaisim/cluster") / "configure.sh"
    environment = {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}
    for storage in ("first", "s3://b/a b?x=$y&z"):
        subprocess.run(["bash", script, storage, "http://m"], env=environment, check=True)
    show = '. ~/.bashrc; echo "$KUAISIM_STORAGE $MLFLOW_TRACKING_URI"'
    shown = subprocess.check_output(["bash", "-c", show], env=environment, text=True)
    assert shown == "s3://b/a b?x=$y&z http://m\n"
    assert (tmp_path / ".bashrc").read_text().count("environment") == 1


@pytest.mark.parametrize("gitignore", [True, False])
def test_a_job_from_the_repository_uploads_the_project_and_no_secret(tmp_path, gitignore):
    project = ["experiments/session.yaml", "kuaisim/data/prepare.py"]
    for name in (*project, "sims/a/manifest.json", ".env", ".venv/a", "data/a.csv", "runs/a"):
        (tmp_path / "root" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "root" / name).write_text("a")
    for name in (".gitignore", ".rayignore"):
        shutil.copy(Path(__file__).parents[3] / name, tmp_path / "root")
    create_package(str(tmp_path / "root"), tmp_path / "a.zip", include_gitignore=gitignore)
    uploaded = {name for name in ZipFile(tmp_path / "a.zip").namelist() if name[-1] != "/"}
    assert uploaded == {*project, *["sims/a/manifest.json"] * (not gitignore)}


@pytest.mark.skipif(not Path("/etc/debian_version").exists(), reason="needs Debian's /etc/profile")
def test_the_images_path_survives_a_login_shell(tmp_path):
    """Docker is not needed: /etc/profile is read with the files that the image adds to it."""
    dockerfile = (FOLDER / "Dockerfile").read_text()
    for source, name in re.findall(r"^COPY (\S+) /etc/profile\.d/(\S+)", dockerfile, re.MULTILINE):
        shutil.copy(FOLDER.parent / source, tmp_path / name)
    profile = Path("/etc/profile").read_text().replace("/etc/profile.d", str(tmp_path))
    venv = re.search(r"^ENV PATH=([^:]+):", dockerfile, re.MULTILINE)[1]
    shell = [shutil.which("bash"), "-c", f'{profile}\necho "$PATH"']
    path = subprocess.check_output(shell, env={"PATH": f"{venv}:/usr/bin:/bin"}, text=True)
    assert path.split(":")[0] == venv
    assert "/usr/local/nvidia/bin" in path.strip().split(":")


def test_the_image_can_compile_and_finds_the_driver_that_gke_mounts():
    lines = (FOLDER / "Dockerfile").read_text().replace("\\\n", "").splitlines()
    (packages,) = (line.split() for line in lines if line.startswith("RUN apt-get"))
    variables = [word for line in lines if line.startswith("ENV ") for word in line.split()]
    assert "g++" in packages
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in variables


@pytest.mark.parametrize("name", ["aws", "gcp"])
def test_a_clouds_nodes_can_compile_and_have_a_driver_for_the_pinned_torch(name):
    assert {"g++", "python3-dev"} <= {*prepared(name)["initialization_commands"][-1].split()}
    least = runpy.run_path(str(FOLDER / "make_venv.py"))["LEAST_DRIVER"]
    assert f"NVIDIA driver {least} or later>" in (FOLDER / f"{name}.yaml").read_text()


@pytest.mark.parametrize(
    ("printed", "arguments", "warns"),
    [
        ("570.133.20", (), True),
        ("570.133.20", ("--torch-backend=cu126",), False),
        ("580.65.06", (), False),
        ("NVIDIA-SMI has failed.", (), False),
    ],
)
def test_an_install_warns_of_an_old_driver(tmp_path, monkeypatch, printed, arguments, warns):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {printed}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    warning = runpy.run_path(str(FOLDER / "make_venv.py"))["driver_warning"](arguments)
    assert ("this machine has 570" in warning) if warns else warning is None


@pytest.mark.parametrize("file", ["cluster/kuberay.yaml", "docs/how-to/clusters.md"])
def test_the_advised_hosts_let_the_ray_job_reach_mlflow(file):
    def filled(path):
        return (FOLDER.parent / path).read_text().replace("<MLflow host>", "mlflow.team.svc")

    host = re.search(r'MLFLOW_TRACKING_URI, value: "http://(.+)"', filled("cluster/kuberay.yaml"))[
        1
    ]
    advised = re.search(r"--allowed-hosts '(.+)'", filled(file))[1].split(",")
    assert not is_allowed_host_header(get_default_allowed_hosts(), host)
    assert is_allowed_host_header(advised, host)
    assert is_allowed_host_header(advised, "127.0.0.1:5000")  # A forwarded port.


def test_no_install_gets_the_duckdb_that_prints_leak_warnings_at_exit():
    project = tomllib.loads((FOLDER.parent / "pyproject.toml").read_text())["project"]
    (duckdb,) = (Requirement(line) for line in project["dependencies"] if line.startswith("duckdb"))
    assert list(duckdb.specifier.filter(["2.0.0", "2.0.1"])) == ["2.0.1"]
