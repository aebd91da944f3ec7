"""The `paper` preset restores the original's defects."""

import pytest
import torch

import kuaisim
from kuaisim.envs.paper import GeometricReturn
from kuaisim.envs.registry import TASKS
from kuaisim.platform.config.experiment import Experiment
from kuaisim.platform.execution.trial_spec import plan
from kuaisim.simulator.response import select
from tests.helpers import assert_reward_agrees, unreported


@pytest.fixture(scope="module")
def paper(dataset):
    return unreported(dataset, preset="paper", settings={"epochs": 2})


def test_every_behaviour_fires_on_50_to_73_percent_and_ild_stays_above_984(paper):
    probabilities = paper.model.probabilities(select(paper.start_states, slice(64)), None, 7)
    assert 0.5 <= probabilities.min() <= probabilities.max() <= 0.7311
    same = kuaisim.evaluate(
        lambda seen: torch.zeros(len(seen), 6).long(), paper, "session", users=8
    )
    assert same.metrics["request/ild"]["mean"] == pytest.approx(1 - 1 / 64)
    assert same.metrics["behaviour/is_hate_rate"]["mean"] > 0.45  # Repeats cost nothing.
    random, oracle = (
        kuaisim.evaluate(name, paper, "session", users=128).metrics["session/avg_reward"]["mean"]
        for name in ("random", "myopic_oracle")
    )
    assert 0.5 < random < oracle - 0.05


def test_a_shown_item_moves_a_user_as_a_logged_one_does(paper, dataset):
    model, rows = paper.model, dataset.rows
    last = rows.ages == 0
    slates, feedback = rows.items[last, None], rows.feedback[last, None].float()
    shown = model.advance(model.start(rows.select(~last)), slates, feedback, 1.0, noise=None)
    torch.testing.assert_close(
        model.scores(shown, slates, 7),
        model.scores(model.start(rows), slates, 7),
        atol=1e-4,
        rtol=0,
    )


def test_the_penalty_comes_off_the_probability(paper):
    env = kuaisim.make("session", paper, users=64, rho=1)
    env.reset()
    slates, noise = torch.zeros(64, 6).long(), env.cohort.feedback_noise()[..., 1:]
    expected = noise < paper.model.probabilities(env.cohort.state, slates, 7) - 1 / 64
    assert torch.equal(env.step(slates).feedback.bool(), expected)


def test_a_hyper_action_may_show_the_same_slate_again(paper):
    env = kuaisim.make("session", paper, users=4, action="hyper")
    env.reset()
    first, second = (env.step(torch.ones(4, 32)).slate for _ in range(2))
    assert torch.equal(first, second)
    assert (
        kuaisim.evaluate("best_rate", paper, "session", users=4).metrics["request/coverage"]["mean"]
        == 6
    )


def test_fusion_weights_act_on_the_true_probabilities(paper):
    env = kuaisim.make("retention", paper, users=4)
    env.reset()
    probabilities = paper.model.probabilities(env.cohort.state, None, 1)[..., 0]
    slates = env.step(torch.eye(7)[0].expand(4, 7)).slate
    best = probabilities.gather(1, env.actions.state["items"]).topk(6).values
    torch.testing.assert_close(probabilities.gather(1, slates), best)


def test_the_return_day_is_geometric_and_nobody_churns(paper):
    mean = {name: values.mean(0).expand(10_000, -1) for name, values in paper.start_states.items()}
    noise = (torch.arange(10_000) + 0.5) / 10_000
    days = GeometricReturn(paper, None).days(mean, torch.ones(10_000), noise)
    expected = 0.5 ** torch.arange(1, 11) / (1 - 0.5**10)  # 0.4 + 0.1 x a reward of 1.
    torch.testing.assert_close(days.bincount()[1:] / 10_000, expected, atol=1e-3, rtol=0)
    metrics = kuaisim.evaluate("uniform", paper, "retention", users=64).metrics
    assert metrics["retention/churn"]["mean"] == 0


@pytest.mark.parametrize("task", TASKS)
def test_an_env_takes_its_simulators_preset_and_refuses_the_other(paper, task):
    experiment = Experiment(name="e", simulator="s", task=task, algorithms={"random": {}})
    ((_, spec, _),) = plan(experiment, paper)
    assert spec.env == kuaisim.make(task, paper, users=1, preset="paper").settings.model_dump()
    assert [spec.env[key] for key in ("preset", "repeats", "kappa")] == ["paper", "allowed", 1]
    with pytest.raises(kuaisim.InputError, match="was fitted as paper"):
        kuaisim.make(task, paper, preset="calibrated")


@pytest.mark.filterwarnings("ignore::kuaisim.core.errors.ResultWarning")
def test_no_other_ranking_for_everyone_beats_best_fixed_and_an_export_repeats_items(paper):
    def reward(policy):
        found = kuaisim.evaluate(policy, paper, "session", users=256)
        return found.metrics["session/total_reward"]["mean"]

    assert reward("best_fixed") > reward("best_rate") == reward(kuaisim.export("best_rate", paper))


def test_reward_is_the_envs_mean(paper):
    assert_reward_agrees(paper)
