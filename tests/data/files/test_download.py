"""Downloads are tested against an HTTP server on the loopback interface."""

import hashlib
import json
import os
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from kuaisim import InputError
from kuaisim.data.files.download import ARCHIVES, download
from kuaisim.platform.config.experiment import Experiment
from kuaisim.platform.execution.simulator_cache import source_of
from kuaisim.platform.storage.layout import Storage
from tests.data.official import kuairand, pack

PIECE = 2**17
CONTENT = random.Random(0).randbytes(10 * PIECE)


@dataclass
class Server:
    takes_ranges: bool = True
    content_type: str = "application/zip"
    drops_after: list[int] = field(default_factory=list)
    """For each of the next requests, how many bytes are sent before the connection drops."""
    requests: list = field(default_factory=list)
    sent: int = 0


@pytest.fixture
def server():
    return Server()


@pytest.fixture
def site(tmp_path, monkeypatch, server):
    site = tmp_path / "site"
    site.mkdir()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self.headers)
            file = site / self.path.lstrip("/")
            if not file.exists():
                return self.send_error(404)
            content = file.read_bytes()
            wanted = self.headers["Range"] if server.takes_ranges else None
            start = int(wanted.removeprefix("bytes=").removesuffix("-")) if wanted else 0
            if start >= len(content):
                return self.send_error(416)
            self.send_response(206 if wanted else 200)
            if wanted:
                last = len(content) - 1
                self.send_header("Content-Range", f"bytes {start}-{last}/{len(content)}")
            self.send_header("Content-Type", server.content_type)
            self.send_header("Content-Length", str(len(content) - start))
            self.end_headers()
            body = content[start:][: server.drops_after.pop(0) if server.drops_after else None]
            server.sent += len(body)
            return self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        Thread(target=http.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("KUAISIM_MIRROR", f"http://127.0.0.1:{http.server_port}/")
        monkeypatch.setenv("KUAISIM_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("kuaisim.data.files.download._PAUSES", (0, 0), raising=False)
        yield site
        http.shutdown()


@pytest.fixture
def large(site, monkeypatch):
    """The site's copy of an archive that is larger than one read."""
    md5 = hashlib.md5(CONTENT).hexdigest()
    monkeypatch.setitem(ARCHIVES, "ml-1m", ARCHIVES["ml-1m"]._replace(md5=md5))
    (site / "ml-1m.zip").write_bytes(CONTENT)
    return site / "ml-1m.zip"


def cached(site):
    return [path.name for path in (site.parent / "cache").glob("[!.]*")]


def break_off(server):
    """Run a command whose connection is lost for good after four pieces."""
    server.drops_after = [4 * PIECE, 0, 0]
    with pytest.raises(InputError, match=r"cannot download .* Repeat the command to continue"):
        download("ml-1m")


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
    assert not cached(site)


def test_a_request_names_kuaisim_as_its_user_agent(served, server):
    download("kuairand-pure")
    assert [headers["User-Agent"] for headers in server.requests] == ["kuaisim"]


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


def test_dropped_connections_cost_no_bytes(large, server, site):
    server.drops_after = [PIECE, 0, 2 * PIECE, 0, PIECE, PIECE, PIECE]
    assert download("ml-1m").read_bytes() == CONTENT
    assert (server.sent, cached(site)) == (len(CONTENT), ["ml-1m.zip"])


def test_the_next_command_continues(large, server):
    break_off(server)
    assert download("ml-1m").read_bytes() == CONTENT
    assert server.sent == len(CONTENT)


def test_a_site_that_ignores_ranges_sends_the_whole_file_once_more(large, server):
    break_off(server)
    server.takes_ranges = False
    assert download("ml-1m").read_bytes() == CONTENT
    assert server.sent == 4 * PIECE + len(CONTENT)


def test_a_short_wrong_answer_costs_no_bytes_and_a_mirrors_password_is_not_shown(
    large, server, monkeypatch, capsys
):
    mirror = os.environ["KUAISIM_MIRROR"].replace("//", "//me:hush@")
    monkeypatch.setenv("KUAISIM_MIRROR", mirror)
    break_off(server)
    large.write_text("{}")
    server.takes_ranges = False
    with pytest.raises(InputError, match="shorter") as refusal:
        download("ml-1m")
    large.write_bytes(CONTENT)
    server.takes_ranges = True
    assert download("ml-1m").read_bytes() == CONTENT
    assert server.sent == len(CONTENT) + 2
    assert "hush" not in capsys.readouterr().err + str(refusal.value)


def test_a_site_that_never_gets_further_is_given_up(large, server):
    server.takes_ranges, server.drops_after = False, [PIECE] * 10
    with pytest.raises(InputError, match="cannot download"):
        download("ml-1m")
    assert len(server.requests) == 3


def test_a_file_that_changed_in_between_is_fetched_anew(large, server):
    large.write_bytes(CONTENT[::-1])
    break_off(server)
    large.write_bytes(CONTENT)
    assert download("ml-1m").read_bytes() == CONTENT


def test_a_file_that_changed_for_the_worse_is_discarded(large, server, site):
    break_off(server)
    large.write_bytes(CONTENT[::-1])
    with pytest.raises(InputError, match="not the official archive"):
        download("ml-1m")
    assert not cached(site)


@pytest.mark.parametrize("size", [1, len(CONTENT), 2 * len(CONTENT)])
def test_a_damaged_partial_file_is_replaced(large, server, tmp_path, size):
    break_off(server)
    (tmp_path / "cache/ml-1m.zip.partial").write_bytes(bytes(size))
    assert download("ml-1m").read_bytes() == CONTENT


def test_a_sign_in_page_does_not_replace_what_was_fetched(large, server, tmp_path):
    break_off(server)
    server.takes_ranges, server.content_type = False, "text/html; charset=utf-8"
    large.write_text("<html>Sign in</html>")
    with pytest.raises(InputError, match="the answer is a web page"):
        download("ml-1m")
    assert (tmp_path / "cache/ml-1m.zip.partial").read_bytes() == CONTENT[: 4 * PIECE]


def test_commands_that_start_together_fetch_it_once(large, server):
    with ThreadPoolExecutor() as pool:
        (path,) = set(pool.map(download, ["ml-1m"] * 3))
    assert (path.read_bytes(), server.sent) == (CONTENT, len(CONTENT))
