import atexit
import os
import shutil
import signal
import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest
from hypothesis import settings

# Before anything imports Ray or MLflow: keep both on this machine, and out of the real home.
# Ray asks the cloud metadata addresses where it runs unless the home holds this file.
_home = Path(tempfile.mkdtemp(prefix="kuaisim-tests-"))
atexit.register(shutil.rmtree, _home, ignore_errors=True)
(_home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
os.environ.update(
    HOME=str(_home),
    KUAISIM_CACHE=str(_home / "cache"),
    RAY_ADDRESS="local",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
    DO_NOT_TRACK="true",
    AWS_EC2_METADATA_DISABLED="true",
)
for _name in ("MLFLOW_TRACKING_URI", "KUAISIM_STORAGE"):
    os.environ.pop(_name, None)

# A shell's background job ignores Ctrl-C, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _one_thread():
    import torch

    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    """A network's initial weights must not depend on which tests this process ran before."""
    import torch

    torch.manual_seed(0)


@pytest.fixture(scope="session")
def synthetic():
    from kuaisim.data.synthetic import SyntheticLog

    return SyntheticLog(users=1500, items=300, seed=1)


@pytest.fixture(scope="session")
def log_folder(synthetic, tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs") / "synthetic"
    synthetic.write(folder)
    return folder


@pytest.fixture(scope="session")
def dataset(log_folder):
    from kuaisim.data.load import read_log
    from kuaisim.data.prepare import prepare

    return prepare(read_log(log_folder))


@pytest.fixture(scope="session")
def simulator(dataset):
    from kuaisim.simulator.fit import fit_dataset

    return fit_dataset(dataset)


@pytest.fixture(scope="session")
def recurrent(dataset):
    """A simulator whose users change in an episode, and which has no worlds."""
    from kuaisim.simulator.fit import FitConfig, fit_dataset

    return fit_dataset(dataset, FitConfig(model="recurrent"))


@pytest.fixture(scope="session")
def truth(dataset, synthetic):
    from kuaisim.simulator.fit import true_simulator
    from kuaisim.simulator.models.known_truth import GroundTruthModel

    return true_simulator(dataset, partial(GroundTruthModel.of, synthetic.world()))


@pytest.fixture(scope="session")
def personalised_log():
    """A world whose platform personalises well, and which has a random log."""
    from kuaisim.data.synthetic import SyntheticLog

    return SyntheticLog(users=800, items=200, platform="personalises", random_rows=60_000, seed=2)


@pytest.fixture(scope="session")
def personalised_dataset(personalised_log, tmp_path_factory):
    from kuaisim.data.load import LoadSettings

    personalised_log.write(folder := tmp_path_factory.mktemp("logs") / "personalised")
    return LoadSettings().dataset(folder)


@pytest.fixture(scope="session")
def personalised(personalised_dataset):
    from kuaisim.simulator.fit import fit_dataset

    return fit_dataset(personalised_dataset)


@pytest.fixture(params=["simulator", "truth"])
def any_simulator(request):
    """A fitted one, and one whose state is of another kind."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def simulator_folder(simulator, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sims") / "synthetic"
    simulator.save(folder)
    return folder


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """In this process, which is quicker. Returns the exit code and both streams."""
    from kuaisim.cli.app import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["kuaisim", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            main()
        return end.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("chromium is not on the PATH")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=quiet)


@pytest.fixture(scope="module")
def shared_ray():
    """One Ray for all the tests of this process. It stays up until a test needs `no_ray`."""
    import ray

    if not ray.is_initialized():
        ray.init(num_cpus=4, include_dashboard=False, log_to_driver=False)


@pytest.fixture(scope="module")
def no_ray():
    """For the tests that start a Ray of their own."""
    import ray

    ray.shutdown()


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """Add the tests that are marked `every_commit` to whichever turn pytest-split chooses."""
    mark_slow_services(items)
    always = [item for item in items if config.option.group and "every_commit" in item.keywords]
    items[:] = [item for item in items if item not in always]
    yield
    # The tutorials take the longest, so the files at the top of tests/ start first.
    items[:0] = sorted(always, key=lambda item: len(item.path.parts))


def mark_slow_services(items):
    """Give a test the mark of each slow service that it uses, so that `make test` leaves it out."""
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        servers = {"s3_server", "gcs_server"} & {*item.fixturenames}
        if servers or parameters.get("backend") in ("s3", "gcs"):
            item.add_marker("storage")
        if "browser" in item.fixturenames:
            item.add_marker("browser")


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    """MLflow takes seconds to create one, so tests copy this."""
    from kuaisim.platform.tracking.database import ensure_database

    ensure_database(file := tmp_path_factory.mktemp("mlflow") / "mlflow.db")
    return file


@pytest.fixture
def lab(cli, simulator_folder, empty_database):
    from tests.platform.lab import Lab

    return Lab(cli, simulator_folder, empty_database)
