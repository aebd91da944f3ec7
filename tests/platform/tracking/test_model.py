"""A policy as an MLflow model."""

import json
import os
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path
from zipfile import ZipFile

import pandas as pd
import pytest
import yaml

import kuaisim
from kuaisim.core.native import build
from kuaisim.core.native.library import path_name, target_of
from kuaisim.platform.tracking.mlflow_model import model_files
from tests.platform.helpers import answers, free_port, wait_until


@pytest.fixture
def model(truth, tmp_path):
    kuaisim.export("popular", truth).save(tmp_path / "policy")
    for name, content in model_files().items():
        (tmp_path / "policy" / name).write_bytes(content)
    return tmp_path / "policy"


def test_kuaisim_is_required_only_as_a_file_of_the_model(model):
    (wheel,) = model.glob("*.whl")
    required = (model / "requirements.txt").read_text().split()
    assert yaml.safe_load((model / "conda.yaml").read_text())["dependencies"][-1]["pip"] == required
    assert [line for line in required if "kuaisim" in line or "==" not in line] == [
        f"./{wheel.name}"
    ]


def test_the_models_wheel_has_the_native_library_and_the_sources_that_name_it(model):
    (wheel,) = model.glob("*.whl")
    packed = {Path(name).name for name in ZipFile(wheel).namelist() if "/native/" in name}
    assert packed >= {source.name for source in build.SOURCES.glob("*.[ch]")}
    assert build.file_name(target_of(path_name())) in packed


@pytest.mark.integration
def test_the_model_is_served_from_its_own_wheel(model, truth, tmp_path):
    """The libraries are this environment's, since a test cannot download them."""
    (wheel,) = model.glob("*.whl")
    install = ["uv", "pip", "install", "--offline", "--python", sys.executable, "--target", "site"]
    subprocess.run([sys.executable, "-m", *install, wheel], cwd=tmp_path, check=True)
    port = free_port()
    options = f"-m {model} --env-manager local --host 127.0.0.1 --port {port}"
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    server = subprocess.Popen(
        [sys.executable, "-m", "mlflow", "models", "serve", *options.split()],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site"), "PATH": path},
        start_new_session=True,
    )
    users, item = [int(truth.user_ids[0]), -1], int(truth.item_ids[0])
    rows = [{"user_id": users[0], "item_id": item, "is_click": 1}, {"user_id": users[1]}]
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/invocations",
        json.dumps({"dataframe_records": rows, "params": {"k": 9}}).encode(),
        {"Content-Type": "application/json"},
    )
    try:
        wait_until(lambda: server.poll() is not None or answers(f"http://127.0.0.1:{port}/ping"))
        served = json.load(wait_until(lambda: answers(request), seconds=20))["predictions"]
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()
    expected = kuaisim.load_policy(model).recommend(users, pd.DataFrame(rows[:1]), k=9)
    assert [row["item_id"] for row in served] == [*expected[0], *expected[1]]
