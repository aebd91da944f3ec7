import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss, roc_auc_score

from kuaisim.simulator.fidelity.metrics import accuracy, calibration, user_auc
from kuaisim.simulator.report import CalibrationBin
from tests.helpers import generator

ROWS = st.lists(st.tuples(st.integers(0, 3), st.booleans(), st.integers(1, 4)), min_size=1)


@given(ROWS)
def test_the_per_user_auc_is_the_mean_of_each_users_own(rows):
    users, labels, levels = (torch.tensor(column) for column in zip(*rows, strict=True))
    each = [
        roc_auc_score(labels[users == user], levels[users == user])
        for user in users.unique()
        if len(labels[users == user].unique()) == 2
    ]
    expected = pytest.approx(np.mean(each)) if each else None
    assert user_auc(labels.float(), levels / 5, users) == expected


def test_calibration_tells_true_probabilities_from_overconfident_ones():
    probabilities, noise = torch.rand(2, 50_000, generator=generator())
    labels = (noise < probabilities).float()
    one_user = torch.zeros(len(labels), dtype=torch.int64)
    true, bold = (
        accuracy(labels, predictions, predictions, one_user)
        for predictions in (probabilities, (3 * probabilities.logit()).sigmoid())
    )
    assert true.calibration_error < 0.01 < 0.1 < bold.calibration_error
    assert [point.rows for point in true.calibration] == [5000] * 10
    assert true.log_loss == pytest.approx(log_loss(labels, probabilities), rel=1e-4)
    assert true.auc == pytest.approx(bold.auc, abs=1e-4)


def test_equal_predictions_share_a_bin():
    labels = (torch.arange(1000) < 500).float()
    assert calibration(labels, torch.full((1000,), 0.5)) == [
        CalibrationBin(rows=1000, predicted=0.5, logged=0.5)
    ]
