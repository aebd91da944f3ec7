"""The simulator of a log of positives."""

import pandas as pd
import pytest
import torch

import kuaisim
from kuaisim.simulator.fit import refit
from kuaisim.simulator.models.choice import ChoiceModel
from tests.helpers import assert_reward_agrees
from tests.simulator.shop import purchases, reads

pytestmark = pytest.mark.filterwarnings("ignore::kuaisim.core.errors.ResultWarning")
KEYS = {"rows": "positives", "primary": "purchase", "amounts": {"revenue": "paid"}}


@pytest.fixture(scope="module")
def choices():
    return kuaisim.fit(purchases(), random_rates={"purchase": 0.05}, **KEYS)


def test_random_items_get_the_stated_rate_and_a_users_own_get_more(choices, tmp_path):
    choices.save(tmp_path)
    rng = torch.Generator().manual_seed(0)
    settings = {"users": 2000, "repeats": "allowed", "trajectories": True}
    rows = kuaisim.evaluate(
        lambda observation: torch.randint(400, (len(observation), 6), generator=rng),
        tmp_path,
        "listwise",
        **settings,
    ).trajectories
    is_own = rows["user_id"] % 4 == rows["item_id"] % 4
    assert rows["purchase"].mean() == pytest.approx(0.05, rel=0.1)
    assert rows["purchase"][is_own].mean() > 4 * rows["purchase"][~is_own].mean()
    assert rows["revenue"].sum() / rows["purchase"].sum() == pytest.approx(6, rel=0.05)


@pytest.mark.parametrize("weights", [None, {"revenue": 1}])
def test_reward_is_the_envs_mean(choices, weights):
    assert_reward_agrees(choices, reward_weights=weights)


def own_group_first(simulator):
    pairs = pd.MultiIndex.from_product([simulator.user_ids, simulator.item_ids]).to_frame(
        False, ["user_id", "item_id"]
    )
    return pairs.assign(score=(pairs["user_id"] % 4 == pairs["item_id"] % 4) * 1.0)


@pytest.mark.parametrize("reward", ["purchase", "revenue"])
def test_compare_finds_the_personal_ranker_better(choices, reward):
    scores = own_group_first(choices)
    settings = {"users": 400, "refits": 2, "reward_weights": {reward: 1}}
    result = kuaisim.compare("popular", scores, choices, "listwise", **settings)
    assert (result.verdict, result.held_out.logged.lift["low"] > 0) == ("better", True)
    assert any("cannot show that recommending" in reason for reason in result.reasons)
    assert result.suspects == ["B"]  # It knows the truth, which the log cannot tell from a leak.


def test_taste_is_found_where_each_user_comes_on_one_day_only():
    log = purchases()
    log["timestamp"] = 1.7e9 + 86_400 * (log["user_id"] // 20)
    simulator = kuaisim.fit(log, random_rates={"purchase": 0.05}, **KEYS)
    assert simulator.report.exposure.personal
    personal = own_group_first(simulator)
    result = kuaisim.compare("popular", personal, simulator, "listwise", users=400, refits=0)
    assert (result.verdict, result.held_out.logged.lift["low"] > 0) == ("better", True)


def mean_rates(simulator):
    return simulator.model.probabilities(simulator.start_states, None, 1).mean((0, 2))


def fit_news(log):
    return kuaisim.fit(log, rows="positives", primary="read", min_interactions=1)


@pytest.mark.parametrize(("days", "hours_before"), [(10, 48), (2, 24)])
def test_what_is_trending_at_the_end_beats_what_was_trending_before(days, hours_before):
    log = reads(days + 1)
    end = 86_400 * (20_000 + days)
    news, next_day = fit_news(log[log["timestamp"] < end]), log[log["timestamp"] >= end]

    def trending(moment):
        counts = log[log["timestamp"].between(moment - 6 * 3600, moment, "left")].value_counts(
            "item_id"
        )
        return counts.head(6).index

    latest, earlier = trending(end), trending(end - 3600 * hours_before)
    assert next_day["item_id"].isin(latest).sum() > 5 * next_day["item_id"].isin(earlier).sum()
    for simulator in (news, refit(news, 0)):
        rates = pd.Series(mean_rates(simulator), simulator.item_ids)
        assert rates[latest].mean() > 5 * rates[earlier].mean()


@pytest.mark.parametrize(("baseline", "is_warned"), [("best_rate", False), ("best_fixed", True)])
def test_an_estimate_on_the_test_days_doubts_a_policy_made_from_the_saved_model(
    choices, baseline, is_warned, tmp_path
):
    shown = choices.test_rows()[["user_id", "item_id", "timestamp"]]
    shown.assign(purchase=shown.index % 2).to_csv(tmp_path / "log.csv", index=False)
    found = kuaisim.estimate(baseline, tmp_path / "log.csv", simulator=choices, uniform=True)
    assert any("this log seems to hold" in text for text in found.warnings) == is_warned


def test_popularity_that_never_changes_is_learned_from_the_whole_log(choices):
    assert choices.model.trend[0] >= 10


def test_the_checks_of_choices_know_nothing_of_the_test_rows():
    log = reads(6, users=200)
    # The articles of the last day, which is the test day, change places.
    swapped = log["item_id"].where(log["item_id"] < 24 * 5, 24 * 11 - 1 - log["item_id"])
    plain, other = fit_news(log), fit_news(log.assign(item_id=swapped))
    assert not mean_rates(plain).allclose(mean_rates(other), rtol=0.1)
    earlier = plain.before_test()
    assert mean_rates(earlier).equal(mean_rates(other.before_test()))

    is_new = torch.tensor(earlier.item_ids >= 24 * 5)
    assert earlier.model.log_shares[is_new].max() <= earlier.model.log_shares[~is_new].min()
    assert earlier.catalogue.item_ages[is_new].min() > 5
    assert "stands at the log's end" in plain.report.stale_item_notes()[0]


def test_a_choice_model_of_release_0_2_0_responds_as_it_did(choices):
    stored = dict(choices.model.state_dict())
    stored["svd_outputs"] = stored["svd_inputs"] * stored.pop("svd_scales")[:, None]
    del stored["trend"]
    model = ChoiceModel(choices.catalogue, choices.model.settings, "calibrated")
    model.load_state_dict(stored)
    state = choices.start_states
    excess = (state["means"] @ stored["svd_outputs"].T).relu().log1p()
    torch.testing.assert_close(model.eval().scores(state, None)[..., 1], excess, atol=1e-4, rtol=0)


def test_the_report_says_what_such_a_log_cannot_show(cli, tmp_path):
    purchases(users=100).to_csv(tmp_path / "log.csv", index=False)
    (tmp_path / "log.yaml").write_text("log: log.csv\nrows: positives")
    code, out, _ = cli("fit", "log.yaml", "--out", "simulator")
    assert code == 0
    for text in (out, (tmp_path / "simulator/fidelity.html").read_text()):
        assert "cannot show what users saw and passed over" in text
        assert "0.01, which is assumed" in text


def test_another_model_is_refused():
    with pytest.raises(kuaisim.InputError, match="fitted by the choice model"):
        kuaisim.fit(purchases(users=100), model="transformer", min_interactions=1, **KEYS)
