"""Estimates from logs whose values can be worked out directly."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kuaisim

pytestmark = pytest.mark.filterwarnings("ignore::kuaisim.core.errors.ResultWarning")

RATES = np.linspace(0.05, 0.5, 10)
SHOWN = np.arange(10, 0, -1) / 55
"""The platform prefers the worst items."""
COLUMNS = {"propensity": "p", "position": "slot", "request_id": "request"}
BEST = pd.DataFrame({"item_id": range(10), "score": range(10)})


@pytest.fixture(scope="module")
def log():
    """Slates of two independent slots. The second gets half the clicks."""
    rng, rows = np.random.default_rng(0), np.arange(24_000)
    items = rng.choice(10, len(rows), p=SHOWN)
    columns = {"user_id": rows // 40, "item_id": items, "request": rows // 2, "slot": 1 + rows % 2}
    columns |= {"p": SHOWN[items], "timestamp": 1_700_000_000 + rows % 40 // 2 * 40_000}
    return pd.DataFrame(columns).assign(
        click=lambda it: rng.random(len(it)) < RATES[items] / it["slot"]
    )


def covers(estimate, true):
    return estimate["low"] < true < estimate["high"]


def test_ips_and_snips_are_their_formulas(log):
    found = kuaisim.estimate(BEST, log, columns=COLUMNS, history="none")
    weights = (log["item_id"] == 10 - log["slot"]) / log["p"]
    assert found.estimates["ips"]["mean"] == pytest.approx((weights * log["click"]).mean())
    assert found.estimates["snips"]["mean"] == pytest.approx(
        np.average(log["click"], weights=weights)
    )
    assert found.effective_sample_size == pytest.approx(weights.sum() ** 2 / (weights**2).sum())
    assert covers(found.estimates["dr"], (RATES[9] + RATES[8] / 2) / 2)
    assert found.logged["mean"] == pytest.approx(log["click"].mean())
    assert (found.warnings, found.rows) == ([], len(log))


def test_every_form_of_one_ranking_gets_one_estimate(simulator):
    """Each user has seen some of the most popular items by their later rows."""
    rng, rows = np.random.default_rng(0), np.arange(6000)
    counts = simulator.catalogue.item_counts.double()
    items = counts.argsort(descending=True, stable=True)[:30].numpy()[rng.integers(30, size=6000)]
    log = pd.DataFrame({"user_id": rows // 10, "item_id": simulator.item_ids[items]})
    log = log.assign(timestamp=1_700_000_000 + rows, is_click=rng.random(6000) < 0.3)
    scores = counts.numpy() - 1e-6 * np.arange(len(counts))
    table = pd.DataFrame({"item_id": simulator.item_ids, "score": scores})

    def values(**given):
        return {
            kuaisim.estimate(form, log, uniform=True, **given, **more).estimates["ips"]["mean"]
            for form, more in [
                ("popular", {"simulator": simulator}),
                (kuaisim.export("popular", simulator), {}),
                (table, {}),
            ]
        }

    (skipping,), (as_it_is,) = values(), values(history="none")
    is_best = log["item_id"].isin(table.nlargest(6, "score")["item_id"])
    assert as_it_is == pytest.approx((is_best * log["is_click"]).mean() * 30 / 6)
    assert skipping != pytest.approx(as_it_is)


def test_an_item_with_a_score_of_minus_infinity_is_not_listed(log):
    masked = BEST.assign(score=BEST["score"].where(BEST["item_id"] != 9, -np.inf))
    found = (
        kuaisim.estimate(table, log, columns=COLUMNS).estimates for table in (masked, BEST[:9])
    )
    assert next(found) == next(found)


def test_random_is_uniform_over_the_logs_items_under_every_estimator(log):
    given = {"columns": COLUMNS, "idle_minutes": 30, "slots": "independent"}
    found = kuaisim.estimate("random", log.sample(frac=1, random_state=0), **given)
    assert len(found.estimates) == 8
    assert all(covers(it, 0.75 * RATES.mean()) for it in found.estimates.values())
    assert not covers(found.logged, 0.75 * RATES.mean())


def test_an_estimator_whose_conditions_are_not_met_is_refused(log):
    with pytest.raises(kuaisim.InputError, match="iips cannot be used on this log: the slots must"):
        kuaisim.estimate(BEST, log, columns=COLUMNS, slots="sequential", estimators=["iips"])
    with pytest.raises(kuaisim.InputError, match=r"name `columns\.propensity` or a `random_log`"):
        kuaisim.estimate(BEST, log, behaviours=["click"])


def test_intervals_are_clustered_by_user(log):
    def width(rows, **columns):
        found = kuaisim.estimate(
            "random", rows, columns={"propensity": "p"} | columns, behaviours=["click"]
        )
        return found.estimates["ips"]["high"] - found.estimates["ips"]["low"]

    copies = pd.concat([log[:4000]] * 4)
    assert width(copies) == pytest.approx(width(log[:4000]))
    assert width(copies, user_id=None) == pytest.approx(
        width(log[:4000], user_id=None) / 2, rel=0.01
    )


@pytest.mark.parametrize("wrong", ["0", "-0.1", "1.5", "", "NaN"])
def test_a_bad_propensity_is_named_by_its_row(log, wrong, cli):
    log[:50].astype({"p": str}).assign(p=lambda it: it["p"].mask(it.index == 6, wrong)).to_csv(
        "a.csv"
    )
    Path("a.yaml").write_text("log: a.csv\ncolumns: {propensity: p}\nbehaviours: [click]")
    code, _, error = cli("estimate", "random", "--log", "a.yaml")
    assert code == 2
    assert "a.csv, row 7 below the header: p is" in error


def test_it_warns_of_items_that_the_log_never_shows_and_of_wrong_propensities(log):
    new = pd.DataFrame({"item_id": [9, 99], "score": [2, 1]})
    assert "50% of what the policy shows" in kuaisim.estimate(new, log, columns=COLUMNS).warnings[0]
    (warning,) = kuaisim.estimate("random", log.assign(p=log["p"] / 2), columns=COLUMNS).warnings
    assert "weights average 2" in warning


def test_a_log_without_a_match_gives_no_confident_zero(log):
    found = kuaisim.estimate(
        BEST, log[log["item_id"] != 10 - log["slot"]], columns=COLUMNS, history="none"
    )
    assert found.estimates["ips"] == {"mean": 0, "low": 0, "high": 1}
    assert "snips" in found.refused
    assert "goes where the log did not" in found.warnings[0]


def test_slate_weights_that_do_not_average_one_get_a_warning(log):
    low_slates = log[log.groupby("request")["item_id"].transform("sum") < 10]
    given = {"columns": COLUMNS, "slots": "independent", "estimators": ["ips"]}
    assert (
        "for ips, and should average 1"
        in kuaisim.estimate("random", low_slates, **given).warnings[-1]
    )


def test_pdis_is_judged_by_the_later_steps_too(log):
    sessions = log.assign(session=log["request"].where(log["user_id"] >= 40, -1))
    sessions["timestamp"] = 1_700_000_000 + sessions["request"]
    given = {"columns": COLUMNS | {"session_id": "session"}, "behaviours": ["click"]}
    sessions = sessions[(sessions["slot"] == 1) & (sessions["user_id"] < 100)]
    found = kuaisim.estimate(
        BEST.assign(score=-BEST["score"]), sessions, slots="sequential", **given
    )
    assert found.effective_sample_sizes["pdis"] < 1 < 100 < found.effective_sample_size


def test_the_interval_of_dm_allows_for_its_smoothing(log):
    assert covers(kuaisim.estimate(BEST, log[:1500], columns=COLUMNS).estimates["dm"], 0.36)


def test_one_heavy_user_or_a_false_claim_of_uniformity_gets_a_warning(log):
    guest = log.assign(user_id=log["user_id"].clip(lower=500))
    found = kuaisim.estimate("random", guest, columns=COLUMNS)
    assert "effective number of users is only 1" in found.warnings[0]
    assert found.estimates["snips"]["high"] == 1
    claimed = kuaisim.estimate("random", log, uniform=True, behaviours=["click"])
    assert "do not look uniform" in claimed.warnings[0]


def test_a_saved_policy_keeps_its_candidates(simulator, tmp_path):
    pd.DataFrame({"item_id": simulator.item_ids[:60]}).to_csv(file := tmp_path / "items.csv")
    items = np.tile(np.arange(simulator.n_items), 20)
    rows = pd.DataFrame({"item_id": simulator.item_ids[items], "is_click": items < 60})
    policy = kuaisim.export("best_rate", simulator, candidates=file)
    given = {"columns": {"user_id": None, "timestamp": None}, "behaviours": ["is_click"]}
    found = kuaisim.estimate(policy, rows, uniform=True, **given)
    assert found.estimates["snips"]["mean"] == pytest.approx(1)


def last_item(requests):
    latest = requests.history.groupby(level=0)["item_id"].last()
    return [[latest.get(row, 0)] for row in range(len(requests.user_ids))]


def test_a_ranker_sees_only_the_rows_of_earlier_requests(log):
    rows = log[log["slot"] == 1]
    found = kuaisim.estimate(
        "tests.evaluation.off_policy.test_real_logs:last_item", rows, columns=COLUMNS
    )
    weights = (rows["item_id"] == rows.groupby("user_id")["item_id"].shift(fill_value=0)) / rows[
        "p"
    ]
    assert found.estimates["ips"]["mean"] == pytest.approx((weights * rows["click"]).mean())


def test_a_saved_policy_is_valued_on_the_random_log(personalised, personalised_log, tmp_path):
    personalised_log.write(tmp_path)
    policy = kuaisim.export("best_rate", personalised)
    found = kuaisim.estimate(policy, tmp_path)
    assert found.warnings == []
    assert found.estimates["snips"]["low"] > found.logged["high"]


def test_compare_weighs_the_paired_estimate_of_the_test_rows(log):
    given = {"columns": COLUMNS, "behaviours": ["click"], "settings": {"epochs": 1}}
    simulator = kuaisim.fit(log, split="last_share", **given)

    def showing(*items):
        return lambda seen: np.tile(items, (len(seen), 1))

    env = {"slate_size": 2, "repeats": "allowed", "users": 64, "refits": 0}
    result = kuaisim.compare(showing(0, 1), showing(7, 6), simulator, "listwise", **env)
    found = result.held_out.off_policy
    assert (found.source, found.rows, found.warnings) == ("propensities", 3600, [])
    assert covers(found.lift, (RATES[7] - RATES[0] + (RATES[6] - RATES[1]) / 2) / 2)
    assert result.verdict == "better"
    assert result.reasons[0].startswith("By the off-policy estimate from 3,600 real rows")


def test_a_ranker_is_told_the_time_of_the_first_row_that_is_valued(log):
    told = set()

    def ranker(requests):
        told.add(requests.now)
        return [[0, 1]] * len(requests.user_ids)

    kuaisim.estimate(ranker, log, since="2023-11-20", columns=COLUMNS)
    times = pd.to_datetime(log["timestamp"], unit="s", utc=True)
    assert told == {times[times >= "2023-11-20"].min()}


def test_since_values_only_the_later_rows(log):
    later = log[log["timestamp"] >= pd.Timestamp("2023-11-20").timestamp()]
    found = kuaisim.estimate(BEST, log, since="2023-11-20", columns=COLUMNS, history="none")
    expected = kuaisim.estimate(BEST, later, columns=COLUMNS, history="none")
    assert found.rows == len(later) < len(log)
    assert found.estimates["snips"] == pytest.approx(expected.estimates["snips"])
    for since, message in [("2030-01-01", "all are from before"), ("03/04/2023", "since: ")]:
        with pytest.raises(kuaisim.InputError, match=message):
            kuaisim.estimate(BEST, log, since=since, columns=COLUMNS)


def test_a_heuristic_gets_a_warning_on_its_simulators_training_rows(log):
    fitted = kuaisim.fit(log, columns=COLUMNS, settings={"epochs": 1})
    seen = kuaisim.estimate("best_rate", log, simulator=fitted, columns=COLUMNS)
    assert "too high. Give --since 2023-11-20" in seen.warnings[0]
    found = kuaisim.estimate(
        "best_rate", log, simulator=fitted, since="2023-11-20", columns=COLUMNS
    )
    assert found.warnings == []


def test_an_estimate_keeps_the_readers_notes_and_not_those_for_a_fit(log):
    found = kuaisim.estimate(BEST, log, columns=COLUMNS | {"user_id": None})
    assert "The log has no user ids, so each request counts as a user of its own." in found.notes
    assert not any("return model" in note for note in found.notes)


def real(*path):
    if not (file := Path(os.environ.get("KUAISIM_DATA", "absent"), *path)).exists():
        pytest.skip(f"KUAISIM_DATA does not hold {path[0]}")
    return file


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("campaign", "size", "values"),
    [
        ("all", 340, [0.002359639517, 0.002333713893, 0.002525610952]),
        ("men", 656, [0.003008626327, 0.003189423162, 0.003022194637]),
        ("women", 2, [0.007437577542, 0.002373046143, 0.002706620197]),
    ],
)
def test_the_estimates_are_those_of_open_bandit_pipeline(campaign, size, values):
    columns = {"user_id": None, "position": "position", "propensity": "propensity_score"}
    file = real("OpenBandit", "bts", campaign, f"{campaign}.csv")
    found = kuaisim.estimate("random", file, columns=columns, behaviours=["click"])
    assert [found.estimates[it]["mean"] for it in ("ips", "snips", "dr")] == pytest.approx(
        values, rel=1e-8
    )
    assert round(found.effective_sample_size) == size
    assert bool(found.warnings) == (campaign == "women")


@pytest.mark.real_data
def test_a_rankers_estimate_on_coat_is_its_direct_value():
    chosen, random = (pd.read_csv(real("Coat", f"{it}.csv")) for it in ("self_selected", "random"))
    likes = chosen.assign(like=chosen["rating"] >= 4).groupby("item_id")["like"]
    scores = ((likes.sum() + 1) / (likes.size() + 4) + 1e-9 * likes.size().index).rename("score")
    given = {"columns": {"timestamp": None}, "behaviours": {"like": "rating >= 4"}}
    found = kuaisim.estimate(
        scores.reset_index(), chosen, random_log=random, slate_size=30, history="none", **given
    )
    direct = (random["rating"][random["item_id"].isin(scores.nlargest(30).index)] >= 4).mean()
    assert found.estimates["snips"]["mean"] == pytest.approx(direct)
    assert covers(found.estimates["ips"], direct)
    assert covers(found.estimates["dr"], direct)
