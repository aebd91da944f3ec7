"""No password is printed or stored."""

import json
import os
import sqlite3
import subprocess
import traceback
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest

import kuaisim
from kuaisim.core.paths import Location
from kuaisim.platform.storage.layout import Storage
from kuaisim.platform.tracking.mlflow_reader import MlflowReader
from tests.helpers import command
from tests.platform.helpers import MlflowServer

PASSWORD = "hunter2hush"
BUCKET = f"s3://key:{PASSWORD}@lab/a.csv?scheme=http&endpoint_override=127.0.0.1:9&region=x"
SERVER = f"http://me:{PASSWORD}@127.0.0.1:9"


def files_with(secret, folder):
    folder = Location.of(folder)
    return [name for name in folder.files() if secret.encode() in (folder / name).read()]


@pytest.mark.parametrize(
    "arguments",
    [
        ("run", BUCKET),
        ("run", "e.yaml", f"storage={BUCKET}"),
        ("run", "e.yaml", f"simulator={BUCKET}"),
        ("run", "e.yaml", f"data={BUCKET}"),
        ("run", "e.yaml", f"env.candidates={BUCKET}"),
        ("run", "e.yaml", f"algorithms.mine.algorithm={BUCKET}"),
        ("run", "e.yaml", f"algorithms.bc.data={BUCKET}"),
        ("sweep", "e.yaml", f"tracking={SERVER}"),
        ("report", "e", "--tracking", SERVER),
        ("list", "--storage", BUCKET),
    ],
)
def test_a_command_refuses_a_uri_with_a_password(lab, arguments):
    code, out, err = lab.cli(*arguments)
    assert (code, "put the credentials in the environment" in err) == (2, True), err
    assert (PASSWORD in out + err, files_with(PASSWORD, ".")) == (False, [])


@pytest.mark.parametrize(
    "call",
    [
        lambda simulator: kuaisim.load_simulator(BUCKET),
        lambda simulator: kuaisim.fit(BUCKET),
        lambda simulator: kuaisim.evaluate(BUCKET, simulator, "session"),
        lambda simulator: kuaisim.make("session", simulator, candidates=BUCKET),
        lambda simulator: kuaisim.collect("popular", simulator, "session", BUCKET),
        lambda simulator: kuaisim.estimate("popular", BUCKET),
        lambda simulator: simulator.save(BUCKET),
    ],
)
def test_a_function_refuses_it_and_its_traceback_does_not_show_it(truth, call):
    with pytest.raises(kuaisim.InputError, match="s3://lab") as raised:
        call(truth)
    assert PASSWORD not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    "uri",
    [SERVER, f"http://me:{PASSWORD}/1@127.0.0.1:9", f"postgresql://me:a@{PASSWORD}@127.0.0.1:9/m"],
)
def test_the_password_of_a_server_that_is_down_is_not_shown(lab, monkeypatch, uri):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    for arguments in (("run", "e.yaml"), ("report", "e"), ("ui",)):
        _, out, err = lab.cli(*arguments)
        assert "MLFLOW_TRACKING_URI" in err or "Cannot log" in err
        assert PASSWORD not in out + err, out + err


def test_passwords_that_0_2_0_stored_are_not_shown_or_logged_again(lab, empty_database):
    (run,) = lab.run()["runs"]
    file = Path("runs/e/trials", run["trial"], "result.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"runners": [BUCKET]}))
    with closing(sqlite3.connect("runs/mlflow.db")) as database, database:
        keys = "('label', 'kuaisim.row', 'mlflow.runName', 'algorithm', 'env.candidates')"
        for table in ("tags", "params"):
            database.execute(f"UPDATE {table} SET value = ? WHERE key IN {keys}", [BUCKET])
    Path("out").mkdir()
    outputs = [f"--out=out/report.{kind}" for kind in ("html", "md", "tex", "csv", "svg")]
    code, out, err = lab.cli("report", "e", "--json", *outputs)
    assert (code, "s3://lab/a.csv" in out, PASSWORD in out + err) == (0, True, False)
    assert files_with(PASSWORD, "out") == []

    Path("runs/mlflow.db").write_bytes(empty_database.read_bytes())
    assert PASSWORD not in json.dumps(lab.run())
    assert files_with(PASSWORD, "runs") == [str(file.relative_to("runs"))]


@pytest.mark.parametrize("backend", ["s3"])
def test_credentials_from_the_environment_reach_no_output_and_no_file(
    bucket, truth, tmp_path, monkeypatch
):
    truth.save(bucket("sim"))
    scores = pd.DataFrame({"item_id": truth.item_ids[:50], "score": range(50)})
    Location.of(bucket("items.csv")).write(scores[["item_id"]].to_csv(index=False).encode())
    values = {"name": "e", "simulator": bucket("sim"), "storage": bucket("runs"), "task": "session"}
    values |= {"env": {"candidates": bucket("items.csv")}, "user_steps": 1000}
    values |= {"algorithms": {"a2c": {"gamma": {"grid": [0]}}}, "evaluation": {"users": 8}}
    (tmp_path / "e.yaml").write_text(json.dumps(values))
    server, printed = MlflowServer(tmp_path), ""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri.replace("//", f"//me:{PASSWORD}@"))
    try:
        server.start()
        for arguments in (
            ("sweep", "e.yaml"),
            ("report", "e", "--out", "report.html", "--storage", bucket("runs")),
            ("ui", "--storage", bucket("runs")),
        ):
            done = subprocess.run(command(*arguments), cwd=tmp_path, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            printed += done.stdout + done.stderr
        reader = MlflowReader.of(Storage(bucket("runs")), None)
    finally:
        server.kill()
    with pytest.raises(kuaisim.InputError, match="MLflow failed") as raised:
        reader.names()
    printed += "".join(traceback.format_exception(raised.value))

    assert f"{server.uri}/#/experiments" in printed
    for secret in (PASSWORD, os.environ["AWS_SECRET_ACCESS_KEY"]):
        assert secret not in printed
        assert files_with(secret, tmp_path) + files_with(secret, bucket()) == []
