"""Downloads are tested against an HTTP server on the loopback interface."""

import hashlib
import json
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from kuaisim import InputError
from kuaisim.data.files.download import ARCHIVES, download
from kuaisim.platform.config.experiment import Experiment
from kuaisim.platform.execution.simulator_cache import source_of
from kuaisim.platform.storage.layout import Storage
from tests.data.official import kuairand, pack


@pytest.fixture
def user_agents():
    return []


@pytest.fixture
def site(tmp_path, monkeypatch, user_agents):
    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            user_agents.append(self.headers["User-Agent"])
            super().do_GET()

    (site := tmp_path / "site").mkdir()
    handler = partial(Handler, directory=site)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("KUAISIM_MIRROR", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("KUAISIM_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield site
        server.shutdown()


@pytest.fixture
def served(site, log_folder, monkeypatch):
    archive = kuairand(log_folder, site, "Pure")
    md5 = hashlib.md5(archive.read_bytes()).hexdigest()
    monkeypatch.setitem(ARCHIVES, "kuairand-pure", ARCHIVES["kuairand-pure"]._replace(md5=md5))
    return archive


def test_it_is_fetched_with_progress_and_again_only_if_damaged(served, capsys):
    path = download("KuaiRand-Pure")
    assert path.read_bytes() == served.read_bytes()
    assert "100%" in capsys.readouterr().err
    path.write_bytes(b"cut")
    assert download("kuairand-pure").read_bytes() == served.read_bytes()
    served.unlink()
    assert download("kuairand-pure") == path


@pytest.mark.parametrize("name", ["ml-1m", "kuairec"])
def test_what_is_not_the_archive_is_discarded(site, name):
    with pytest.raises(InputError, match=r"cannot download .*404.* put \S+zip in .*cache yourself"):
        download(name)
    (site / ARCHIVES[name].file).write_text("<html>Sign in</html>")
    with pytest.raises(InputError, match="not the official archive"):
        download(name)
    assert not list((site.parent / "cache").iterdir())


def test_a_request_names_kuaisim_as_its_user_agent(served, user_agents):
    download("kuairand-pure")
    assert user_agents == ["kuaisim"]


@pytest.mark.parametrize("name", ARCHIVES)
def test_a_valid_archive_with_other_contents_is_refused(site, name):
    pack(site / ARCHIVES[name].file, {"a": "b"})
    with pytest.raises(InputError, match="not the official archive"):
        download(name)


def test_the_command_gives_the_path_and_the_checksum(served, cli, tmp_path):
    md5 = hashlib.md5(served.read_bytes()).hexdigest()
    expected = {"path": str(tmp_path / "cache" / served.name), "md5": md5}
    assert json.loads(cli("download", "kuairand-pure", "--json")[1]) == expected
    with pytest.raises(InputError, match="Did you mean 'kuairec'"):
        download("kuairek")


def test_an_experiment_names_a_data_set_and_fits_it_once(served, simulator, tmp_path):
    fitted = []

    def fit(dataset, recipe, folder):
        fitted.append((dataset.name, len(dataset.user_ids), dataset.split, recipe.seed))
        simulator.save(folder)

    values = {"name": "e", "data": "kuairand-pure", "task": "session", "algorithms": {"ddpg": {}}}
    for users in (300, 300, 200):
        options = {"max_users": users, "min_interactions": 1, "split": "last_rows", "seed": 3}
        experiment = Experiment.parse(values | {"fit": options})
        source_of(experiment, Storage(str(tmp_path / "runs")), fit)
    assert fitted == [("KuaiRand-Pure", users, "last_rows", 3) for users in (300, 200)]
