import pytest
import torch

from kuaisim.algorithms.training.trainer import WeightAverage


@pytest.mark.parametrize(("share", "expected"), [(0, 999), (0.1, 999 / 1.1), (1, 999 / 2)])
def test_the_average_of_a_ramp_lags_by_its_share(share, expected):
    average, weight = WeightAverage(share), torch.zeros(1)
    for step in range(1000):
        average.add({"weight": weight.fill_(step), "count": torch.tensor(step)})
    assert average.weights["weight"].item() == pytest.approx(expected, rel=1e-3)
    assert average.weights["count"] == 999
