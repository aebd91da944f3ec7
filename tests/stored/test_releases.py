"""What each release stored opens whole in this one."""

import json
import tarfile
from pathlib import Path

import pytest

from tests.helpers import kuaisim_json
from tests.stored.answers import SWEEP, answers_of, sweep_answers
from tests.stored.interface import interface

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def expected(request, tmp_path):
    with tarfile.open(request.param) as tar:
        tar.extractall(tmp_path, filter="data")
    return json.loads((tmp_path / "answers.json").read_text())


def test_simulators_and_policies_answer_as_they_did(expected, tmp_path):
    found = answers_of(tmp_path)
    assert found["policies"] == expected["policies"]
    for name, probabilities in expected["simulators"].items():
        assert found["simulators"][name] == pytest.approx(probabilities, abs=1e-5), name


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
def test_every_public_name_and_flag_is_still_there(archive):
    released = archive.with_name(archive.name.replace("tar.xz", "txt")).read_text().splitlines()
    assert set(released) - set(interface()) == set()


@pytest.mark.integration
def test_a_finished_sweep_is_read_and_not_done_again(expected, tmp_path):
    def results():
        return {path: path.read_bytes() for path in tmp_path.glob("runs/*/trials/*/result.json")}

    before = results()
    assert sweep_answers(kuaisim_json(*SWEEP, cwd=tmp_path)) == expected["sweep"]
    assert results() == before
