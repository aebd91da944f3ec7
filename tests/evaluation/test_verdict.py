from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

import kuaisim
from kuaisim.algorithms.cf import CF
from kuaisim.algorithms.ddpg import DDPG
from kuaisim.evaluation.held_out import HeldOut, RowCheck
from kuaisim.evaluation.row_scores import policy_scores
from kuaisim.evaluation.verdict import SimulatedLift, judge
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


def check(lift=0, a=0, b=0):
    means = dict.fromkeys(("a", "b", "simulator"), around(0))
    above = {"a": around(a), "b": around(b)}
    return RowCheck(
        "user_auc", 9, 3, **means, lift=around(lift), above_simulator=above, listed={"a": 1, "b": 1}
    )


@pytest.mark.parametrize(
    ("lift", "uncorrected", "held_out", "verdict", "words"),
    [
        (2, 2, HeldOut(check()), "better", "In the simulator, B is better"),
        (-2, None, HeldOut(check(a=-5)), "worse", "In the simulator, B is worse"),
        (0.5, -0.5, HeldOut(check(), check(0.9)), "tie", "cannot be told from A"),
        (2, -0.5, HeldOut(check()), "cannot_judge", "Without the selection correction"),
        (2, 0.5, HeldOut(check()), "cannot_judge", "could have either sign"),
        (0.5, -2, HeldOut(check()), "cannot_judge", "Without the selection correction"),
        (2, 2, HeldOut(check(a=2)), "cannot_judge", "A ranks the held-out logged rows better"),
        (2, 2, HeldOut(check(b=2), check()), "cannot_judge", "B ranks the held-out logged rows"),
        (2, -2, HeldOut(check(b=2), check(-2)), "worse", "On the held-out randomised rows"),
    ],
)
def test_the_rules_apply_in_order(simulator, lift, uncorrected, held_out, verdict, words):
    simulated = SimulatedLift(METRIC, False, around(lift), uncorrected and around(uncorrected))
    found, reasons = judge(simulated, held_out, simulator)
    assert found == verdict
    assert words in reasons[0]


def test_a_correction_that_randomised_rows_gave_may_decide_a_tie(personalised):
    simulated = SimulatedLift(METRIC, False, around(2), around(0.5))
    assert judge(simulated, HeldOut(check(), check()), personalised)[0] == "better"


def test_an_earlier_return_is_better(simulator):
    simulated = SimulatedLift("retention/return_day", True, around(-2), None)
    assert judge(simulated, HeldOut(), simulator)[0] == "better"


def test_a_simulator_that_keeps_no_held_out_rows_cannot_judge_unless_it_is_the_truth(
    recurrent, truth
):
    old = kuaisim.compare("random", "best_rate", altered(recurrent), "listwise", **QUICK)
    assert (old.verdict, old.held_out) == ("cannot_judge", HeldOut())
    assert "Fit it again" in old.reasons[0]
    assert kuaisim.compare("random", "best_rate", truth, "listwise", **QUICK).verdict == "better"
    with pytest.raises(kuaisim.InputError, match="needs an exposure model"):
        kuaisim.evaluate("logging_policy", altered(recurrent), "listwise")


def test_a_ranker_that_knows_more_than_the_simulator_cannot_be_judged(simulator, synthetic):
    scores = true_clicks(synthetic, simulator)
    result = kuaisim.compare("best_rate", table(simulator, scores), simulator, "listwise", **QUICK)
    assert result.verdict == "cannot_judge"
    assert result.reasons[0].startswith("B ranks the held-out logged rows better")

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
    for words in ("randomised rows cannot decide it, because B lists only", "logged rows is weak"):
        assert words in " ".join(result.reasons)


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
    result = kuaisim.compare("random", "logging_policy", simulator, "listwise", rho=0, **QUICK)
    assert result.lift[METRIC]["low"] > 0
    assert result.verdict == "cannot_judge"
    assert result.reasons[0].startswith("Without the selection correction")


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
    scores = policy_scores(policy, personalised, task, {}, rows)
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
