import pytest
import torch

import kuaisim
from tests.helpers import generator, random_slates


@pytest.mark.parametrize("size", [1, 6, 10])
def test_five_requests_are_each_judged_alone_by_their_positive_behaviours(simulator, size):
    env = kuaisim.make("listwise", simulator, users=200, slate_size=size)
    env.reset()
    positive = [name != "is_hate" for name in simulator.behaviours]
    for request in range(1, 11):
        step = env.step(random_slates(env, generator(request)))
        torch.testing.assert_close(step.reward, step.feedback[..., positive].sum(2).mean(1))
        assert step.terminated.unique().tolist() == [request % 5 == 0]
        assert not step.truncated.any()
        assert not env.discount(step, 0.9).any()
