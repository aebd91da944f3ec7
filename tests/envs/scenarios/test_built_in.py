"""Each built-in scenario follows its stated rule, and its planner gains from knowing it."""

import gymnasium
import pytest
import torch

import kuaisim
from kuaisim.envs.metrics import lift
from kuaisim.extend import Boredom, Clickbait, FilterBubble, Habit, Interaction, InterestGrowth

USERS = torch.tensor([0])


def interaction(slate, clicks, behaviour=0):
    feedback = torch.zeros(1, len(slate), 7)
    feedback[0, :clicks, behaviour] = 1
    return Interaction(USERS, slate[None], feedback, feedback[..., 0], torch.zeros(1), None)


def of_topic(scenario, topic, count=6):
    return (scenario.topics == topic).nonzero()[:count, 0]


def test_boredom_sets_in_past_the_threshold_and_lasts_four_requests(truth):
    boredom = Boredom(truth)
    state, slate, shifts = boredom.start(USERS), of_topic(boredom, 0), []
    for clicks in (2, 1, 2, 0, 0, 0, 0):  # The loads are 2, 2.4, 3.68, and then under 3.
        state = boredom.step(state, interaction(slate, clicks))
        shifts.append(boredom.logit_shifts(state, USERS, slate[None]).item())
    assert shifts == [0, 0, -3, -3, -3, -3, 0]


def test_clickbait_satisfies_by_the_quality_of_what_is_clicked(truth):
    clickbait = Clickbait(truth, correlation=-0.5)
    slate, quality = torch.arange(6), clickbait.quality
    state = clickbait.step({"satisfaction": torch.ones(1)}, interaction(slate, 2))
    assert clickbait.leave_shift(state).item() == pytest.approx(
        -0.7 - quality[:2].sum().item() / 10
    )
    appeal = truth.catalogue.item_rates[:, 0].logit()
    assert torch.stack([appeal, quality]).corrcoef()[0, 1] == pytest.approx(-0.5, abs=0.1)
    shifts = clickbait.logit_shifts(state, USERS, slate[None])[0]
    assert torch.equal(shifts[:, 2], quality[:6] / 2)
    assert not shifts[:, [0, 6]].any()


def test_the_filter_bubble_counts_the_last_two_slates(truth):
    bubble = FilterBubble(truth)
    state, exits = bubble.start(USERS), []
    for count in (3, 2, 3, 3):
        state = bubble.step(state, interaction(of_topic(bubble, 0, count), 0))
        exits.append(bool(bubble.exit_probability(state)))
    assert exits == [False, False, False, True]


def test_an_interest_grows_only_outside_a_users_habits(truth):
    growth = InterestGrowth(truth, common=1)
    state = growth.start(USERS)
    new, usual = (
        of_topic(growth, pick(state["is_new"][0, :-1])) for pick in (torch.argmax, torch.argmin)
    )
    shifts = []
    for _ in range(4):
        shifts.append(growth.logit_shifts(state, USERS, torch.stack([new[:1], usual[:1]], 1)))
        state = growth.step(growth.step(state, interaction(new, 2)), interaction(usual, 2))
    assert torch.cat(shifts).T.tolist() == [[-1, 0.25, 1.5, 1.5], [0, 0, 0, 0]]


@pytest.mark.parametrize(("days", "sign"), [(1, -1), (3, 1)])
def test_long_views_satisfy_an_occasional_user_and_not_a_regular_one(truth, days, sign):
    habit = kuaisim.make("retention", truth, users=1, scenario=Habit).scenarios.scenarios["habit"]
    state = habit.next_session({}, torch.tensor([days]))
    few, many = (
        habit.satisfaction(habit.step(state, interaction(torch.arange(6), count, 1)), None)
        for count in (1, 3)
    )
    assert (many - few).item() == pytest.approx(sign)


@pytest.mark.parametrize(
    "scenario",
    # This catalogue has few items of a topic, so an interest must grow early to pay.
    [Boredom(), Clickbait(), FilterBubble(), InterestGrowth(common=0, gain=3, clicks=2)],
    ids=type,
)
def test_a_planner_beats_the_myopic_oracle(truth, scenario):
    users = 800 if isinstance(scenario, InterestGrowth) else 200
    settings = {"users": users, "leave": "probabilistic", "scenario": scenario}
    planner, oracle = (
        kuaisim.evaluate(name, truth, "session", trajectories=True, **settings)
        for name in ("planner", "myopic_oracle")
    )
    assert lift(planner.per_user, oracle.per_user)["session/total_reward"]["low"] > 0
    assert not planner.trajectories.duplicated(["episode", "request", "item_id"]).any()


def test_the_habit_planner_beats_ranking_by_clicks(truth):
    planner, clicks = (
        kuaisim.evaluate(name, truth, "retention", users=512, scenario="habit").per_user
        for name in ("planner", "click_only")
    )
    assert lift(planner, clicks)["retention/return_day"]["high"] < 0


def test_gymnasium_takes_scenarios(truth):
    envs = gymnasium.make_vec(
        "KuaiSim/Session-v0", 8, simulator=truth, scenario=[FilterBubble(limit=1)]
    )
    envs.reset(seed=0)
    assert envs.step(envs.action_space.sample())[2].mean() > 0.5
