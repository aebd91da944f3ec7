from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

import kuaisim
from kuaisim.core.seeding import seeded
from kuaisim.data.dataset import split_rows
from kuaisim.data.history import Histories
from kuaisim.simulator.exposure import Block, TwoTowers, fit_exposure
from kuaisim.simulator.fit import catalogue_of
from tests.helpers import generator


def match_of(simulator):
    users, items = simulator.match_factors
    return users @ items.T


def test_it_recovers_what_the_platform_shows_each_user(personalised, personalised_log):
    true = personalised_log.world().exposure_of(personalised.user_ids, "personalises")
    true = np.log(true[:, personalised.item_ids])
    fitted = personalised.exposure.logits(match_of(personalised))
    assert fitted.exp().sum(1) == pytest.approx(1, abs=1e-3)
    personal = [(table - table.mean(0)).ravel() for table in (true, fitted.numpy())]
    assert np.corrcoef(personal)[0, 1] > 0.8
    assert personalised.fit_report["exposure"]["auc"] > 0.65


def test_the_match_is_centred_on_the_users_who_are_shown_the_item(personalised):
    match, lengths = match_of(personalised), personalised.histories.lengths[:, None]
    shown = lengths * personalised.exposure.logits(match).exp()
    assert (match * shown).sum(0) / shown.sum(0) == pytest.approx(0, abs=1e-3)
    assert match.mean() < -0.5


def test_a_platform_that_does_not_personalise_gives_no_match(simulator):
    assert not simulator.fit_report["exposure"]["personal"]
    assert not match_of(simulator).any()
    assert not simulator.correction.terms.any()


def test_a_block_that_was_cut_out_of_the_log_is_not_taken_for_taste(dataset):
    rows = dataset.rows
    inside = (rows.users % 2 == 0) & (rows.items % 2 == 0)
    cut = replace(dataset.select(~inside), unbiased=dataset.select(inside))

    def fitted(block):
        with seeded(0):
            return fit_exposure(cut, split_rows(cut), block)

    masked, report = fitted(Block.of(cut))
    assert fitted(Block.of(dataset))[1].personal
    assert not report.personal
    assert masked.log_shares[::2].exp().sum() == pytest.approx(
        (rows.items % 2 == 0).float().mean().item(), abs=0.02
    )


def test_a_rows_query_leaves_that_row_out(personalised_dataset):
    data = personalised_dataset
    towers = TwoTowers(data.user_attributes, data.item_attributes, primary=0)
    rows = data.rows.select(data.rows.users < 5)
    _, queries = towers.leave_one_out(rows)
    for row in torch.randint(len(rows), (10,), generator=generator()):
        others = rows.select(torch.arange(len(rows)) != row)
        torch.testing.assert_close(queries[row], towers.queries(others)[rows.users[row]])


def test_only_a_users_first_row_of_an_item_counts():
    rows = Histories(2, torch.tensor([0, 0, 0, 1]), torch.tensor([3, 1, 3, 3]), torch.zeros(4, 1))
    assert rows.first_showings().tolist() == [True, True, False, True]


@pytest.mark.parametrize("count", [1, 2, 200])
def test_rows_are_sorted_by_user_and_item_and_keep_their_order_in_time(count):
    users, items = torch.randint(5, (2, count), generator=generator(count))
    rows = Histories(5, users.sort().values, items, torch.zeros(count, 1))
    pairs = list(zip(rows.users.tolist(), items.tolist(), strict=True))
    order, is_same_pair = rows.by_pair()
    assert order.tolist() == sorted(range(count), key=pairs.__getitem__)
    assert is_same_pair.tolist() == [left == right for left, right in pairwise(sorted(pairs))]
    assert rows.first_showings().tolist() == [
        pairs.index(pairs[row]) == row for row in range(count)
    ]


def test_the_public_vectors_learn_the_audience_without_features(
    personalised_dataset, personalised_log
):
    data = personalised_dataset
    blank = replace(data.item_attributes, codes=torch.zeros_like(data.item_attributes.codes))
    data = replace(data, item_attributes=blank)
    factors = personalised_log.world().item_traits[data.item_ids.tolist(), :6]
    factors = factors - factors.mean(0)

    def explained(preset):
        vectors = catalogue_of(data, split_rows(data), preset).item_vectors[:, :10]
        fitted = vectors @ torch.linalg.lstsq(vectors, factors).solution
        return 1 - (factors - fitted).var() / factors.var()

    assert explained("calibrated") > 0.5 > 0.3 > explained("paper")


def test_logging_policy_imitates_the_platform_and_best_fixed_is_between(personalised):
    def rate(name):
        result = kuaisim.evaluate(name, personalised, "listwise", requests=1, rho=0)
        return result.metrics["behaviour/is_click_rate"]["mean"]

    # It skips what each user has seen, which the platform does not, so it earns less.
    logged = personalised.histories.feedback[:, 0].float().mean().item()
    assert rate("random") + 0.1 < rate("logging_policy") < logged
    assert rate("best_rate") < rate("best_fixed") < rate("myopic_oracle") - 0.05
