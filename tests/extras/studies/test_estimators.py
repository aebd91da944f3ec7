import json
from pathlib import Path

import pytest

from kuaisim.extras.studies.estimators.measurement import Condition, measure


def test_more_data_gives_smaller_errors_and_slot_weights_beat_slate_weights(truth):
    small, large = (
        measure(Condition(episodes, 1, 3, 10, 1, 0, 3, 10_000, 0), truth)["scores"]
        for episodes in (200, 6000)
    )
    assert large["iips"]["relative_error"] < small["iips"]["relative_error"] / 2
    assert large["iips"]["relative_error"] < large["ips"]["relative_error"] / 2
    assert large["iips"]["rank_correlation"] > 0.6
    assert large["pdis"] == pytest.approx(large["ips"])


@pytest.mark.integration
def test_the_study_writes_one_page(shared_ray, cli, simulator_folder):
    small = (
        "episodes=[100,200]",
        "epsilons=[1]",
        "slate_sizes=[2]",
        "repeats=2",
        "true_episodes=500",
    )
    code, out, error = cli("study", "estimators", "--simulator", simulator_folder, *small, "--json")
    assert code == 0, error
    found = json.loads(out)
    assert [condition["episodes"] for condition in found["conditions"]] == [100, 200]
    assert (
        f"{found['conditions'][0]['scores']['dr']['regret']:.4f}" in Path(found["page"]).read_text()
    )
