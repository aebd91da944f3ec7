"""What every response model promises, and what is particular to each."""

import pickle
from functools import cache, partial

import pytest
import torch

import kuaisim
from kuaisim.core.seeding import seeded
from kuaisim.data.dataset import split_rows
from kuaisim.data.history import Histories
from kuaisim.envs.registry import TASKS
from kuaisim.simulator.fidelity.metrics import auc
from kuaisim.simulator.fit import FitConfig
from kuaisim.simulator.models.known_truth import LabelMatrixModel
from kuaisim.simulator.models.registry import FITTED, MODELS
from kuaisim.simulator.models.training import predict
from kuaisim.simulator.response import select
from kuaisim.simulator.simulator import Simulator
from kuaisim.simulator.stored_form import bundle_of
from tests.helpers import assert_reward_agrees, generator, unreported

B, K = 11, 5
TRAINED = [name for name in FITTED if name != "posterior"]
SEQUENTIAL = ["recurrent", "transformer", "rl4rs", "recsim"]


@pytest.fixture(scope="module")
def fitted(dataset, simulator, recurrent, truth):
    labels = torch.rand(len(truth.user_ids), truth.n_items, 7, generator=generator()) < 0.3
    matrix = LabelMatrixModel.of(labels, truth.catalogue)
    known = {
        "posterior": simulator,
        "recurrent": recurrent,
        "truth": truth,
        "matrix": Simulator(bundle_of("", truth.catalogue, dataset.rows, matrix, truth.returns)),
    }
    return cache(
        lambda name: known.get(name) or unreported(dataset, model=name, settings={"epochs": 2})
    )


@pytest.fixture(params=[name for name in MODELS if name != "choice"])  # It needs another log.
def any_simulator(request, fitted):
    return fitted(request.param)


def test_reward_is_the_envs_mean(any_simulator):
    assert_reward_agrees(any_simulator)


def some(simulator):
    slates = torch.randint(simulator.n_items, (B, K), generator=generator())
    state = simulator.model.draw_users(select(simulator.start_states, slice(B)), noise)
    return simulator.model, state, slates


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
    rows = torch.arange(B).repeat(2000)
    noise = torch.rand(len(rows), K, 7, generator=generator())
    drawn = model.draw(select(state, rows), slates[rows], noise).view(-1, B, K, 7)
    torch.testing.assert_close(
        drawn.mean(0), model.probabilities(state, slates, 7), atol=0.045, rtol=0
    )


def test_advancing_leaves_the_old_state_alone(any_simulator):
    model, state, slates = some(any_simulator)
    before = {name: tensor.clone() for name, tensor in state.items()}
    model.advance(state, slates, torch.ones(B, K, 7), 0.8, noise)
    torch.testing.assert_close(state, before, atol=0, rtol=0)


@pytest.mark.parametrize("task", TASKS)
def test_it_serves_every_task_and_is_the_same_once_stored(any_simulator, task):
    copies = any_simulator, pickle.loads(pickle.dumps(any_simulator))
    ours, theirs = (
        kuaisim.evaluate("random", simulator, task, users=8).metrics for simulator in copies
    )
    assert ours == theirs
    assert 0.2 < ours["behaviour/is_click_rate"]["mean"] < 0.7


@pytest.mark.parametrize("name", TRAINED)
def test_it_learns_more_than_the_items_means_and_is_calibrated(fitted, dataset, name):
    simulator, test = fitted(name), split_rows(dataset).test
    rows = dataset.rows.select(test)
    probabilities = simulator.model.link.marginals(predict(simulator.model, dataset)[test])[:, 0]
    labels, means = rows.feedback[:, 0].float(), simulator.catalogue.item_rates[rows.items, 0]
    assert auc(labels, probabilities) > auc(labels, means) + 0.03
    assert probabilities.mean().item() == pytest.approx(labels.mean().item(), rel=0.05)


@pytest.mark.parametrize("name", SEQUENTIAL)
def test_clicks_raise_a_users_click_probability_unless_kappa_is_zero(fitted, name):
    model, state, slates = some(fitted(name))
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


@pytest.mark.parametrize("name", SEQUENTIAL)
def test_fitting_starting_and_advancing_are_one_model(fitted, dataset, name):
    """For histories that fit in every model's window."""
    model, rows = fitted(name).model, dataset.rows.select(dataset.rows.positions < 12)
    last = rows.ages == 0
    slates, feedback = rows.items[last, None], rows.feedback[last, None].float()
    earlier = model.start(rows.select(~last))
    same = partial(torch.testing.assert_close, atol=1e-4, rtol=0)
    same(model.scores(earlier, slates, 7)[:, 0], model.row_scores(rows, rows.positions)[last])
    advanced = model.advance(earlier, slates, feedback, 1.0, noise)
    logged = model.start(rows)
    if name == "recurrent":  # Only a log moves this part.
        advanced["usual"] = logged["usual"]
    same(model.scores(advanced, slates, 7), model.scores(logged, slates, 7))


def test_the_transformer_sees_a_long_historys_last_50_rows(fitted):
    model, randomness = fitted("transformer").model, generator()
    items = torch.randint(100, (101,), generator=randomness)
    rows = Histories(1, 0 * items, items, torch.rand(101, 7, generator=randomness) < 0.3)
    state = model.start(rows.select(slice(94)))
    state = model.advance(state, items[None, 94:100], rows.feedback[None, 94:100].float(), 1, noise)
    for reached in (state, model.start(rows.select(slice(50, 100)))):
        torch.testing.assert_close(
            model.scores(reached, items[None, 100:], 7)[0],
            model.row_scores(rows, rows.positions)[100:],
        )


def test_recogyms_users_drift_whatever_they_do(fitted):
    model, state, slates = some(fitted("recogym"))
    liked, ignored = (
        model.advance(state, slates, torch.full((B, K, 7), value), 1, noise) for value in (1.0, 0.0)
    )
    torch.testing.assert_close(liked, ignored)
    steps = (liked["factors"] - state["factors"])[:, : model.width]
    assert steps.std() == pytest.approx(model.settings.drift, rel=0.2)


def test_imitation_alone_trains_virtual_taobao(dataset, simulator):
    settings = FitConfig(model="virtual_taobao", settings={"imitation_rate": 1e-3}).model_settings
    with seeded(0):
        model = FITTED["virtual_taobao"](simulator.catalogue, settings, "calibrated")
        model.link.initialise(dataset.rows.feedback.float())
        model.refine(dataset.rows)
    assert auc(dataset.rows.feedback[:, 0].float(), predict(model, dataset)[:, 0]) > 0.55


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_the_state_settles_however_long_and_odd_the_rollout(recurrent, value):
    model, state, slates = some(recurrent)
    for _ in range(1500):
        before, state = (
            state,
            model.advance(state, slates, torch.full((B, K, 7), value), 1.0, noise),
        )
    torch.testing.assert_close(state["means"], before["means"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", TRAINED)
def test_a_row_sees_no_row_of_the_same_or_a_later_time(fitted, name):
    items = torch.arange(6)
    past_lengths = torch.tensor([0, 1, 1, 3, 0, 1])  # The second and third share a timestamp.

    def scores(changed):
        feedback = (torch.arange(6) == changed)[:, None].expand(-1, 7)
        rows = Histories(2, torch.tensor([0, 0, 0, 0, 1, 1]), items, feedback)
        return fitted(name).model.row_scores(rows, past_lengths)

    affected = [(scores(row) != scores(-1)).any(1).nonzero()[:, 0].tolist() for row in range(6)]
    assert affected == ([[1, 2, 3], [3], [3], [], [5], []] if name in SEQUENTIAL else [[]] * 6)
