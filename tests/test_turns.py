"""CI's turns leave no slow test out, and each has the kinds that matter most."""

import subprocess
import sys
from pathlib import Path

import pytest

FILES = ["tests/algorithms/test_known_answers.py", "tests/test_docs.py", "tests/reporting"]


def collected(*options):
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", *FILES, *options]
    command += ["-m", "learning or integration or browser"]
    listed = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
    return {line for line in listed.splitlines() if "::" in line}


@pytest.mark.integration
def test_the_turns_cover_every_slow_test_and_share_only_the_marked_ones():
    first, second = (collected("--splits", "2", "--group", group) for group in "12")
    assert first | second == collected()
    assert first - second
    shared = " ".join(first & second)
    for kind in ("late_reward", "first_tutorial", "second_tutorial", "fidelity_page"):
        assert kind in shared
