from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

import kuaisim
from kuaisim.algorithms.cf import CF
from kuaisim.algorithms.ddpg import DDPG
from kuaisim.core.errors import ResultWarning
from kuaisim.evaluation.gate import Guard
from kuaisim.evaluation.held_out import HeldOut, RowCheck
from kuaisim.evaluation.off_policy.paired_estimate import PairedEstimate
from kuaisim.evaluation.row_scores import Pairs, policy_scores
from kuaisim.evaluation.verdict import Evidence, Rule, decide, with_guards
from kuaisim.policies.saved import SavedPolicy
from kuaisim.simulator.correction import split_randomised
from kuaisim.simulator.fit import fit_dataset
from kuaisim.simulator.models.known_truth import GroundTruthModel
from tests.helpers import altered, generator, untrained

METRIC = "request/avg_l_reward"
QUICK = {"users": 512, "requests": 1, "refits": 0, "reward_weights": {"is_click": 1}}


def table(simulator, scores):
    users, items = np.indices((simulator.catalogue.n_users, simulator.n_items))
    ids = {
        "user_id": simulator.user_ids[users.ravel()],
        "item_id": simulator.item_ids[items.ravel()],
    }
    return pd.DataFrame(ids | {"score": np.broadcast_to(scores, users.shape).ravel()})


def true_clicks(log, simulator):
    truth = GroundTruthModel.of(log.world(), simulator.catalogue)
    return truth.probabilities(truth.start(simulator.histories), None, 1)[..., 0].numpy()


def around(mean):
    return {"mean": mean, "low": mean - 1, "high": mean + 1}


def check(lift=0, listed=1):
    means = dict.fromkeys(("a", "b", "simulator"), around(10))
    above = dict.fromkeys("ab", around(0))
    return RowCheck(
        "avg_l_reward",
        9,
        3,
        **means,
        lift=around(lift),
        above_simulator=above,
        listed={"a": 1, "b": listed},
    )


def estimate(lift, warnings=()):
    return PairedEstimate(
        "propensities", 9, 3, around(10), around(10), around(lift), {}, [*warnings]
    )


def guard(status):
    return [Guard("request/ild", 1, -0.1, around(0), status)]


RHO = "the penalty"
LEAKY = {"suspects": ["B"], "trusting_lift": around(3)}


@pytest.mark.parametrize(
    ("lift", "evidence", "verdict", "words"),
    [
        (2, {}, "better", "In the simulator, B is better"),
        (-2, {}, "worse", "In the simulator, B is worse"),
        (0.9, {}, "tie", "cannot be told from A"),
        (2, {"faults": ["Filler."], "held_out": HeldOut(None, check(5))}, "cannot_judge", "Filler"),
        # Strong real rows outweigh the simulator. Weaker ones confirm or question it.
        (2, {"held_out": HeldOut(None, check(-2))}, "worse", "On the held-out randomised rows"),
        (2, {"held_out": HeldOut(None, check(-1.1))}, "cannot_judge", "contradict the simulator"),
        (0, {"held_out": HeldOut(None, check(1.1))}, "tie", "cannot be told from A"),
        (2, {"held_out": HeldOut(None, check(-2, listed=0.5))}, "better", "In the simulator"),
        (2, {"held_out": HeldOut(None, None, estimate(-2))}, "worse", "By the off-policy estimate"),
        (
            2,
            {"held_out": HeldOut(None, None, estimate(-2, ["Few."]))},
            "better",
            "In the simulator",
        ),
        (2, {"held_out": HeldOut(None, check(2), estimate(-2))}, "cannot_judge", "rows disagree"),
        # Filler
        (2, {"filler": {"B": 0.1}}, "better", "In the simulator"),
        (2, {"filler": {"B": 0.19}}, "cannot_judge", "filled 19.0% of B's slots"),
        (2, {"filler": {"A": 0.19}, "held_out": HeldOut(None, check(2))}, "cannot_judge", "filled"),
        # A judge that has moved the lift most of the way to zero
        (-2, {"simulated": -5}, "cannot_judge", "undervalues B"),
        (-2, {"simulated": -3}, "worse", "In the simulator"),
        (2, {"simulated": -5}, "better", "In the simulator"),
        # Real rows show no later effect.
        (0, {"has_later_effects": True, "held_out": HeldOut(None, check(5))}, "tie", "be told"),
        # An assumption
        (2, {"shifts": {RHO: -2.5}}, "cannot_judge", "rests on the penalty"),
        (2, {"shifts": {RHO: -1.5}}, "better", "In the simulator"),
        (0.5, {"shifts": {RHO: 1.5}, "noise": 1}, "cannot_judge", "rests on the penalty"),
        (0.5, {"shifts": {RHO: 0.4}, "noise": 1}, "tie", "cannot be told"),
        (
            2,
            {"shifts": {RHO: -4}, "held_out": HeldOut(None, check(1.1))},
            "better",
            "On the",
        ),
        # A ranker that may have seen the test rows
        (2, LEAKY, "better", "In the simulator"),
        (-2, LEAKY, "cannot_judge", "--test-rows-unseen"),
        (0, LEAKY | {"held_out": HeldOut(None, None, estimate(5))}, "cannot_judge", "scores of B"),
        (0, {"saw_test_rows": ["B"], "held_out": HeldOut(None, None, estimate(5))}, "tie", "told"),
        (
            -2,
            {
                "suspects": ["B"],
                "trusting_lift": around(-2),
                "held_out": HeldOut(None, None, estimate(5)),
            },
            "cannot_judge",
            "--test-rows-unseen",
        ),
        # Guardrails
        (2, {"guards": guard("passed")}, "better", "In the simulator"),
        (2, {"guards": guard("failed")}, "worse", "request/ild is broken"),
        (2, {"guards": guard("uncertain")}, "cannot_judge", "request/ild may be broken"),
        (-2, {"guards": guard("uncertain")}, "worse", "In the simulator"),
    ],
)
def test_what_decides(lift, evidence, verdict, words):
    given = dict(evidence)
    guards = given.pop("guards", [])
    decision = decide(Evidence(METRIC, 10, around(lift), **given), Rule())
    found, reasons = with_guards(decision.verdict, decision.reasons, guards)
    assert found == verdict
    assert words in reasons[0]


def test_real_rows_that_overrule_the_simulator_give_the_lift_too():
    evidence = Evidence(METRIC, 5, around(-2), HeldOut(None, check(4)))
    verdict, _, lift = decide(evidence, Rule())
    assert (verdict, lift) == ("better", pytest.approx({"mean": 2, "low": 1.5, "high": 2.5}))


@pytest.mark.parametrize(
    ("rule", "lift", "verdict", "probability"),
    [
        (Rule(), 1.01, "better", 0.976),
        (Rule(level=0.05 / 4), 1.01, "tie", 0.976),
        (Rule(direction=-1), -2, "better", 1),
        (Rule(margin=2), 2, "tie", 0.5),
        (Rule(margin=2), 3.01, "better", 0.976),
        (Rule(margin=2), -1.01, "worse", 0),
    ],
)
def test_a_winner_must_clear_the_margin_at_the_level(rule, lift, verdict, probability):
    assert rule.verdict(around(lift)) == verdict
    assert rule.probability_better(around(lift)) == pytest.approx(probability, abs=1e-3)


def test_real_rows_must_clear_the_same_share_of_as_value():
    evidence = Evidence(METRIC, 1, around(0), HeldOut(None, check(3)))
    assert [decide(evidence, Rule(margin=each))[0] for each in (0.1, 0.2)] == ["better", "tie"]


@pytest.mark.parametrize("kind", ["for everyone", "for each user", "one number for each user"])
def test_a_table_of_equal_scores_is_not_judged(truth, kind):
    scores = {
        "for everyone": pd.DataFrame({"item_id": truth.item_ids, "score": 0.5}),
        "for each user": table(truth, 0.5),
        "one number for each user": table(truth, np.arange(truth.catalogue.n_users)[:, None]),
    }[kind]
    with pytest.warns(ResultWarning, match="items the same score"):
        result = kuaisim.compare("best_rate", scores, truth, **QUICK)
    assert result.verdict == "cannot_judge"
    assert result.reasons[0].startswith("B's table gives each user the same score")


def test_equal_scores_may_give_one_slate_or_some_of_a_ranking(truth):
    one_slate = pd.DataFrame({"item_id": truth.item_ids[:6], "score": 1})
    two_levels = pd.DataFrame({"item_id": truth.item_ids, "score": np.arange(truth.n_items) % 2})
    result = kuaisim.compare(one_slate, two_levels, truth, history="none", **QUICK)
    assert "same score" not in " ".join([*result.reasons, *result.notes])


def test_a_simulator_that_keeps_no_held_out_rows_cannot_judge_unless_it_is_the_truth(
    recurrent, truth
):
    old = kuaisim.compare("random", "best_rate", altered(recurrent), "listwise", **QUICK)
    assert (old.verdict, old.held_out) == ("cannot_judge", HeldOut())
    assert "Fit it again" in old.reasons[0]
    assert kuaisim.compare("random", "best_rate", truth, "listwise", **QUICK).verdict == "better"
    with pytest.raises(kuaisim.InputError, match="needs an exposure model"):
        kuaisim.evaluate("logging_policy", altered(recurrent), "listwise")


def test_the_auc_is_each_users_on_the_test_rows(simulator, synthetic):
    scores = true_clicks(synthetic, simulator)
    result = kuaisim.compare("best_rate", table(simulator, scores), simulator, "listwise", **QUICK)
    rows = simulator.histories.select(simulator.log.split.test)
    test = pd.DataFrame({"label": rows.feedback[:, 0], "score": scores[rows.users, rows.items]})
    groups = [it for _, it in test.groupby(rows.users.numpy()) if it["label"].nunique() > 1]
    expected = np.mean([roc_auc_score(it["label"], it["score"]) for it in groups])
    assert result.held_out.logged.b["mean"] == pytest.approx(expected)
    # The report averages over the items' uncertainty, which the average world approximates.
    assert result.held_out.logged.simulator["mean"] == pytest.approx(
        simulator.fit_report["user_auc"]["is_click"], abs=3e-3
    )
    assert len(simulator.training_rows()) + len(rows) == len(simulator.histories)


def test_randomised_rows_decide_and_equal_scores_share_their_places(personalised, personalised_log):
    scores = true_clicks(personalised_log, personalised)
    silent = table(personalised, 0)
    silent.loc[0, "score"] = -1  # With no difference at all, it would not be judged.
    result = kuaisim.compare(table(personalised, scores), silent, personalised, "listwise", **QUICK)
    assert result.verdict == "worse"
    assert result.reasons[0].startswith("On the held-out randomised rows")
    rows, found = split_randomised(personalised.log.dataset)[1], result.held_out.randomised
    assert found.b["mean"] == pytest.approx(rows.feedback[:, 0].float().mean().item(), abs=0.01)
    assert found.a["mean"] > found.simulator["mean"] > found.b["mean"] + 0.2
    assert result.held_out.logged.b["mean"] == pytest.approx(0.5, abs=0.002)


def test_a_ranker_is_not_called_worse_for_listing_only_its_best_items(
    personalised, personalised_log
):
    whole = table(personalised, true_clicks(personalised_log, personalised))
    best = whole.sort_values("score", ascending=False).groupby("user_id").head(20)
    result = kuaisim.compare(whole, best, personalised, "listwise", **QUICK)
    assert result.held_out.randomised.lift["high"] < 0
    assert result.verdict != "worse", (result.reasons, result.held_out.off_policy)
    assert "randomised rows cannot decide it, because B lists only" in " ".join(result.reasons)


def test_one_user_is_too_few_to_judge_by(simulator):
    one = pd.DataFrame({"user_id": simulator.user_ids[0], "item_id": simulator.item_ids})
    result = kuaisim.compare("random", "best_rate", simulator, "listwise", candidates=one, **QUICK)
    assert result.verdict == "cannot_judge"


def test_a_lift_that_the_correction_makes_cannot_be_judged(personalised_dataset):
    """With the labels shuffled, imitating the platform gains nothing but the assumed match."""
    data, rows = personalised_dataset, personalised_dataset.rows
    feedback = rows.feedback[torch.randperm(len(rows), generator=generator())]
    rows = replace(rows, feedback=feedback)
    simulator = fit_dataset(replace(data, rows=rows, unbiased=None, randomised=False))
    settings = QUICK | {"rho": 0, "refits": None}
    result = kuaisim.compare("random", "logging_policy", simulator, "listwise", **settings)
    assert result.lift[METRIC]["mean"] > 0
    assert result.verdict == "cannot_judge"
    assert result.reasons[0].startswith("The answer rests on the selection correction")


@pytest.mark.learning
def test_the_interval_covers_refits_and_does_not_shrink_with_copies_of_the_users(personalised):
    def half_width(**changes):
        pair = "best_rate", "myopic_oracle"
        lift = kuaisim.compare(*pair, personalised, "listwise", **QUICK | changes).lift[METRIC]
        return lift["high"] - lift["mean"]

    n_users = personalised.catalogue.n_users
    few, many = half_width(users=4 * n_users), half_width(users=16 * n_users)
    assert many > 0.7 * few  # It would be half as wide if the copies were independent.
    assert half_width(users=4 * n_users, refits=2) > 1.2 * few


@pytest.mark.parametrize("kind", [DDPG, CF])
def test_a_trained_policy_ranks_all_of_each_users_rows(kind, personalised):
    task = kind.tasks[0]
    algorithm = untrained(kind, personalised, task)
    origin = {"task": task, "env": {}, "evaluation": {}}
    policy = SavedPolicy.assemble(kind.__name__.lower(), algorithm, algorithm.state_dict(), origin)
    rows = split_randomised(personalised.log.dataset)[1]
    rows = rows.select(rows.first_showings() & (rows.users < 40) & (rows.positions < 20))
    scores = policy_scores(policy, personalised, task, {}, Pairs.of(rows))
    for user in rows.users.unique():
        ranks = -scores[rows.users == user]
        assert ranks.sort().values.tolist() == list(range(len(ranks)))


def test_a_policy_keeps_its_own_item_vectors_on_another_fit_of_its_log(personalised):
    algorithm = untrained(DDPG, personalised, "session")
    origin = {"task": "session", "env": {}, "evaluation": {"users": 32}}
    policy = SavedPolicy.assemble("ddpg", algorithm, algorithm.state_dict(), origin)
    vectors = personalised.catalogue.item_vectors
    results = [
        kuaisim.evaluate(policy, altered(personalised, item_vectors=it), "session").metrics
        for it in (vectors, -vectors)
    ]
    assert results[0] == results[1]


def only_short_lists(requests):
    return [requests.item_ids[np.arange(6 if requests.slate_size <= 6 else 10**6)]] * len(
        requests.user_ids
    )


def test_a_ranker_that_fails_only_on_the_held_out_rows_gets_a_note(personalised):
    found = kuaisim.compare(
        f"{__name__}:only_short_lists", "popular", personalised, "listwise", **QUICK
    )
    assert sum(note.startswith("Shorter lists") for note in found.notes) == 1
