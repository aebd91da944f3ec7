import pandas as pd
import pytest
import scipy.stats

from kuaisim.envs.intervals import point_estimate
from kuaisim.evaluation.leaderboard import Score
from kuaisim.platform.tracking.mlflow_reader import LoggedRun
from kuaisim.reporting.standings import standings

REWARD = "request/avg_l_reward"


def scores(algorithm, **by_seed):
    def score(mean):
        users = pd.DataFrame({"user_id": [0, 1], "requests": 1, "reward": [mean - 1, mean + 1]})
        return Score(algorithm, algorithm, {REWARD: point_estimate(mean)}, users)

    return {int(seed[1:]): score(mean) for seed, mean in by_seed.items()}


def test_differences_are_from_the_best_row_but_the_oracle_and_paired_by_seed():
    rows = {
        "myopic_oracle": scores("myopic_oracle", s0=10),
        "random": scores("random", s0=0),
        "leader": scores("cf", s0=7, s1=8, s2=9),
        "shadow": scores("cf", s2=8.9, s0=6.91, s1=7.89),
        "erratic": scores("cf", s0=9, s1=7, s2=6),
    }
    places = {row.label: row.tiers["request"] for row in standings("listwise", rows)}
    assert list(places) == ["myopic_oracle", "leader", "shadow", "erratic", "random"]
    assert [place.real for place in places.values()] == [False, None, True, False, True]
    assert places["leader"].gap_closed == 0.8
    expected = scipy.stats.ttest_rel([6.91, 7.89, 8.9], [7, 8, 9]).confidence_interval()
    assert places["shadow"].vs_leader["low"] == pytest.approx(expected.low)


def test_every_seed_counts_when_a_row_has_fewer():
    rows = {"many": scores("cf", s0=7, s1=7.5, s2=12), "few": scores("cf", s0=8, s1=8.4)}
    behind = standings("listwise", rows)[1].tiers["request"]
    expected = scipy.stats.ttest_ind([8, 8.4], [7, 7.5, 12], equal_var=False).confidence_interval()
    assert (behind.vs_leader["low"], behind.vs_leader["high"]) == pytest.approx(expected)
    assert not behind.real


def test_an_edited_rule_is_another_condition_and_an_edited_algorithm_is_not():
    def conditions(key, source):
        return LoggedRun("e", "", {}, {f"plugin_sources.{key}": source}, {}, "FINISHED").conditions

    assert conditions("leave", "a") != conditions("leave", "b")
    assert conditions("returns", "a") != conditions("returns", "b")
    assert conditions("algorithm", "a") == conditions("algorithm", "b")
