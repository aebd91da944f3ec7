import pickle
from dataclasses import replace

import pytest
import torch
from sklearn.metrics import roc_auc_score

import kuaisim
from kuaisim.data.dataset import split_rows
from kuaisim.simulator.fit import FitConfig, fit_dataset
from tests.helpers import generator, scramble_test_days


def test_it_learns_personal_taste_and_stays_below_the_truth(simulator, truth, dataset):
    report, rows = simulator.fit_report, dataset.rows.select(split_rows(dataset).test)
    state = {"traits": truth.start_states["traits"][rows.users]}
    best = roc_auc_score(
        rows.feedback[:, 0], truth.model.probabilities(state, rows.items[:, None], 1).flatten()
    )
    assert report["two_means_auc"]["is_click"] + 0.02 < report["auc"]["is_click"] < best


def test_one_users_items_are_ranked_better_than_by_their_means(simulator):
    report = simulator.fit_report
    assert report["user_auc"]["is_click"] > report["item_mean_user_auc"]["is_click"] + 0.03
    # A user's running mean is the same for all their items at one moment.
    assert report["two_means_user_auc"]["is_click"] == pytest.approx(
        report["item_mean_user_auc"]["is_click"], abs=1e-3
    )


def test_it_is_calibrated_and_keeps_dependence(simulator):
    report = simulator.fit_report
    for name in ("is_click", "long_view"):
        assert report["simulated_rate"][name] == pytest.approx(
            report["logged_rate"][name], rel=0.05
        )
    assert report["simulated_given"]["long_view"]["is_click"] > 0.98


def test_the_checks_and_the_policies_learn_nothing_from_the_test_days(simulator, dataset):
    scrambled = fit_dataset(scramble_test_days(dataset))
    assert scrambled.fit_report["auc"]["is_click"] == pytest.approx(0.5, abs=0.03)
    checked = (own.before_test().model.state_dict() for own in (scrambled, simulator))
    torch.testing.assert_close(*checked, atol=1e-3, rtol=0)
    assert torch.equal(scrambled.catalogue.item_vectors, simulator.catalogue.item_vectors)


@pytest.fixture(scope="module")
def small(dataset):
    return dataset.select(dataset.rows.users < 12)


def test_the_seed_decides_the_fit_and_nothing_else(small):
    before = torch.get_rng_state()
    first, again, other = (fit_dataset(small, FitConfig(seed=seed)).checksum for seed in (1, 1, 2))
    assert first == again != other
    assert torch.equal(torch.get_rng_state(), before)


def test_a_behaviour_that_never_happens_has_no_auc(small):
    feedback = small.rows.feedback.clone()
    feedback[:, -1] = False
    report = fit_dataset(replace(small, rows=replace(small.rows, feedback=feedback))).fit_report
    assert report["auc"]["is_hate"] is None
    assert report["simulated_rate"]["is_hate"] < 0.02


def test_a_log_of_positives_only_is_refused(small):
    with pytest.raises(kuaisim.InputError, match="is_click is 1 in every training row"):
        fit_dataset(small.select(small.rows.feedback[:, 0]))


def test_a_saved_simulator_is_the_same_simulator(any_simulator, dataset, tmp_path):
    any_simulator.save(tmp_path)
    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".parquet", ".safetensors"}
    slates = torch.randint(any_simulator.n_items, (64, 6), generator=generator())

    def feedback(simulator):
        env = kuaisim.make("session", simulator, users=64)
        env.reset()
        return env.step(slates).feedback

    for copy in (kuaisim.load_simulator(tmp_path), pickle.loads(pickle.dumps(any_simulator))):
        assert copy.checksum == any_simulator.checksum
        assert copy.item_ids.tolist() == dataset.item_ids.tolist()
        assert copy.behaviours == dataset.behaviours.names
        assert torch.equal(feedback(copy), feedback(any_simulator))
