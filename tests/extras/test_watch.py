"""The page of simulated sessions holds the episodes of `evaluate`, and their true hidden state."""

import json
import re
from dataclasses import replace

import pandas as pd
import pytest
import torch

import kuaisim
from kuaisim.extend import LeaveRule, Scenario
from kuaisim.extras.watch.episodes import render, watch
from kuaisim.extras.watch.states import MAX_COLUMNS
from kuaisim.simulator.fit import fit_dataset

pytestmark = pytest.mark.filterwarnings("ignore::kuaisim.core.errors.ResultWarning")

BOREDOM = {"scenario": {"name": "boredom", "threshold": 1.5}, "leave": "probabilistic"}
MARKUP = "</script><img src=x onerror=\"document.title='ran'\">{{ 7 * 7 }}"


class Tally(Scenario):
    def setup(self):
        self.tags = self.simulator.catalogue.item_attribute("tag")

    def start(self, users):
        widths = {"items": self.simulator.n_items, "tags": len(self.tags.values), MARKUP: 2}
        return {name: torch.zeros(len(users), width) for name, width in widths.items()}

    def step(self, state, interaction):
        state["items"].scatter_(1, interaction.slate, 1.0)
        state["tags"] += self.tags.multi_hot[interaction.slate].sum(1)
        state[MARKUP] += 1
        return state


class Upside(LeaveRule):
    def start(self, users):
        return torch.full((len(users), 2), torch.inf)

    def step(self, state, l_reward, feedback, noise):
        return state, noise > 0.75


def page_of(recorded, a="a"):
    return render({"policies": {"a": a, "b": "b"}, **recorded})


def held_by(page):
    return json.loads(re.search('type="application/json">(.*?)</script>', page)[1])


def hidden(episode, name, kind="state"):
    return next(it for it in episode["hidden"] if (it["name"], it["kind"]) == (name, kind))


def as_trajectories(data, side):
    return pd.DataFrame(
        {"episode": number, "session": it["session"], "request": request, "position": slot}
        | {"user_id": episode["user_id"], "item_id": item}
        | dict(zip(data["behaviours"]["names"], it["feedback"][slot], strict=True))
        | {"l_reward": it["l_reward"], "session_end": bool(it["ended_by"])}
        | {"return_day": it["return_day"]}
        | {
            f"scenario/{metric['owner']}/{metric['name']}": metric["after"][side][request][0]
            for metric in episode["hidden"]
            if metric["kind"] == "metric"
        }
        for number, episode in enumerate(data["episodes"])
        for request, it in enumerate(episode["requests"][side])
        for slot, item in enumerate(it["items"])
    )


def assert_holds(data, side, evaluation):
    expected = evaluation.trajectories.query(f"episode < {data['users']}")
    expected = expected.astype({"user_id": str, "item_id": str})
    found = as_trajectories(data, side)
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, atol=1e-5)


@pytest.mark.parametrize(
    ("task", "policies", "settings"),
    [
        ("listwise", ("random", "examples.ranker:second_chance"), {}),
        ("session", ("myopic_oracle", "planner"), BOREDOM),
        ("session", ("popular", "random"), {"scenario": ["clickbait", "filter_bubble", Tally]}),
        ("retention", ("random", "planner"), {"scenario": "habit", "leave": "probabilistic"}),
    ],
)
def test_the_page_holds_the_first_episodes_of_evaluate(task, policies, settings, simulator):
    data = held_by(page_of(watch(*policies, simulator, task, users=3, seed=4, **settings)))
    for side, policy in enumerate(policies):
        asked = {"users": 8, "seed": 4, "trajectories": True, **settings}
        assert_holds(data, side, kuaisim.evaluate(policy, simulator, task, **asked))


def test_a_saved_policy_gives_both_sides_its_conditions(simulator):
    saved = kuaisim.export("best_rate", simulator, "listwise", seed=7, slate_size=3)
    data = watch("random", saved, simulator, "listwise", users=1)
    assert (data["seed"], data["changed"], len(data["episodes"])) == (7, ["slate_size"], 1)
    for side, policy in enumerate(["random", saved]):
        asked = {"users": 2, "seed": 7, "slate_size": 3, "trajectories": True}
        assert_holds(data, side, kuaisim.evaluate(policy, simulator, "listwise", **asked))


def test_boredom_s_load_follows_from_the_shown_tags_and_clicks(simulator):
    data = watch("myopic_oracle", "planner", simulator, "session", **BOREDOM)
    click, bored_requests = simulator.catalogue.behaviours.primary_index, 0
    for episode in data["episodes"]:
        load, bored = hidden(episode, "load"), hidden(episode, "bored")
        expected = dict.fromkeys(load["columns"], 0)
        for request, it in enumerate(episode["requests"][0]):
            expected = {name: 0.7 * value for name, value in expected.items()}
            for item, feedback in zip(it["items"], it["feedback"], strict=True):
                if feedback[click]:
                    expected[f"tag {data['items'][item]['tag'][0]}"] += 1
            assert load["after"][0][request] == pytest.approx([*expected.values()], abs=1e-4)
            is_bored = bored["before"][0][request][0] > 0
            assert {shifts[click] for shifts in it["logit_shifts"]} == {-3 * is_bored}
            bored_requests += is_bored
    assert bored_requests


def test_a_user_leaves_when_the_number_is_below_the_shifted_probability(simulator):
    settings = {"scenario": "clickbait", "leave": "probabilistic"}
    for episode in watch("popular", "random", simulator, "session", **settings)["episodes"]:
        satisfaction = hidden(episode, "satisfaction")["after"][1]
        chances = hidden(episode, "probability", "draw")["after"][1]
        drawn = hidden(episode, "random number", "draw")["after"][1]
        for at, it in enumerate(episode["requests"][1]):
            logit = torch.tensor(-2.2 - it["l_reward"] - satisfaction[at][0])
            assert chances[at][0] == pytest.approx(float(logit.sigmoid()), abs=2e-4)
            assert (drawn[at] < chances[at]) == (it["ended_by"] == "leave_rule")


def test_a_session_s_last_state_is_shown_before_the_next_session_resets_it(simulator):
    episode = watch("uniform", "planner", simulator, "retention", scenario="habit")["episodes"][0]
    assert hidden(episode, "shown")["after"][0][4] == [30]
    assert hidden(episode, "requests")["after"][0][4] == [5]
    assert {*hidden(episode, "counts")["columns"]} <= {*simulator.behaviours}
    assert [it["satisfaction"] is None for it in episode["requests"][0][3:5]] == [True, False]


@pytest.mark.parametrize(
    ("task", "settings", "cause"),
    [
        ("listwise", {}, "length"),
        ("session", {}, "leave_rule"),
        ("session", {"initial_temper": 1000}, "length"),
        ("listwise", {"scenario": {"name": "filter_bubble", "limit": 1}}, "scenario"),
    ],
)
def test_it_says_why_a_session_ended(task, settings, cause, simulator):
    episode = watch("popular", "popular", simulator, task, users=1, **settings)["episodes"][0]
    assert episode["requests"][0][-1]["ended_by"] == cause


def test_custom_states_are_labelled_where_their_width_says_what_they_are(simulator):
    data = watch("random", "popular", simulator, "session", users=1, scenario=Tally)
    items, tags, other = (hidden(data["episodes"][0], it) for it in ("items", "tags", MARKUP))
    assert {it.removeprefix("item ") for it in items["columns"]} <= {*data["items"]}
    assert len(items["columns"]) == MAX_COLUMNS == len(data["items"]) - items["left_out"]
    assert all(it.startswith("tag ") for it in tags["columns"])
    assert (other["columns"], other["before"][0][:2]) == (["0", "1"], [[0, 0], [1, 1]])


def test_a_custom_leave_rule_may_hold_anything(simulator):
    data = held_by(page_of(watch("random", "popular", simulator, "session", leave=Upside)))
    assert hidden(data["episodes"][0], "state")["after"][0][0] == [None, None]
    assert hidden(data["episodes"][0], "probability", "draw")["after"][0][0] == [0.25]


def test_the_command(cli, simulator_folder, tmp_path):
    command = ("watch", "uniform", "planner", "--simulator", simulator_folder, "env.scenario=habit")
    code, out, _ = cli(*command, "--users", 2, "--out", "pages/habit.html", "--json")
    printed = json.loads(out)
    assert (code, printed.pop("out"), printed["task"]) == (0, "pages/habit.html", "retention")
    assert printed == held_by((tmp_path / "pages/habit.html").read_text(encoding="utf-8"))
    for wrong in (("--users", 0), ("--users", 101), ("--out", "a.csv"), ("env.nothing=1",)):
        code, _, error = cli(*command, *wrong)
        assert (code, error[:6]) == (2, "Error:")


@pytest.mark.every_commit
def test_the_page_steps_through_requests_and_keeps_text_as_text(browser, simulator, tmp_path):
    settings = BOREDOM | {"scenario": ["boredom", Tally]}
    data = watch("myopic_oracle", "planner", simulator, "session", **settings)
    for features in data["items"].values():
        features["tag"].append(MARKUP)
    (file := tmp_path / "session.html").write_text(page_of(data, a=MARKUP), encoding="utf-8")
    page, errors, addresses = browser.new_page(), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: addresses.append(request.url))
    page.goto(file.as_uri())

    user = max(range(8), key=lambda it: min(map(len, data["episodes"][it]["requests"])))
    requests = data["episodes"][user]["requests"]
    page.locator("#users button").nth(user).click()
    page.keyboard.press("ArrowRight")
    page.click("#next")
    assert page.inner_text("#position").startswith("Request 3 of")
    for side, name in enumerate("ab"):
        shown = page.locator(f"#sides .{name} .slate td:first-child").all_inner_texts()
        assert [it.removesuffix(" repeat") for it in shown] == requests[side][2]["items"]
    page.locator("#timeline .a .policy td").nth(len(requests[0]) - 1).click()
    assert "The user leaves" in page.inner_text("#sides .a")
    for part in ("h1", "#sides .a .slate", "#sides .a .state"):
        assert MARKUP in page.inner_text(part)
    assert (page.locator("img").count(), errors, addresses) == (0, [], [file.as_uri()])


@pytest.mark.every_commit
def test_the_page_shows_titles_as_text(browser, dataset, tmp_path):
    titles = {
        str(item_id): f"{MARKUP} {item_id}" if index % 2 else ""
        for index, item_id in enumerate(dataset.item_ids)
    }
    titled = fit_dataset(replace(dataset, item_titles=pd.Index([*titles.values()])))
    data = watch("random", "popular", titled, "session", users=1, scenario=Tally)
    assert data["titles"] == {item: titles[item] for item in data["items"] if titles[item]}
    file = tmp_path / "session.html"
    file.write_text(page_of(data), encoding="utf-8")
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(file.as_uri())

    slates = [item for requests in data["episodes"][0]["requests"] for item in requests[0]["items"]]
    assert {bool(titles[item]) for item in slates} == {True, False}
    shown = page.locator("#sides .slate td:first-child").all_inner_texts()
    assert [text.removesuffix(" repeat") for text in shown] == [
        f"{titles[item]} ({item})" if titles[item] else item for item in slates
    ]
    assert re.search(rf"{re.escape(MARKUP)} (\d+) \(item \1\)", page.inner_text("#sides .a .state"))
    assert (page.locator("img").count(), errors) == (0, [])
    assert page.title() == "a and b, request by request"
