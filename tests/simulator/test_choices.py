"""The simulator of a log of positives."""

import pandas as pd
import pytest
import torch

import kuaisim
from tests.simulator.shop import purchases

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
    assert "cannot show that recommending" in result.reasons[-1]


def test_taste_is_found_where_each_user_comes_on_one_day_only():
    log = purchases()
    log["timestamp"] = 1.7e9 + 86_400 * (log["user_id"] // 20)
    simulator = kuaisim.fit(log, random_rates={"purchase": 0.05}, **KEYS)
    assert simulator.report.exposure.personal
    personal = own_group_first(simulator)
    result = kuaisim.compare("popular", personal, simulator, "listwise", users=400, refits=0)
    assert (result.verdict, result.held_out.logged.lift["low"] > 0) == ("better", True)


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
