"""Plug-ins as people first write them give the right result, or a message."""

import pytest
import torch

import kuaisim
from kuaisim.api import _experiment
from kuaisim.extend import LeaveRule, ReturnRule, Scenario, draw_day

pytestmark = pytest.mark.filterwarnings("ignore::kuaisim.core.errors.ResultWarning")


def return_day(simulator, **env):
    found = kuaisim.evaluate("uniform", simulator, "retention", users=32, requests=1, **env)
    return found.metrics["retention/return_day"]["mean"]


def returning(first, change):
    class Rule(ReturnRule):
        def start(self, users):
            return torch.full((len(users),), first)

        def step(self, state, users, l_reward, noise):
            return change(state), draw_day(state[:, None].expand(-1, 10), noise)

    return Rule


def test_a_state_that_starts_as_integers_is_not_rounded(simulator):
    days = [return_day(simulator, returns=returning(one, lambda x: 0.9 * x)) for one in (1, 1.0)]
    assert days[0] == days[1] > 1


def test_nan_in_a_rule_is_refused(simulator):
    class Leaving(LeaveRule):
        def start(self, users):
            return torch.zeros(len(users))

        def step(self, state, l_reward, feedback, noise):
            return state / state, noise < 0.5

    for env in (
        {"leave": Leaving},
        {"returns": returning(0.0, lambda state: state / state)},
        {"returns": returning(torch.nan, torch.zeros_like)},
    ):
        with pytest.raises(kuaisim.InputError, match="NaN"):
            kuaisim.evaluate("uniform", simulator, "retention", users=4, **env)


def test_a_constructors_own_arguments_are_not_silently_lost(simulator):
    class Mine(Scenario):
        def __init__(self, *arguments, cost=0, **options):
            super().__init__(*arguments, **options)
            self.cost = cost

    with pytest.raises(kuaisim.InputError, match="defines its own __init__"):
        kuaisim.make("session", simulator, scenario=Mine(cost=5))


def test_each_call_of_noise_gives_new_numbers(simulator):
    class Mine(Scenario):
        def start(self, users):
            return {"drawn": torch.zeros(len(users), 3)}

        def step(self, state, interaction):
            return {"drawn": torch.cat([interaction.noise(1), interaction.noise(2)], 1)}

    env = kuaisim.make("session", simulator, users=8, scenario={"mine": Mine})
    env.reset()
    env.step(torch.arange(6).expand(8, -1))
    assert len(env.scenarios.states["mine"]["drawn"].unique()) == 24


def test_false_does_not_turn_a_scenario_on(simulator):
    with pytest.raises(kuaisim.InputError, match="expected the name of a scenario"):
        kuaisim.make("session", simulator, scenario={"boredom": False})


@pytest.mark.parametrize("scenario", ["boredom", "filter_bubble"])
def test_a_planner_ignores_the_rewards_scale(simulator, scenario):
    def slates(weight):
        env = {"scenario": scenario, "reward_weights": {"is_click": weight}}
        found = kuaisim.evaluate(
            "planner", simulator, "listwise", users=8, trajectories=True, **env
        )
        return found.trajectories["item_id"].tolist()

    assert slates(2**16) == slates(1)


def test_a_simulator_replaces_the_data_of_a_dict(simulator_folder):
    given = {"name": "e", "data": "log", "task": "session", "algorithms": {"popular": None}}
    assert _experiment(given, {"simulator": simulator_folder}).data is None
