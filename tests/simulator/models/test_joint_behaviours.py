import pytest
import torch

from kuaisim.data.behaviours import unpack
from kuaisim.simulator.models.link import JointBehaviours
from tests.helpers import generator


def random_link(behaviours):
    link, rng = JointBehaviours(behaviours).requires_grad_(False), generator(behaviours)
    for parameter in link.parameters():
        parameter.normal_(generator=rng)
    return link, torch.randn(behaviours, generator=rng)


def joint(link, scores):
    patterns = unpack(torch.arange(2 ** len(scores)), len(scores))
    return patterns, torch.stack(
        [(-link.losses(scores[None], p[None]).sum()).exp() for p in patterns]
    )


@pytest.mark.parametrize("behaviours", [1, 2, 7, 9])
def test_marginals_are_sums_of_the_likelihood(behaviours):
    link, scores = random_link(behaviours)
    patterns, probabilities = joint(link, scores)
    assert probabilities.sum() == pytest.approx(1, abs=1e-5)
    for count in range(1, behaviours + 1):
        torch.testing.assert_close(
            link.marginals(scores[:count]), (probabilities @ patterns)[:count]
        )


@pytest.mark.parametrize("behaviours", [1, 4, 9])
def test_draws_co_occur_as_the_likelihood_says(behaviours):
    link, scores = random_link(behaviours)
    patterns, probabilities = joint(link, scores)
    noise = torch.rand(20_000, 5, behaviours, generator=generator())
    drawn = link.draw(scores.expand_as(noise), noise).flatten(0, 1)
    expected = patterns.T @ (patterns * probabilities[:, None])
    torch.testing.assert_close(drawn.T @ drawn / len(drawn), expected, atol=0.007, rtol=0)


def test_refitting_corrects_overconfidence_and_spares_a_behaviour_never_seen():
    scores = torch.randn(20_000, 2, generator=generator())
    feedback = torch.bernoulli((0.5 * scores + 0.3).sigmoid(), generator=generator(1))
    feedback[:, 1] = 0
    link = JointBehaviours(2)
    link.bias.data[1] = -12
    link.refit(scores, feedback, prior_std=0.1)
    assert link.scale.tolist() == pytest.approx([0.5, 1], abs=0.05)
    assert link.bias.tolist() == pytest.approx([0.3, -12], abs=0.05)
