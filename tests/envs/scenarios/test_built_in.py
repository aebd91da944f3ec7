"""Each built-in scenario follows its stated rule, and its planner gains from knowing it."""

import warnings

import gymnasium
import pytest
import torch

import kuaisim
from kuaisim.envs.metrics import lift
from kuaisim.extend import (
    Boredom,
    Clickbait,
    FilterBubble,
    Habit,
    HiddenInterests,
    Interaction,
    InterestGrowth,
)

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
    state = clickbait.step(
        clickbait.start(USERS) | {"satisfaction": torch.ones(1)}, interaction(slate, 2)
    )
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
    state = habit.next_session(habit.start(USERS), torch.tensor([days]))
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


def drawn(truth, scenario, name):
    env = kuaisim.make("retention", truth, users=2000, scenario=scenario, leave="probabilistic")
    env.reset(seed=0)
    (state,) = env.scenarios.states.values()
    return state[name]


def test_hidden_interests_are_independent_normals_that_shift_their_own_topics(truth):
    affinity = drawn(truth, HiddenInterests(spread=0.5), "affinity")
    assert affinity.mean().abs() < 0.02
    assert torch.allclose(affinity.T.cov(), 0.25 * torch.eye(affinity.shape[1]), atol=0.03)
    scenario, users = HiddenInterests(truth), torch.arange(3)
    items = torch.arange(truth.n_items).expand(3, -1)
    for given in (items, items.clone()):
        shifts = scenario.logit_shifts({"affinity": affinity[:3]}, users, given)
        assert torch.equal(shifts, affinity[:3, scenario.topics])


@pytest.mark.parametrize(
    ("scenario", "name", "mean", "std"),
    [
        (Boredom(spread=1), "threshold", 3, 3**-0.5),
        (FilterBubble(spread=1), "limit", 5, (2 / 3) ** 0.5),
        (FilterBubble(limit=1, spread=2), "limit", 2, (2 / 3) ** 0.5),
        (Clickbait(spread=0.5), "trait_weight", 0, 0.5),
        (Habit(spread=1), "longest_gap", 1.5, 0.5),
        (Boredom(), "threshold", 3, 0),
        (FilterBubble(), "limit", 5, 0),
    ],
)
def test_each_user_has_constants_of_their_own(truth, scenario, name, mean, std):
    values = drawn(truth, scenario, name)
    assert (values.mean().item(), values.std().item()) == pytest.approx((mean, std), abs=0.06)


def test_only_a_share_of_the_new_topics_can_grow(truth):
    growth = InterestGrowth(common=0, share=0.3)
    can_grow, is_new = (drawn(truth, growth, name) for name in ("can_grow", "is_new"))
    assert not can_grow[is_new == 0].any()
    assert can_grow[is_new == 1].mean().item() == pytest.approx(0.3, abs=0.02)


def test_a_users_constants_follow_from_the_episode_alone_and_outlast_a_session(truth):
    scenarios = [Boredom(spread=1), FilterBubble(spread=2), HiddenInterests()]
    few, many = (
        kuaisim.make("retention", truth, users=users, scenario=scenarios, sessions=2, requests=2)
        for users in (4, 400)
    )
    few.reset(seed=1)
    many.reset(seed=1)
    for _ in range(9):  # Every row begins new episodes, each at its own time.
        for label, name in (("boredom", "threshold"), ("hidden_interests", "affinity")):
            expected = many.scenarios.states[label][name][few.cohort.episodes]
            assert torch.equal(few.scenarios.states[label][name], expected)
        few.step(torch.ones(4, 7))
    assert few.cohort.episodes.min() >= 8


@pytest.mark.parametrize(
    ("scenario", "settings"),
    [
        (Boredom(), {"slate_size": 1}),
        (FilterBubble(), {"slate_size": 2}),
        (FilterBubble(), {"task": "retention", "requests": 1}),
        (HiddenInterests(), {"task": "listwise", "requests": 1}),
        (InterestGrowth(common=100), {}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_scenario_that_can_have_no_effect_says_so(truth, scenario, settings):
    def is_idle(scenario, task="session", **settings):
        notes = kuaisim.make(task, truth, users=2, scenario=scenario, **settings).notes()
        return any("has little or no effect here" in note for note in notes)

    with warnings.catch_warnings(action="ignore"):
        assert is_idle(scenario, **settings)
        assert not is_idle(type(scenario)())


def test_gymnasium_takes_scenarios(truth):
    envs = gymnasium.make_vec(
        "KuaiSim/Session-v0", 8, simulator=truth, scenario=[FilterBubble(limit=1)]
    )
    envs.reset(seed=0)
    assert envs.step(envs.action_space.sample())[2].mean() > 0.5
