"""`compare` in a shop whose truth is known: the question, the judge, and what a gate needs."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm
from sklearn.metrics import ndcg_score

import kuaisim
from kuaisim.evaluation import gate
from kuaisim.evaluation.evaluate import paired
from kuaisim.evaluation.simulation import simulate
from kuaisim.evaluation.verdict import Evidence, Rule, decide
from kuaisim.reporting import comparison
from tests.evaluation.shop import ITEMS, USERS, make_shop, table

pytestmark = pytest.mark.filterwarnings("ignore::kuaisim.core.errors.ResultWarning")
METRIC = "request/avg_l_reward"


@pytest.fixture(scope="module")
def shop():
    return make_shop()


def compare(shop, a, b, **options):
    return kuaisim.compare(a, b, shop.simulator, **{"users": USERS, "requests": 2} | options)


def width(estimate):
    return estimate["high"] - estimate["low"]


def test_the_default_task_assumes_no_leave_rule_unless_a_setting_is_about_leaving(shop):
    def task(**settings):
        return kuaisim.compare(
            "random", "popular", shop.simulator, users=8, refits=0, **settings
        ).task

    assert (task(), task(initial_temper=4), task(leave="probabilistic")) == (
        "listwise",
        "session",
        "session",
    )
    question = compare(shop, "random", "popular", users=8, refits=0).question
    assert "took in every item" in question
    assert question.endswith("more reward (click) than A's?")


def test_a_table_from_a_job_that_died_is_not_judged_by_its_filler(shop):
    died = table(shop.truth).head(10)
    result = compare(shop, table(-shop.rates()), died)
    assert result.lift[METRIC]["low"] > 0
    assert result.verdict == "cannot_judge"
    assert result.reasons[0].startswith("99.9% of B's slots were filled with popular items")


def test_a_ranker_of_unknown_items_or_of_repeats_is_not_judged(shop):
    unknown = pd.DataFrame({"item_id": range(1000, 1040), "score": 2.0})
    known = pd.DataFrame({"item_id": range(ITEMS), "score": shop.rates()})
    result = compare(shop, pd.concat([unknown, known]), "random", refits=0)
    assert result.verdict == "cannot_judge"
    assert result.reasons[0].startswith("80.0% of A's best items are not in the simulator")

    def stuck(observation):
        return np.tile(np.arange(6), (len(observation), 1))

    result = compare(shop, "random", stuck, requests=5, refits=0)
    assert result.verdict == "cannot_judge"
    assert result.reasons[0].startswith("80.0% of B's items are repeats")


def test_a_ranker_does_not_win_by_showing_what_users_rated_long_ago():
    rng = np.random.default_rng(0)
    rates = np.linspace(0.05, 0.7, 120)
    rated = rng.random((150, 120)).argsort(1)[:, :110]
    users, order = np.indices(rated.shape).reshape(2, -1)
    log = pd.DataFrame({"user_id": users, "item_id": rated.ravel(), "timestamp": 1.7e9 + order})
    log["click"] = rng.random(len(log)) < rates[log["item_id"]]
    simulator = kuaisim.fit(log)
    users, items = np.indices((150, 120)).reshape(2, -1)
    best = pd.DataFrame({"user_id": users, "item_id": items, "score": rates[items]})
    unrated = best.assign(score=best["score"] - (rated[users] == items[:, None]).any(1))

    def verdict(a, b):
        return kuaisim.compare(a, b, simulator, requests=1, refits=0, test_rows_unseen=True)

    result = verdict(unrated, best)
    assert result.lift[METRIC]["low"] > 0
    assert result.verdict == "cannot_judge"
    assert "hardly ever shows one twice" in result.reasons[0]
    assert verdict("random", unrated).verdict == "better"


def test_random_is_rejected_against_a_ranker_that_beats_the_simulator(shop):
    result = compare(shop, table(shop.truth), "random")
    assert result.held_out.logged.above_simulator["a"]["low"] > 0
    assert result.verdict == "worse"


def test_the_judge_learns_what_a_ranker_knows_and_the_simulator_does_not(shop):
    taste = shop.truth - shop.truth.mean(0)
    is_new = np.ones((USERS, ITEMS), bool)
    is_new[shop.log["user_id"], shop.log["item_id"]] = False

    def value(scores):
        best = np.where(is_new, scores, -9).argsort(1)[:, -12:]
        return np.take_along_axis(shop.truth, best, 1).mean()

    true_lift = value(taste) - value(shop.rates())
    result = compare(shop, table(shop.rates()), table(taste), test_rows_unseen=True)
    assert result.lift[METRIC]["high"] < 0 < true_lift
    assert result.verdict == "better"
    assert result.judged_lift["low"] < true_lift < result.judged_lift["high"]

    doubted = compare(shop, table(shop.rates()), table(taste))
    assert (doubted.verdict, "--test-rows-unseen" in doubted.reasons[0]) == ("cannot_judge", True)


def test_the_judge_finds_knowledge_that_shows_only_among_a_users_best_items():
    rng, shape = np.random.default_rng(0), (USERS, ITEMS)
    truth = np.where(rng.random(shape) < 0.1, 0.6, 0.1)
    log = pd.DataFrame(rng.integers(shape, size=(30_000, 2)), columns=["user_id", "item_id"])
    log["click"] = rng.random(len(log)) < truth[log["user_id"], log["item_id"]]
    simulator = kuaisim.fit(log, behaviours=["click"], columns={"timestamp": None})
    noisy = table(truth + rng.normal(0, 0.15, shape))
    options = {"users": USERS, "requests": 1, "rho": 0, "test_rows_unseen": True}
    result = kuaisim.compare("random", noisy, simulator, **options)
    assert result.lift[METRIC]["mean"] == pytest.approx(0, abs=0.03)
    assert result.judged_lift["mean"] == pytest.approx(0.44, abs=0.1)


def test_a_negative_weight_does_not_widen_the_judges_interval(shop):
    result = compare(shop, "popular", "best_rate", reward_weights={"click": 1, "dislike": -3})
    assert width(result.judged_lift) < 1.3 * width(result.lift[METRIC])


def test_a_ranker_that_knows_nothing_more_changes_no_lift(shop):
    noise = np.random.default_rng(1).normal(0, 0.1, (USERS, ITEMS))
    result = compare(shop, "best_rate", table(shop.rates() + noise))
    assert result.verdict == "worse"
    assert result.judged_lift["mean"] == pytest.approx(result.lift[METRIC]["mean"], abs=0.005)


def test_a_ranker_that_saw_the_test_rows_is_caught_and_one_that_did_not_is_cleared(shop):
    leaky = compare(shop, "best_rate", table(shop.memory(shop.log)))
    assert leaky.held_out.top_k.ndcg.lift["low"] > 0.5
    assert leaky.verdict == "cannot_judge"
    assert leaky.reasons[0].startswith("The scores of B predict the test rows better")

    remembered = shop.memory(shop.simulator.training_rows()) - shop.rates()
    honest = compare(shop, "best_rate", table(remembered + shop.truth - shop.truth.mean(0)))
    assert honest.lift[METRIC]["high"] < 0
    assert honest.verdict == "better"


def test_rankers_of_old_items_are_not_judged_where_the_items_turn_over():
    rng = np.random.default_rng(0)
    days = rng.integers(10, size=12_000)
    log = pd.DataFrame(
        {"user_id": rng.integers(200, size=len(days)), "click": rng.random(len(days)) < 0.2}
    )
    log["item_id"] = 40 * days + rng.integers(40, size=len(days))
    log["timestamp"] = 86_400 * (19_000 + days) + rng.integers(86_400, size=len(days))
    news = kuaisim.fit(log, behaviours=["click"])
    newest = pd.DataFrame({"item_id": range(400), "score": range(400)})
    for settings in ({}, {"candidates": {"last_days": 9}}):
        result = kuaisim.compare(
            "popular", newest, news, users=64, requests=1, refits=0, **settings
        )
        assert result.verdict == "cannot_judge"
        assert result.reasons[0].startswith("The log's items have turned over")
        assert "100.0% of A's items are such old ones" in result.reasons[0]
    assert kuaisim.compare(newest, newest, news, users=64, requests=1, refits=0).verdict == "tie"


def test_a_verdict_against_ndcg_says_why():
    """Users choose the famous films, and like the obscure ones more when they do watch them."""
    rng = np.random.default_rng(0)
    fame = 1 / np.arange(5, 105)
    films = rng.choice(100, 12_000, p=fame / fame.sum())
    log = pd.DataFrame({"user_id": rng.integers(800, size=len(films)), "item_id": films})
    log["like"] = rng.random(len(films)) < 0.4 + 0.005 * films
    simulator = kuaisim.fit(log, behaviours=["like"], columns={"timestamp": None})
    result = kuaisim.compare("popular", "best_rate", simulator, users=800, requests=1)
    ndcg = result.held_out.top_k.ndcg
    assert (result.verdict, ndcg.b["mean"] < ndcg.a["mean"] / 2) == ("better", True)
    (reason,) = (text for text in result.reasons if text.startswith("NDCG@6"))
    assert "favours A" in reason
    assert "the response to an item once it is met" in reason


def test_recall_and_ndcg_are_those_of_new_items_on_the_test_rows(shop):
    scores = np.random.default_rng(0).random((USERS, ITEMS)) + 3 * shop.truth
    found = compare(shop, "random", table(scores), users=8, refits=0).held_out.top_k
    past, test = shop.simulator.training_rows(), shop.simulator.test_rows()
    test = test.drop_duplicates(["user_id", "item_id"])
    relevant = np.zeros((USERS, ITEMS))
    relevant[test["user_id"], test["item_id"]] = test["click"]
    relevant[past["user_id"], past["item_id"]] = 0
    scores[past["user_id"], past["item_id"]] = -1
    scores, relevant = (values[relevant.any(1)] for values in (scores, relevant))
    hits = np.take_along_axis(relevant, scores.argsort(1)[:, -6:], 1).sum(1)
    assert (found.k, found.users) == (6, len(relevant))
    assert found.ndcg.b["mean"] == pytest.approx(ndcg_score(relevant, scores, k=6))
    assert found.recall.b["mean"] == pytest.approx((hits / relevant.sum(1)).mean())


def test_several_challengers_have_the_lifts_of_one_with_wider_intervals(shop):
    alone = compare(shop, "popular", "best_rate")
    first, second, third = compare(shop, "popular", ["best_rate", "popular", "random"])
    assert (first.lift, first.judged_lift["mean"]) == (alone.lift, alone.judged_lift["mean"])
    wider = norm.ppf(1 - 0.025 / 3) / norm.ppf(0.975)
    assert width(first.judged_lift) == pytest.approx(wider * width(alone.judged_lift))
    assert (first.verdict, second.verdict, second.sample_size) == ("better", "tie", None)
    assert third.b == compare(shop, "popular", "random").b


def test_a_gain_must_be_worth_having(shop):
    small, large = (compare(shop, "popular", "best_rate", min_lift=each) for each in ("10%", 0.5))
    assert small.min_lift == pytest.approx(0.1 * small.a[METRIC]["mean"])
    assert (small.verdict, small.probability_better > 0.99) == ("better", True)
    assert (large.verdict, large.probability_better < 0.01) == ("tie", True)


def test_a_guardrail_blocks_a_winner(shop):
    def verdict(**guards):
        result = compare(shop, table(-shop.rates()), "best_rate", guards=guards, metrics="gini")
        return result.verdict, result.guards[0].status, result.guards[0]

    *found, guard = verdict(dislike="400%")
    assert (found, guard.metric) == (["better", "passed"], "behaviour/dislike_rate")
    assert verdict(dislike=guard.lift["mean"])[:2] == ("cannot_judge", "uncertain")
    assert verdict(dislike=0)[:2] == ("worse", "failed")
    assert verdict(gini="+0.5")[:2] == ("better", "passed")


def test_segments_divide_the_users_and_the_lift(shop):
    result = compare(shop, "popular", "best_rate", segments="plan")
    for feature, values in (
        ("activity", ["new", "regular", "heavy"]),
        ("plan", ["<b>paid", "free"]),
    ):
        segments = [each for each in result.segments if each.feature == feature]
        assert [each.value for each in segments] == values
        assert sum(each.users for each in segments) == USERS
        mean = sum(each.users * each.lift["mean"] for each in segments) / USERS
        assert mean == pytest.approx(result.judged_lift["mean"])


def test_the_sample_size_gives_its_power_to_a_test_with_visits_as_long_as_the_logs(shop, tmp_path):
    noisy = table(shop.rates() + np.random.default_rng(1).normal(0, 0.1, (USERS, ITEMS)))
    shop.simulator.save(tmp_path / "sim")
    result = kuaisim.compare(noisy, "best_rate", tmp_path / "sim", users=8 * USERS, requests=2)
    visits = shop.log.groupby(["user_id", shop.log["timestamp"] // 86_400]).size()
    assert result.items_per_visit == pytest.approx(visits.mean())
    assert f"of {visits.mean():.1f} items" in comparison.page("old", {"new": result})
    size, items = result.sample_size, round(result.items_per_visit)
    assert items < 8
    rng, means, variances = np.random.default_rng(0), [], []
    for policy in paired(
        ["best_rate", noisy], shop.simulator, "listwise", {"users": USERS, "seed": 0}
    )[0]:
        played = simulate(policy, shop.simulator, "listwise", result.conditions, refits=0)
        clicks = played.rollout.feedback[..., 0].transpose(0, 1).flatten(1).numpy()
        seen = [rng.permuted(clicks, axis=1)[:, :items].mean(1) for _ in range(10)]
        arms = rng.choice(np.concatenate(seen), (2000, size))
        means.append(arms.mean(1))
        variances.append(arms.var(1, ddof=1) / size)
    power = (np.abs(means[1] - means[0]) > 1.96 * np.sqrt(sum(variances))).mean()
    assert power == pytest.approx(0.8, abs=0.08)


@pytest.mark.parametrize("task", ["listwise", "retention"])
def test_a_leak_is_pointed_out_even_if_it_does_not_change_the_verdict(shop, task):
    leaky = table(shop.rates() + 0.1 * shop.memory(shop.log))
    result = compare_on(task, shop, "random", leaky)
    assert result.suspects == ["B"]
    assert task == "retention" or result.verdict == "better"
    assert result.warnings[0] in result.reasons
    assert "Caution: new may have been trained" in comparison.page("old", {"new": result})
    assert not compare_on(task, shop, "random", table(shop.rates())).suspects


def compare_on(task, shop, a, b):
    return kuaisim.compare(a, b, shop.simulator, task, users=64, refits=0)


def test_the_page_explains_its_terms_and_warns_only_of_what_matters(shop):
    scores = pd.DataFrame({"item_id": range(ITEMS + 1), "score": [*shop.rates(), 0]})
    options = {"guards": {"Dislike": "400%"}, "segments": "Plan"}
    result = compare(shop, table(-shop.rates()), scores, **options)
    assert ("are not used" in result.notes[0], result.warnings) == (True, [])
    assert result.segments[-1].feature == "plan"
    page = comparison.page("old", {"new": result})
    for words in (
        "reward (click) per item shown",
        "worse, within its guardrail",
        "intra-list diversity",
        "interval is usually wider",
        "the same position and context",
        "are not used",
    ):
        assert words in page


def test_an_amount_is_guarded_by_its_name(shop):
    metrics = ["amount/revenue_per_item", "amount/revenue_per_session"]
    limits = {"Revenue": gate.Limit.parse("2%", "guard")}
    assert gate.guarded_metrics(limits, metrics, shop.simulator)[0][0] == metrics[0]


def test_rounding_errors_are_no_lift():
    noise = {"mean": 2e-14, "low": -4e-13, "high": 4.4e-13}
    reasons = decide(Evidence(METRIC, 0.2, noise), Rule()).reasons
    assert reasons[0].endswith("is +0.0000 ± 0.0000.")


def test_a_table_with_the_logs_own_names_is_told_what_to_rename(shop):
    with pytest.raises(kuaisim.InputError, match=r"columns are sku, score\. Rename"):
        compare(shop, "random", pd.DataFrame({"SKU": [1], "score": [1]}))


def test_a_service_is_asked_for_no_more_than_is_needed(shop):
    rates, asked = shop.rates() + 1e-9 * np.arange(ITEMS), []

    def rank(requests):
        asked.append((len(requests.user_ids), requests.slate_size))
        allowed = requests.candidates or [requests.item_ids] * len(requests.user_ids)
        return [ids[np.argsort(-rates[ids])][: requests.slate_size] for ids in allowed]

    result = compare(shop, "popular", rank)
    assert result.held_out.logged.listed["b"] == 1
    assert result.judged_lift == compare(shop, "popular", table(rates)).judged_lift
    # Two requests, one of them again for a longer list, and three questions for the checks.
    assert sum(users for users, _ in asked) <= 6 * USERS
    assert max(length for _, length in asked) < 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_lift": "a lot"}, "neither a number nor a percentage"),
        ({"min_lift": float("nan")}, "neither a number nor a percentage"),
        ({"min_lift": -0.1}, "cannot be negative"),
        ({"min_lift": 2}, "Did you mean 2%"),
        ({"guards": {"ild": 30}}, "Did you mean 30%"),
        ({"guards": {"dislikes": 1}}, "unknown metric to guard"),
        ({"guards": {"dislike": "-5%"}}, "it is a rise in behaviour/dislike_rate that does harm"),
        ({"guards": {"gini": "5%"}, "metrics": "gini"}, "Write the limit with a sign"),
        ({"segments": ["plans"]}, "unknown user feature"),
    ],
)
def test_bad_options_are_refused(shop, options, message):
    with pytest.raises(kuaisim.InputError, match=message):
        compare(shop, "random", "popular", users=8, refits=0, **options)


def test_the_command_gates_on_a_verdict(shop, cli):
    shop.simulator.save("sim")
    table(-shop.rates()).to_parquet("v=2.parquet")
    given = "--simulator", "sim", "--users", 200, "--json", "--fail-on", "worse", "--fail-on", "tie"
    code, out, _ = cli(
        "compare", "popular", "best_rate", "requests=1", *given, "--guard", "ild=50%"
    )
    document = json.loads(out)
    assert (code, document["verdict"], document["env"]["requests"]) == (0, "better", 1)
    assert {"probability_better", "sample_size", "segments", "guards"} <= document.keys()

    code, out, _ = cli("compare", "popular", "best_rate", "v=2.parquet", "env.requests=1", *given)
    found = [(each["policies"]["b"], each["verdict"]) for each in json.loads(out)["challengers"]]
    assert (code, found) == (3, [("best_rate", "better"), ("v=2.parquet", "worse")])

    for bad in (("--fail-on", "bad"), ("--guard", "ild"), ("--out", "page.txt")):
        assert cli("compare", "popular", "random", "--simulator", "sim", *bad)[0] == 2
    assert cli("compare", "popular", "env.rho=0", "--simulator", "sim")[0] == 2


def test_the_page_leads_with_the_decision_and_needs_no_network(shop, cli, browser):
    shop.simulator.save("sim")
    table(shop.rates()).to_parquet("<u>new.parquet")
    options = (
        "--simulator",
        "sim",
        "--segment",
        "plan",
        "--guard",
        "dislike=400%",
        "--min-lift",
        "2%",
    )
    assert cli("compare", "popular", "<u>new.parquet", *options, "--out", "page.html")[0] == 0

    page, requests, errors = browser.new_page(viewport={"width": 1280, "height": 720}), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(Path("page.html").resolve().as_uri())
    assert (len(requests), errors) == (1, [])
    assert page.inner_text("h1") == "Does <u>new.parquet deserve an A/B test?"
    assert page.inner_text(".decision b") == "Run the A/B test"
    assert "users in each arm" in page.inner_text(".decision")
    chart = page.locator(".charts").bounding_box()
    assert chart["y"] + chart["height"] < 720
    assert page.locator(".charts .scatterlayer .trace").count() == 5
    headings = page.locator("h2").all_inner_texts()
    assert headings[:3] == ["Why", "Guardrails and other metrics", "Segments"]
    assert headings[-2:] == ["Example slates", "Assumptions"]
    assert "plan is <b>paid" in page.inner_text("body")
    assert "<i>Lamp number" in page.locator("table.text").first.inner_text()
    assert page.locator("u, td b, td i").count() == 0
