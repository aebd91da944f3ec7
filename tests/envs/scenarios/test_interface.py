"""What the env guarantees of any scenario."""

import ast
from pathlib import Path

import pytest
import torch
from scipy.special import expit

import kuaisim
from kuaisim import InputError, extend
from kuaisim.core.errors import ResultWarning
from kuaisim.envs.rewards import expected_rewards
from kuaisim.envs.scenarios.registry import SCENARIOS
from kuaisim.extend import USER, Boredom, Metric, Scenario
from tests.helpers import generator, random_actions

ALL = sorted(SCENARIOS.built_in)
RULES = {"listwise": {}, "session": {"leave": "probabilistic"}, "retention": {"requests": 2}}

pytestmark = pytest.mark.filterwarnings("ignore:The scenario")


def played(env, steps, seed=0):
    randomness = generator(seed)
    return [vars(env.step(random_actions(env, randomness))) for _ in range(steps)]


def started(task, simulator, users=32, **settings):
    env = kuaisim.make(task, simulator, users=users, **RULES[task] | settings)
    env.reset()
    return env


def are_equal(first, second):
    return all(
        torch.equal(a[name], b[name]) for a, b in zip(first, second, strict=True) for name in a
    )


@pytest.mark.parametrize("task", RULES)
def test_at_strength_zero_every_scenario_repeats_the_plain_env(simulator, task):
    def run(scenarios):
        return played(started(task, simulator, scenario=scenarios), 15)

    plain = run(None)
    assert are_equal(run({name: {"strength": 0} for name in ALL}), plain)
    assert not are_equal(run(ALL), plain)


def test_at_strength_zero_the_planner_is_the_myopic_oracle(simulator):
    off = {"users": 16, "scenario": {name: {"strength": 0} for name in ALL}}
    planner = kuaisim.evaluate("planner", simulator, "session", **off).per_user
    oracle = kuaisim.evaluate("myopic_oracle", simulator, "session", users=16).per_user
    assert planner[oracle.columns].equals(oracle)


@pytest.mark.parametrize("task", ["session", "retention"])
def test_a_restored_env_repeats_itself(simulator, task):
    env, other = (started(task, simulator, scenario=ALL, seed=seed) for seed in (0, 1))
    played(env, 5)
    snapshot, expected = env.snapshot(), played(env, 8, seed=1)
    other.restore(snapshot)
    assert are_equal(played(other, 8, seed=1), expected)


class Noisy(Scenario):
    def start(self, users):
        return {"mood": torch.zeros(len(users))}

    def step(self, state, interaction):
        state["mood"] += interaction.noise(1)[:, 0] - 0.5  # A scenario may work in place.
        return state

    def logit_shifts(self, state, users, items):
        return state["mood"][:, None]

    def exit_probability(self, state):
        return torch.full_like(state["mood"], 0.2)

    def metrics(self, state):
        return state


def test_an_episode_does_not_depend_on_who_else_is_in_the_batch(simulator):
    few, many = (
        kuaisim.evaluate("popular", simulator, "session", users=n, scenario=[Noisy, "boredom"])
        for n in (8, 40)
    )
    assert few.per_user.equals(many.per_user[:8])


def test_a_scenarios_noise_is_its_own_and_the_same_for_every_policy(simulator):
    def first_moods(policy, scenarios):
        settings = {"users": 8, "scenario": scenarios, "trajectories": True}
        rows = kuaisim.evaluate(policy, simulator, "listwise", **settings).trajectories
        first = rows.query("request == 0 and position == 0").filter(like="scenario/")
        return {
            name.removeprefix("scenario/"): torch.tensor(column.to_numpy())
            for name, column in first.items()
        }

    alone, both = (
        first_moods("random", {"a": Noisy}),
        first_moods("popular", {"a": Noisy, "b": Noisy}),
    )
    assert torch.equal(alone["a/mood"], both["a/mood"])
    assert not torch.equal(both["a/mood"], both["b/mood"])


def test_a_new_user_starts_with_a_new_state(simulator):
    env = started("session", simulator, scenario=Noisy)
    ended = played(env, 3)[-1]["terminated"]
    assert 0 < ended.sum() < env.users
    assert torch.equal(env.scenarios.states["noisy"]["mood"] == 0, ended)


class ShiftsAll(Scenario):
    def logit_shifts(self, state, users, items):
        return torch.tensor([-1, 1, 2.5, 0, 0, 0, 0]) * (1 + items[..., None] % 2) / 2


@pytest.mark.parametrize("name", ["simulator", "truth"])
def test_the_oracles_probabilities_are_the_rates_that_users_have(name, request):
    weights = {"is_click": 1, "long_view": 1, "is_like": 1}
    settings = {"rho": 0, "repeats": "allowed", "reward_weights": weights, "users": 5000}
    env = started("listwise", request.getfixturevalue(name), scenario=ShiftsAll, **settings)
    users, slates = env.cohort.observation[:, USER], torch.arange(6).expand(env.users, -1)
    rewards, _ = expected_rewards(env, users, env.cohort.state, env.scenarios.states)
    found = (env.step(slates).feedback @ env.reward_weights).mean(0)
    assert found.tolist() == pytest.approx(rewards[:, :6].mean(0).tolist(), abs=0.04)


class Restless(Scenario):
    def start(self, users):
        return {"zero": torch.zeros(len(users))}

    def leave_shift(self, state):
        return state["zero"] + 1


def test_a_leave_shift_moves_the_rules_logit_by_strength(truth):
    settings = {"leave": {"name": "probabilistic", "slope": 0}, "scenario": Restless(strength=2)}
    left = played(started("session", truth, users=20_000, **settings), 1)[0]["terminated"]
    assert left.float().mean().item() == pytest.approx(expit(-2.2 + 2), abs=0.01)


@pytest.mark.parametrize(
    ("task", "scenario", "needs"),
    [("session", "clickbait", "env.leave=probabilistic"), ("listwise", "habit", "retention task")],
)
def test_an_effect_that_the_env_cannot_have_gets_a_warning(truth, task, scenario, needs):
    with pytest.warns(ResultWarning, match=f"{scenario} .*{needs}.* no effect here"):
        kuaisim.make(task, truth, scenario=scenario)


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("logit_shifts", torch.zeros(5), r"logit_shifts must .* \(5, 6\) or \(5, 1\) .*not \(5,\)"),
        ("logit_shifts", torch.full((5, 6), torch.nan), "logit_shifts returned NaN"),
        ("logit_shifts", None, "not NoneType"),
        ("leave_shift", torch.zeros(5, 1), r"leave_shift must .* \(5,\), not \(5, 1\)"),
        ("exit_probability", torch.full((5,), torch.inf), "returned an infinite value"),
        ("start", torch.zeros(5), "start must return the state, which is a dict"),
        ("start", {"load": torch.zeros(3)}, r"under 'load', must .* \(5,\), not \(3,\)"),
        ("step", {"new": torch.zeros(5)}, r"step must return the keys \[\], not \['new'\]"),
        ("metrics", {"mean": torch.tensor(1.0)}, r"metrics must .* \(5,\), not \(\)"),
        ("planner", torch.zeros(5, 6), r"planner must return a tensor of shape \(5, 300\)"),
    ],
)
def test_a_wrong_result_gets_a_message_that_names_the_method(truth, method, result, message):
    faulty = type("Faulty", (Scenario,), {method: lambda *_: result})
    policy = "planner" if method == "planner" else "random"
    with pytest.raises(InputError, match=f"Faulty.*{message}"):
        kuaisim.evaluate(policy, truth, "session", users=5, scenario=faulty)


class OwnConstructor(Scenario):
    def __init__(self, lift):
        self.lift = lift


@pytest.mark.parametrize(
    ("scenarios", "message"),
    [
        ("bordom", "unknown scenario 'bordom'. Did you mean 'boredom'"),
        ({"boredom": {"treshold": 2}}, "Did you mean 'threshold'"),
        ({"boredom": {"decay": 2}}, "boredom.decay: Input should be less than or equal to 1"),
        ({"boredom": {"attribute": "genre"}}, "boredom: .* no attribute 'genre'. They have: .*tag"),
        ({"habit": {"regular": {"is_shared": 1}}}, "habit: unknown behaviour 'is_shared'"),
        (["boredom", Boredom(decay=0)], "boredom is listed twice"),
        ({"examples.tag_effect:TagEffect": {}}, "cannot be a label"),
        (Metric, "must be a subclass of kuaisim.extend.Scenario"),
        (OwnConstructor, "defines its own __init__"),
        (OwnConstructor(1), "defines its own __init__"),
        (3, "expected the name of a scenario"),
    ],
)
def test_a_bad_choice_gets_one_message(truth, scenarios, message):
    with pytest.raises(InputError, match=message):
        kuaisim.make("session", truth, scenario=scenarios)


def test_every_way_to_write_a_choice_gives_the_same_settings(truth):
    ways = [
        "boredom",
        ["boredom"],
        {"boredom": None},
        {"name": "boredom"},
        Boredom,
        [Boredom(decay=0.7)],
    ]
    first, *rest = (kuaisim.make("session", truth, users=1, scenario=way).settings for way in ways)
    assert rest == [first] * len(rest)
    assert type(first).parse(first.model_dump()) == first


def test_a_planner_needs_a_scenario_that_has_one(truth):
    with pytest.raises(InputError, match="planner needs a scenario"):
        kuaisim.evaluate("planner", truth, "retention", scenario="boredom")


@pytest.mark.parametrize("name", ALL)
def test_a_built_in_scenario_uses_only_public_names(name):
    tree = ast.parse(
        Path(kuaisim.__file__).with_name("envs").joinpath(f"scenarios/{name}.py").read_text()
    )
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    used = {
        alias.name for node in imports if node.module.startswith("kuaisim") for alias in node.names
    }
    assert used
    assert used <= {*extend.__all__}
