"""The figures that the docs give for KuaiRand-Pure, 25 April to 8 May."""

import os
from pathlib import Path

import pytest
import torch

import kuaisim
from kuaisim.data.load import read_log
from kuaisim.data.prepare import prepare
from kuaisim.data.summary import summarise
from kuaisim.simulator.fit import FitConfig, fit_dataset
from tests.helpers import generator, kuaisim_json, scramble_test_days

pytestmark = [
    pytest.mark.real_data,
    pytest.mark.skipif(not os.environ.get("KUAISIM_DATA"), reason="KUAISIM_DATA is not set"),
]


@pytest.fixture(scope="module")
def log():
    log = read_log(Path(os.environ["KUAISIM_DATA"]) / "KuaiRand-Pure")
    if len(log.rows) != 228_329:
        pytest.skip("these figures are of the standard log from 25 April to 8 May")
    return log


@pytest.fixture(scope="module")
def real(log):
    return fit_dataset(prepare(log))


@pytest.mark.parametrize(
    ("least", "counts"),
    [(1, (228_329, 25_156, 6_361)), (5, (200_825, 15_989, 4_151)), (10, (134_062, 7_678, 2_576))],
)
def test_the_filters_counts(log, least, counts):
    summary = summarise(log, prepare(log, least))
    assert (summary["rows"], summary["users"], summary["items"]) == counts


def test_sessions_rates_and_gaps(log):
    summary = summarise(log, prepare(log))
    assert (summary["sessions"], summary["duplicate_rows"]) == (99_908, 5_460)
    rates = [0.4403, 0.3076, 0.0172, 0.0026, 0.0008, 0.0013, 0.0009]
    assert [round(rate, 4) for rate in summary["rates"].values()] == rates
    assert [round(summary["return_gaps"][days], 3) for days in "123"] == [0.596, 0.199, 0.094]
    with pytest.raises(kuaisim.InputError, match="no rows"):
        prepare(log, 20)


@pytest.mark.parametrize(
    ("name", "two_means", "tolerance"),
    [("is_click", 0.720, 0.05), ("long_view", 0.719, 0.08), ("is_like", 0.845, 0.25)],
)
def test_it_beats_two_means_and_is_calibrated(real, name, two_means, tolerance):
    report = real.fit_report
    assert report["rows"] == {"train": 151_388, "valid": 23_698, "test": 25_739}
    assert report["two_means_auc"][name] == pytest.approx(two_means, abs=0.003)
    assert report["auc"][name] > max(two_means, report["two_means_auc"][name])
    assert report["simulated_rate"][name] == pytest.approx(
        report["logged_rate"][name], rel=tolerance
    )
    assert report["simulated_given"]["long_view"]["is_click"] > 0.98


def test_the_context_raises_the_auc_and_random_items_get_their_real_rates(real):
    assert real.fit_report["auc"]["is_click"] >= 0.745
    assert real.fit_report["user_auc"]["is_click"] >= 0.586
    assert not real.report.responses.taste.is_personal
    assert real.fit_report["exposure"]["auc"] > 0.77
    metrics = kuaisim.evaluate("random", real, "session", rho=0).metrics
    rates = [metrics[f"behaviour/{name}_rate"]["mean"] for name in ("is_click", "long_view")]
    assert rates == pytest.approx([0.176, 0.085], rel=0.1)


def test_on_coat_the_correction_ranks_random_ratings_better():
    folder = Path(os.environ["KUAISIM_DATA"]) / "Coat"
    if not folder.exists():
        pytest.skip("Coat is not in KUAISIM_DATA")
    report = kuaisim.fit(
        folder / "self_selected.csv",
        columns={"timestamp": None},
        behaviours={"like": "rating >= 4"},
        user_features=folder / "users.csv",
        item_features=folder / "items.csv",
        random_log=folder / "random.csv",
        min_interactions=1,
    ).fit_report
    held_out = report["unbiased"]
    assert (held_out["rows"], report["correction"]["rows"]) == (145 * 16, 145 * 16)
    assert held_out["user_auc"]["like"] > held_out["uncorrected_user_auc"]["like"]
    assert held_out["log_loss"]["like"] < held_out["uncorrected_log_loss"]["like"]


def test_scrambled_test_labels_cannot_be_predicted(log):
    auc = fit_dataset(scramble_test_days(prepare(log))).fit_report["auc"]
    assert [auc["is_click"], auc["long_view"]] == pytest.approx([0.5, 0.5], abs=0.01)
    assert auc["is_like"] == pytest.approx(0.5, abs=0.04)


@pytest.fixture(scope="module")
def recurrent(log):
    return fit_dataset(prepare(log), FitConfig(model="recurrent"))


def test_both_models_find_that_a_repeat_gets_the_response_that_it_got_before(real, recurrent):
    """Such rows have click rates of .21 and .93, and new items of .44."""
    for repeats in (real.repeat_model, recurrent.repeat_model):
        assert repeats.after_no_response.shifts["is_click"] < -0.3
        assert repeats.after_response.shifts["is_click"] > 1.5


def test_recurrent_users_stay_themselves_in_the_env_at_every_request(recurrent):
    env = kuaisim.make("session", recurrent, users=2048, rho=0, initial_temper=1000)
    env.reset()
    items, randomness = recurrent.histories.items, generator()
    probes = items[torch.randint(len(items), (200,), generator=randomness)].expand(2048, -1)

    def propensities():
        return recurrent.model.probabilities(env.cohort.state, probes, 1).mean((1, 2))

    start = propensities()
    for _ in range(30):
        env.step(items[torch.randint(len(items), (2048, 6), generator=randomness)])
        now = propensities()
        assert now.mean().item() == pytest.approx(start.mean().item(), rel=0.15)
        assert torch.corrcoef(torch.stack([start, now]))[0, 1] > 0.8


def test_good_items_do_not_make_a_recurrent_user_keener_than_bad_ones_do(recurrent):
    order = recurrent.catalogue.item_rates[:, 0].argsort()

    def propensity_after(items):
        env = kuaisim.make("session", recurrent, users=512, rho=0, initial_temper=1000)
        env.reset()
        for slate in items.view(-1, 6):
            env.step(slate.expand(512, -1))
        return recurrent.model.probabilities(env.cohort.state, None, 1).mean().item()

    assert propensity_after(order[-90:]) == pytest.approx(propensity_after(order[:90]), abs=0.03)


def test_the_return_model_agrees_with_held_out_users(real):
    report = real.fit_report["returns"]
    assert report["log_likelihood"] > report["constant_log_likelihood"]
    assert report["total_variation"] < 0.03


def test_the_shipped_experiment_trains_a2c_past_best_rate_and_near_best_fixed(real, tmp_path):
    real.save(tmp_path / "sim")
    file = Path(__file__).parents[1] / "experiments/session.yaml"
    runs = kuaisim_json(
        "run",
        file,
        "simulator=sim",
        "seeds=[0]",
        "algorithms={a2c: , best_rate: , best_fixed: }",
        "evaluation.every=1e6",
        cwd=tmp_path,
    )["runs"]
    a2c = next(run for run in runs if run["algorithm"] == "a2c")
    assert a2c["lift"]["best_rate"]["session/total_reward"]["low"] > 0.4
    # That ranking is searched for with the simulator's own probabilities.
    assert a2c["lift"]["best_fixed"]["session/total_reward"]["low"] > -0.15
    again = kuaisim_json(
        "evaluate", a2c["policy"], "--simulator", "sim", "--task", "session", cwd=tmp_path
    )
    assert again["metrics"] == a2c["metrics"]


def test_under_the_paper_preset_ddpg_and_td3_come_within_a_tenth_of_the_published(log, tmp_path):
    fit_dataset(prepare(log), FitConfig(preset="paper")).save(tmp_path / "sim")
    file = Path(__file__).parents[1] / "experiments/session.yaml"
    changes = "simulator=sim", "seeds=[0]", "user_steps=500000", "algorithms={ddpg: , td3: }"
    rows = kuaisim_json("run", file, *changes, cwd=tmp_path)["leaderboard"]
    names = "session/depth", "session/avg_reward", "session/total_reward"
    means = {row["label"]: [row["metrics"][name]["mean"] for name in names] for row in rows}
    for learner in ("ddpg", "td3"):
        assert means[learner] == pytest.approx([14.89, 0.6841, 10.0873], rel=0.1)
    assert 0.5 < means["random"][1] < 0.56


def test_watch_time_has_the_logs_distribution(real):
    logged, simulated = real.fit_report["amounts"]["watch_seconds"].values()
    assert simulated["mean"] == pytest.approx(logged["mean"], rel=0.05)
    assert simulated == pytest.approx(logged, rel=0.15)


def test_online_retail_is_read_as_inspect_suggests_and_has_personal_taste(tmp_path):
    file = Path(os.environ["KUAISIM_DATA"]) / "OnlineRetail/online_retail.csv.gz"
    (tmp_path / "log.yaml").write_text(kuaisim_json("inspect", file)["suggested_description"])
    simulator = kuaisim.fit(tmp_path / "log.yaml")
    assert (len(simulator.histories), simulator.amounts) == (396_325, ("revenue",))
    choices = simulator.fit_report["choices"]
    assert choices["precision"] > 1.1 * choices["popularity_precision"]
