"""What every response model promises, and how the recurrent one's paths agree."""

import pytest
import torch

from kuaisim.data.history import Histories
from kuaisim.simulator.response import select
from kuaisim.simulator.training import predict
from tests.helpers import generator

B, K = 11, 5


def some(simulator):
    slates = torch.randint(simulator.n_items, (B, K), generator=generator())
    return simulator.model, select(simulator.start_states, slice(B)), slates


def noise(count):
    return torch.rand(B, count, generator=generator())


def test_a_slates_probabilities_are_among_those_of_all_items(any_simulator):
    model, state, slates = some(any_simulator)
    of_slates = model.probabilities(state, slates, 7)
    for count in (1, 3, 7):
        of_all = model.probabilities(state, None, count)
        assert of_all.shape == (B, any_simulator.n_items, count)
        torch.testing.assert_close(of_all[torch.arange(B)[:, None], slates], of_slates[..., :count])


def test_draws_have_the_marginal_probabilities(any_simulator):
    model, state, slates = some(any_simulator)
    rows = torch.arange(B).repeat(4000)
    luck = torch.rand(len(rows), K, 7, generator=generator())
    drawn = model.draw(select(state, rows), slates[rows], luck).view(-1, B, K, 7)
    torch.testing.assert_close(
        drawn.mean(0), model.probabilities(state, slates, 7), atol=0.03, rtol=0
    )


def test_advancing_leaves_the_old_state_alone(any_simulator):
    model, state, slates = some(any_simulator)
    before = {name: tensor.clone() for name, tensor in state.items()}
    model.advance(state, slates, torch.ones(B, K, 7), 0.8, noise)
    torch.testing.assert_close(state, before, atol=0, rtol=0)


def test_clicks_warm_a_user_unless_kappa_is_zero(simulator):
    model, state, slates = some(simulator)
    clicks = torch.zeros(B, K, 7)
    clicks[..., 0] = 1

    def propensity(feedback, kappa):
        return model.probabilities(
            model.advance(state, slates, feedback, kappa, noise), None, 1
        ).mean((1, 2))

    assert (propensity(clicks, 0.8) > propensity(0 * clicks, 0.8)).all()
    torch.testing.assert_close(
        propensity(clicks, 0), model.probabilities(state, None, 1).mean((1, 2))
    )


def test_fitting_starting_and_advancing_are_one_recurrence(simulator, dataset):
    model, rows = simulator.model, dataset.rows
    last = rows.ages == 0
    slates, feedback = rows.items[last, None], rows.feedback[last, None].float()
    earlier = model.start(rows.select(~last))
    torch.testing.assert_close(
        model.scores(earlier, slates, 7)[:, 0], predict(model, dataset)[last], atol=1e-4, rtol=0
    )
    advanced = model.advance(earlier, slates, feedback, 1.0, noise)
    torch.testing.assert_close(
        advanced["means"], simulator.start_states["means"], atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_the_state_settles_however_long_and_odd_the_rollout(simulator, value):
    model, state, slates = some(simulator)
    for _ in range(1500):
        before, state = (
            state,
            model.advance(state, slates, torch.full((B, K, 7), value), 1.0, noise),
        )
    torch.testing.assert_close(state["means"], before["means"], atol=1e-4, rtol=0)


def test_a_row_sees_no_row_of_the_same_or_a_later_time(simulator):
    items = torch.arange(6)
    past_lengths = torch.tensor([0, 1, 1, 3, 0, 1])  # The second and third share a timestamp.

    def scores(changed):
        feedback = (torch.arange(6) == changed)[:, None].expand(-1, 7)
        rows = Histories(2, torch.tensor([0, 0, 0, 0, 1, 1]), items, feedback)
        return simulator.model.row_scores(rows, past_lengths)

    affected = [(scores(row) != scores(-1)).any(1).nonzero()[:, 0].tolist() for row in range(6)]
    assert affected == [[1, 2, 3], [3], [3], [], [5], []]
