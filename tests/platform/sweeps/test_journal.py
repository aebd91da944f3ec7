import json
from dataclasses import asdict

import pytest

from kuaisim.core.paths import Location
from kuaisim.platform.sweeps.journal import Journal, SweepTrial


@pytest.mark.parametrize(
    ("error", "diverged"), [("FloatingPointError: reworded", True), ("KeyError: 'diverged'", False)]
)
def test_divergence_is_a_field_whatever_the_message_is(tmp_path, error, diverged):
    file = Location.of(tmp_path / "journal.json")
    journal = Journal(3.0, [SweepTrial("cf", 1, {"lr": 1}, error=error, diverged=diverged)])
    journal.write(file)
    assert Journal.read(file) == journal


def test_a_journal_of_version_1_has_only_the_message_to_tell_divergence(tmp_path):
    errors = ["FloatingPointError: training diverged: loss is nan.", "MemoryError", None]
    trials = [asdict(SweepTrial("cf", 1, {}, error=error)) for error in errors]
    for trial in trials:
        del trial["diverged"]
    file = tmp_path / "journal.json"
    file.write_text(
        json.dumps({"format": "kuaisim-sweep", "version": 1, "seconds": 3, "trials": trials})
    )
    journal = Journal.read(Location.of(file))
    assert [trial.diverged for trial in journal.trials] == [True, False, False]
