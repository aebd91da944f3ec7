from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import kuaisim
from kuaisim.core.seeding import seeded
from kuaisim.data.history import Histories
from kuaisim.simulator.correction import (
    CorrectedResponses,
    Correction,
    fit_correction,
    split_randomised,
)
from kuaisim.simulator.fit import FitConfig, fit_dataset, refit
from kuaisim.simulator.models.registry import FITTED
from kuaisim.simulator.response import select
from tests.helpers import generator, random_slates

RATES = {"is_click": 0.2, "long_view": 0.08}


@pytest.fixture(scope="module")
def without_random_log(personalised_dataset):
    return replace(personalised_dataset, unbiased=None, randomised=False)


@pytest.fixture(scope="module")
def stated(without_random_log):
    return fit_dataset(replace(without_random_log, random_rates=RATES))


def drawn_users(simulator, users):
    def noise(count):
        return torch.rand(len(users), count, generator=generator(1)).clamp_min(1e-7)

    return simulator.model.draw_users(select(simulator.start_states, users), noise)


def random_rates(simulator, **settings):
    """The policy `random` would skip the user's history, which is much of a small catalogue."""
    randomness, settings = generator(), {"rho": 0, "repeats": "allowed", **settings}

    def uniform(observation):
        return torch.randint(simulator.n_items, (len(observation), 6), generator=randomness)

    found = kuaisim.evaluate(uniform, simulator, "listwise", **settings).metrics
    return {name: found[f"behaviour/{name}_rate"]["mean"] for name in simulator.behaviours}


def test_random_items_get_the_stated_rates_and_the_share_scales_the_correction(stated):
    rates = [random_rates(stated, selection_correction=share) for share in (0, 0.5, 1)]
    assert {name: rates[2][name] for name in RATES} == pytest.approx(RATES, rel=0.05)
    assert rates[0]["is_click"] > 0.1 + rates[1]["is_click"] > 0.2 + rates[2]["is_click"]
    assert stated.correction.terms[1].tolist() == [0.25] * 6 + [0]


def test_without_rows_or_rates_there_is_only_the_default_match(personalised, without_random_log):
    with seeded(0):
        correction, report = fit_correction(
            without_random_log, personalised.model, personalised.exposure
        )
    assert report.source == "default"
    assert correction.terms[:, 0].tolist() == [0, 0.25, 0]


def test_a_few_randomised_rows_do_not_override_the_stated_rates(personalised, personalised_dataset):
    random = personalised_dataset.unbiased
    few = random.select(torch.arange(len(random.rows)) < 499)
    data = replace(personalised_dataset, unbiased=few, random_rates=RATES)
    report = fit_correction(data, personalised.model, personalised.exposure)[1]
    assert report.source == "random_rates"
    assert len(split_randomised(data)[1]) == 499


def test_a_rate_that_no_level_reaches_is_refused(personalised, without_random_log):
    data = replace(without_random_log, random_rates={"is_click": 1e-12})
    with pytest.raises(kuaisim.InputError, match="no correction gives is_click a rate of 1e-12"):
        fit_correction(data, personalised.model, personalised.exposure)


def test_randomised_rows_recover_the_terms_that_drew_them(personalised, without_random_log):
    terms = torch.zeros(3, 7)
    terms[:, :2] = torch.tensor([[-0.8, 0.3], [0.6, 0.0], [-0.2, 0.4]])
    true = CorrectedResponses(
        personalised.model,
        Correction(terms, torch.zeros(7, dtype=torch.bool)),
        personalised.match_factors,
        personalised.exposure.popularity,
        torch.zeros(0, dtype=torch.int64),
    )
    users, randomness = torch.arange(personalised.catalogue.n_users), generator()
    users = users.repeat_interleave(200)
    items = torch.randint(personalised.n_items, (len(users), 1), generator=randomness)
    noise = torch.rand(*items.shape, 7, generator=randomness)
    feedback = true.draw(drawn_users(personalised, users), users, items, noise, items >= 0)[0]
    rows = Histories(len(personalised.user_ids), users, items[:, 0], feedback[:, 0].bool())
    data = without_random_log
    data = replace(data, unbiased=replace(data, rows=rows), randomised=True)
    correction, report = fit_correction(data, personalised.model, personalised.exposure)
    assert correction.terms[:, :2].numpy() == pytest.approx(terms[:, :2].numpy(), abs=0.06)
    assert 0 < report.standard_errors["is_click"]["match"] < 0.02


def test_the_held_out_users_rows_test_the_correction_and_do_not_fit_it(
    personalised, personalised_dataset
):
    fitting, held_out = split_randomised(personalised_dataset)
    assert not torch.isin(held_out.users, fitting.users).any()
    report = personalised.fit_report
    assert (report["correction"]["rows"], report["unbiased"]["rows"]) == (
        len(fitting),
        len(held_out),
    )
    click = {
        key: metric["is_click"]
        for key, metric in report["unbiased"].items()
        if isinstance(metric, dict)
    }
    assert click["simulated_rate"] == pytest.approx(click["logged_rate"], abs=0.02)
    assert click["uncorrected_rate"] > click["logged_rate"] + 0.05
    assert click["user_auc"] > click["uncorrected_user_auc"] + 0.005


def test_a_negative_behaviour_is_no_rarer_on_a_badly_matched_item(stated):
    users = torch.arange(50)
    state = select(stated.start_states, users)
    plain, corrected = (
        stated.responses(share, None).probabilities(state, users, None, 7) for share in (0, 1)
    )
    torch.testing.assert_close(corrected[..., -1], plain[..., -1])
    assert (corrected[..., 2] < plain[..., 2]).float().mean() > 0.95


@pytest.mark.parametrize("name", ["stated", "personalised"])
def test_the_draws_have_the_probabilities_that_the_oracle_sees(name, request):
    simulator, users = request.getfixturevalue(name), torch.arange(8)
    state, responses = drawn_users(simulator, users), simulator.responses(1, None)
    items = torch.arange(8)[:, None].expand(-1, 30_000).contiguous()
    noise = torch.rand(8, 30_000, 7, generator=generator())
    drawn = responses.draw(state, users, items, noise, items >= 0)
    expected = responses.probabilities(state, users, None, 7)[users, users]
    errors = (drawn[0].mean(1) - expected).abs() / (expected / 30_000).sqrt().clamp_min(1e-4)
    assert errors.max() < 4.5


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(name, marks=() if name in ("posterior", "recurrent") else pytest.mark.learning)
        for name in FITTED
    ],
)
def test_every_model_is_corrected_and_no_policy_can_change_a_user_through_it(
    model, without_random_log
):
    data = replace(without_random_log, random_rates=RATES)
    data = data.select(data.rows.users < 150)
    settings = {"epochs": 1} | ({"rounds": 1} if model == "virtual_taobao" else {})
    simulator = fit_dataset(data, FitConfig(model=model, settings=settings))
    envs = [
        kuaisim.make("listwise", simulator, rho=0, selection_correction=share) for share in (0, 1)
    ]
    clicks = torch.zeros(2)
    for index, env in enumerate(envs):
        env.reset()
        randomness = generator()
        for _ in range(4):
            clicks[index] += env.step(random_slates(env, randomness)).feedback[..., 0].mean() / 4
    assert clicks[0] > 0.5
    assert clicks[1] == pytest.approx(0.2, abs=0.04)
    torch.testing.assert_close(envs[0].cohort.state, envs[1].cohort.state)


def test_a_known_truth_and_the_paper_preset_are_not_corrected(truth, personalised_dataset):
    paper = fit_dataset(personalised_dataset, FitConfig(preset="paper", settings={"epochs": 1}))
    for simulator in (truth, paper):
        assert simulator.correction is None
        assert random_rates(simulator, users=64) == random_rates(
            simulator, users=64, selection_correction=0
        )


def test_a_refit_differs_a_little_and_is_the_same_after_saving(without_random_log, tmp_path):
    data = replace(without_random_log, random_rates=RATES)
    stated = fit_dataset(data, FitConfig(model="recurrent"))
    stated.save(tmp_path)
    with torch.inference_mode():
        again = refit(stated, 0)
    assert refit(kuaisim.load_simulator(tmp_path), 0).checksum == again.checksum
    ours, theirs = (
        simulator.model.probabilities(simulator.start_states, None, 1).flatten()
        for simulator in (stated, again)
    )
    assert 0.7 < np.corrcoef(ours, theirs)[0, 1] < 0.99
    assert random_rates(again)["is_click"] == pytest.approx(0.2, rel=0.05)


@pytest.fixture(scope="module")
def placed():
    """Items under 30 are mostly shown on the home page, where anything is clicked more."""
    rng = np.random.default_rng(0)
    log = pd.DataFrame(
        {"user_id": np.arange(20_000) % 400, "item_id": rng.integers(120, size=20_000)}
    )
    log["page"] = np.where(
        rng.random(len(log)) < np.where(log.item_id < 30, 0.9, 0.1), "home", "feed"
    )
    log["click"] = rng.random(len(log)) < np.where(log.page == "home", 0.6, 0.2)
    return kuaisim.fit(log, columns={"timestamp": None}, context="page")


def test_an_env_serves_one_context_and_placement_is_not_taken_for_quality(placed):
    assert random_rates(placed)["click"] == pytest.approx(0.2, abs=0.03)
    for share in (0, 1):
        home = random_rates(placed, context={"page": "home"}, selection_correction=share)
        assert home["click"] == pytest.approx(0.6, abs=0.04)
    by_item = placed.model.probabilities(placed.start_states, None, 1).mean((0, 2))
    assert by_item[:30].mean() == pytest.approx(by_item[30:].mean().item(), abs=0.03)


@pytest.mark.parametrize(
    ("name", "context", "words"),
    [
        ("placed", {"page": "hom"}, "context: unknown page 'hom'. Did you mean 'home'"),
        ("placed", {"tab": 1}, "context: unknown context column 'tab'"),
        ("simulator", {"tab": 1}, "fitted without context columns"),
    ],
)
def test_an_unknown_context_is_refused(name, context, words, request):
    with pytest.raises(kuaisim.InputError, match=words):
        kuaisim.make("session", request.getfixturevalue(name), context=context)


def test_a_context_that_no_training_row_has_gets_a_warning():
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"user_id": np.arange(900) % 30, "item_id": rng.integers(110, size=900)})
    log["timestamp"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(900) // 300 * 2, "D")
    log["page"], log["click"] = np.where(log.index < 700, "home", "new"), rng.random(900) < 0.4
    simulator = kuaisim.fit(log, context="page", min_interactions=1, settings={"epochs": 1})
    assert kuaisim.make("listwise", simulator).notes() == []
    with pytest.warns(UserWarning, match="Only 0 training rows have this context's page"):
        kuaisim.make("listwise", simulator, context={"page": "new"})
    with pytest.warns(UserWarning, match="nobody who could have returned on day 1"):
        kuaisim.make("retention", simulator, action="slate")
