import numpy as np
import pandas as pd
import pytest
import scipy.stats

from kuaisim.core.statistics import holm, is_significant, mean_interval, point_estimate
from kuaisim.evaluation.leaderboard import Score, difference, over_seeds, standings
from kuaisim.platform.tracking.mlflow_reader import LoggedRun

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
    assert [place.significant for place in places.values()] == [False, None, True, False, True]
    assert places["leader"].gap_closed == 0.8
    expected = scipy.stats.ttest_rel([6.91, 7.89, 8.9], [7, 8, 9]).confidence_interval()
    assert places["shadow"].vs_leader["low"] == pytest.approx(expected.low)


def margin(*samples, level=0.05):
    intervals = (scipy.stats.ttest_1samp(it, 0).confidence_interval(1 - level) for it in samples)
    return np.hypot(*((it.high - it.low) / 2 for it in intervals))


def test_every_seed_counts_when_a_row_has_fewer():
    rows = {"many": scores("cf", s0=7, s1=7.5, s2=12), "few": scores("cf", s0=8, s1=8.4)}
    behind = standings("listwise", rows)[1].tiers["request"]
    expected = 8.2 - 26.5 / 3 + np.array([-1, 1]) * margin([8, 8.4], [7, 7.5, 12])
    assert (behind.vs_leader["low"], behind.vs_leader["high"]) == pytest.approx(expected)
    assert not behind.significant


def test_an_edited_rule_is_another_condition_and_an_edited_algorithm_is_not():
    def conditions(key, source):
        return LoggedRun("e", "", {}, {f"plugin_sources.{key}": source}, {}, "FINISHED").conditions

    assert conditions("leave", "a") != conditions("leave", "b")
    assert conditions("returns", "a") != conditions("returns", "b")
    assert conditions("algorithm", "a") == conditions("algorithm", "b")


def test_holm_multiplies_the_smallest_most_and_keeps_the_order():
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert holm([0.6, None, 0.01]) == pytest.approx([1, None, 0.03])


def test_p_values_are_those_of_the_paired_the_one_sample_and_the_unpaired_test():
    rows = {
        "base": scores("cf", s0=7, s1=8, s2=9),
        "paired": scores("cf", s0=7.5, s1=8.3, s2=9.6),
        "fewer": scores("cf", s0=8, s1=8.4),
        "random": scores("random", s0=0),
    }
    found = {it.label: it.tiers["request"] for it in standings("listwise", rows, "base")}
    expected = {
        "paired": scipy.stats.ttest_rel([7.5, 8.3, 9.6], [7, 8, 9]).pvalue,
        "random": scipy.stats.ttest_1samp([7, 8, 9], 0).pvalue,
    }
    assert {label: found[label].p_value for label in expected} == pytest.approx(expected)
    assert margin([8, 8.4], [7, 8, 9], level=found["fewer"].p_value) == pytest.approx(0.2)
    assert found["random"].p_holm == pytest.approx(3 * expected["random"])
    assert found["paired"].p_holm == pytest.approx(2 * expected["paired"])
    assert expected["paired"] < 0.05  # Only the correction makes it insignificant.
    assert [it.significant for it in found.values()] == [False, False, None, True]
    assert found["fewer"].vs_baseline["mean"] == pytest.approx(0.2)
    assert found["base"].vs_leader["mean"] == pytest.approx(8 - 25.4 / 3)


def test_two_single_runs_are_tested_over_users_and_equal_ones_not_at_all():
    def run(rewards):
        users = pd.DataFrame({"user_id": range(5), "requests": 1, "reward": rewards})
        return {0: Score("a", "a", {REWARD: point_estimate(users["reward"].mean())}, users)}

    ours, theirs = [3, 5, 4, 9, 2], [2, 5, 1, 7, 1]
    expected = scipy.stats.ttest_rel(ours, theirs).pvalue
    assert difference(run(ours), run(theirs), REWARD)[1] == pytest.approx(expected)
    assert difference(run(ours), run(ours), REWARD)[1] is None


def evaluated(rewards):
    """Make a run of each row of (seeds, users) rewards."""
    frames = (pd.DataFrame({"requests": 1, "reward": it}) for it in rewards)
    return {seed: Score("a", "a", {}, users) for seed, users in enumerate(frames)}


@pytest.mark.parametrize("their_seeds", [1, 3, 5])
@pytest.mark.parametrize("of_seeds", [0.001, 0.1, 1])
def test_equally_good_algorithms_rarely_differ_significantly(of_seeds, their_seeds):
    rng = np.random.default_rng(0)

    def algorithm(seeds):
        """Its seeds share their fit to the 64 users. A lone run is the algorithm's mean."""
        return evaluated(rng.normal(size=64) + of_seeds * (seeds > 1) * rng.normal(size=(seeds, 1)))

    p_values = [difference(algorithm(5), algorithm(their_seeds), REWARD)[1] for _ in range(200)]
    assert np.mean(np.array(p_values) < 0.05) < 0.08
    assert np.mean(np.array(p_values) < 0.5) > 0.35


def test_two_seeds_keep_the_level_and_a_p_value_agrees_with_its_interval():
    """The seeds' error is three times the users', where Welch's test is wrong 13% of the time."""
    rng, significant = np.random.default_rng(0), []
    for _ in range(400):
        ours = evaluated(8 * rng.normal(size=64) + 3 * 2**0.5 * rng.normal(size=(2, 1)))
        estimate, p_value = difference(ours, evaluated([np.zeros(64)]), REWARD)
        significant.append(p_value < 0.05)
        assert significant[-1] == is_significant(estimate)
    assert 0.01 < np.mean(significant) < 0.07


@pytest.mark.parametrize(("ours", "expected"), [([-1, 1], 1), ([1, 1 + 1e-9] * 50, 1e-50)])
def test_a_p_value_has_limits(ours, expected):
    theirs = evaluated([np.zeros(len(ours))])
    assert difference(evaluated([ours]), theirs, REWARD)[1] == pytest.approx(expected, abs=0)


def test_identical_seeds_are_worth_one():
    ours, theirs = np.random.default_rng(0).normal(size=(2, 30))
    expected = scipy.stats.ttest_rel(ours, theirs).pvalue
    for seeds in range(1, 8):
        found = difference(evaluated([ours] * seeds), evaluated([theirs]), REWARD)[1]
        assert found == pytest.approx(expected)


@pytest.mark.parametrize("of_seeds", [0, 0.1, 1])
def test_a_rows_own_interval_covers_its_true_mean(of_seeds):
    """All the seeds meet the same 64 users, so their spread says nothing of that sample's error."""
    rng, covered = np.random.default_rng(0), []
    for _ in range(300):
        rewards = rng.normal(size=64) + of_seeds * rng.normal(size=(3, 1))
        found = over_seeds([{REWARD: mean_interval(run)} for run in rewards])[REWARD]
        covered.append(found["low"] < 0 < found["high"])
    assert 0.92 < np.mean(covered) < 0.995


def test_a_metric_without_values_for_users_gets_no_interval_from_its_seeds():
    runs = [{"request/coverage": point_estimate(value)} for value in (10, 20)]
    assert over_seeds(runs) == {"request/coverage": point_estimate(15)}
