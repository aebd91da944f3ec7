"""Every kind of policy under `env.candidates`."""

import json
import sys
from itertools import permutations
from types import ModuleType

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch

import kuaisim
from kuaisim.algorithms.a2c import A2C
from kuaisim.algorithms.base import Exploration
from kuaisim.algorithms.cf import CF
from kuaisim.algorithms.registry import ALGORITHMS
from kuaisim.envs.registry import TASKS
from kuaisim.envs.trajectories import Trajectories
from kuaisim.evaluation.evaluate import evaluation_env
from kuaisim.policies.base import Situation
from kuaisim.policies.registry import BASELINES as BASELINES_OF
from kuaisim.policies.resolve import resolve
from kuaisim.policies.saved import SavedPolicy
from kuaisim.ranking.candidates import Candidates
from kuaisim.simulator.observation import ITEMS, USER
from tests.helpers import (
    BASELINES,
    candidate_table,
    exact_log_prob,
    generator,
    random_mask,
    train_without_ray,
    untrained,
)

pytestmark = pytest.mark.filterwarnings("ignore::kuaisim.core.errors.ResultWarning")


def saved(name, algorithm, task, **env):
    origin = {"task": task, "env": env, "evaluation": {"users": 16}}
    return SavedPolicy.assemble(name, algorithm, algorithm.state_dict(), origin)


def best_first(simulator):
    rates = simulator.catalogue.item_rates[:, 0]
    return simulator.item_ids[rates.argsort(descending=True, stable=True)]


def by_rate(simulator, asked=None, most=10**9):
    """A ranker that ignores `requests.candidates`, and otherwise copies `best_rate`."""
    order = best_first(simulator)

    def rank(requests):
        if asked is not None:
            asked.append(requests)
        if requests.slate_size > most:
            raise ValueError("too long")
        seen = requests.history["item_id"]
        return [
            order[~np.isin(order, seen[seen.index == row])][: requests.slate_size]
            for row in range(len(requests.user_ids))
        ]

    return resolve(rank, simulator, "session")


def score_table(simulator, mask):
    rates = simulator.catalogue.item_rates[:, 0].double()
    return candidate_table(simulator, mask).assign(score=rates[mask.nonzero()[:, 1]].numpy())


def scenario_for(policy, task):
    return (
        {"scenario": "habit" if task == "retention" else "boredom"}
        if policy.name == "planner"
        else {}
    )


def every_policy(simulator, task):
    yield from (resolve(name, simulator, task) for name in BASELINES_OF[task].policies)
    for name in (name for name, fitting in BASELINES if fitting == task):
        yield saved(name, untrained(ALGORITHMS[name], simulator, task), task)
    yield by_rate(simulator)
    yield resolve(score_table(simulator, random_mask(simulator, 9)), simulator, task)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("seed", range(3))
def test_no_policy_shows_a_disallowed_item(simulator, task, seed):
    mask = random_mask(simulator, seed)
    table = candidate_table(simulator, mask)
    if seed == 2:
        mask = (torch.arange(simulator.n_items) % 17 == 0).expand_as(mask)
        table = pd.DataFrame({"item_id": simulator.item_ids[mask[0]]})
    settings = {"users": 24, "seed": seed, "candidates": table}
    settings |= {"sessions": 2} if task == "retention" else {}
    for policy in every_policy(simulator, task):
        env = evaluation_env(policy, simulator, task, **settings, **scenario_for(policy, task)).env
        rollout = Trajectories.play(env, policy.acting_in(env))
        assert mask[rollout.users[:, None], rollout.slates][rollout.shown].all(), policy
        assert (rollout.slates[rollout.shown].sort().values.diff() > 0).all(), policy
        assert env.replaced_items == 0, policy


@pytest.mark.parametrize("task", TASKS)
def test_restrict_puts_however_few_candidates_first(simulator, task):
    for policy in every_policy(simulator, task):
        env = evaluation_env(policy, simulator, task, users=16, **scenario_for(policy, task)).env
        act, observation = policy.acting_in(env), env.reset()
        users, start = observation[:, USER].long(), env.snapshot()
        for seed in range(2):
            mask = torch.zeros(simulator.catalogue.n_users, simulator.n_items, dtype=torch.bool)
            mask[users] = torch.rand(16, simulator.n_items, generator=generator(seed)) < 0.01
            mask[users[0]] = False
            env.restore(start)
            env.restrict(Candidates.of_pairs(*mask.nonzero().T, *mask.shape))
            slates = env.step(act(observation)).slate
            first = torch.arange(6) < mask[users].sum(1, keepdim=True)
            assert torch.equal(mask[users[:, None], slates], first), policy
            assert slates.min() >= 0


@pytest.mark.parametrize(("name", "task"), [it for it in BASELINES if it[1] != "retention"])
def test_a_learner_explores_among_the_candidates(simulator, name, task):
    kind, table = ALGORITHMS[name], candidate_table(simulator, random_mask(simulator, 0))
    action = "slate" if kind.action_kind == "slate" else "hyper"
    env = kuaisim.make(task, simulator, users=16, action=action, candidates=table)
    settings = {"warmup": 0} if kind.learns_from == "replay" else {}
    algorithm = train_without_ray(kind, env, 256, **settings)
    assert env.replaced_items == 0
    assert all(weights.isfinite().all() for weights in algorithm.parameters())


@pytest.mark.learning
@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("cf", "listwise"),
        ("prm", "listwise"),
        ("listcvae", "listwise"),
        ("a2c", "session"),
        ("ddpg", "session"),
    ],
)
def test_a_learner_learns_under_candidates(truth, name, task):
    mask = torch.rand(truth.catalogue.n_users, truth.n_items, generator=generator()) < 0.4
    kind, table = ALGORITHMS[name], candidate_table(truth, mask)
    action = "slate" if kind.action_kind == "slate" else "hyper"
    env = kuaisim.make(task, truth, users=64, action=action, candidates=table)
    settings = {"updates_per_step": 2.5} if name == "listcvae" else {}
    policy = saved(name, train_without_ray(kind, env, 40_000, **settings), task)
    learned, random = (
        kuaisim.evaluate(it, truth, task, users=512, candidates=table).metrics[env.primary_metric]
        for it in (policy, "random")
    )
    assert learned["low"] > random["high"]


def test_a2c_draws_each_slate_with_the_probability_that_it_states(simulator):
    table = pd.DataFrame({"item_id": simulator.item_ids[:5]})
    a2c = untrained(A2C, simulator, "session", env={"candidates": table, "slate_size": 3})
    a2c.scorer.own.data[:, -1] = torch.randn(simulator.n_items, generator=generator()) / 2
    observation = kuaisim.make("session", simulator, users=1).reset()
    observation[:, ITEMS] = -1
    observation[0, ITEMS.stop - 5 : ITEMS.stop] = torch.tensor([2, 3, 3, 4, 99])
    slates = torch.tensor([[*head, last] for head in permutations((0, 1)) for last in (2, 3, 4)])
    with torch.no_grad():
        rows = observation.expand(6, -1)
        # The last slot takes one of the three seen candidates, whatever its score.
        stated = exact_log_prob(a2c, rows, slates).exp() / 3
        drawn = a2c.act(observation.expand(6000, -1), Exploration(generator(), None)).action
    assert stated.sum() == pytest.approx(1, abs=1e-5)
    assert (drawn[:, None] == slates).all(2).float().mean(0) == pytest.approx(stated, abs=0.02)


def test_random_is_uniform_over_the_unseen_candidates(simulator):
    table = pd.DataFrame({"item_id": simulator.item_ids[0:40:2]})
    env = kuaisim.make("session", simulator, users=2000, candidates=table)
    observation = env.reset()
    observation[:, ITEMS] = torch.arange(50) % 10
    counts = (
        resolve("random", simulator, "session").acting_in(env)(observation).flatten().bincount()
    )
    assert counts[:10].sum() == 0
    assert scipy.stats.chisquare(counts[10::2]).pvalue > 0.001


def test_a_table_and_a_function_find_the_best_candidates_however_deep(simulator):
    table, asked = pd.DataFrame({"item_id": best_first(simulator)[-100:]}), []
    everything = random_mask(simulator, 0).fill_(True)
    expected, *others = (
        kuaisim.evaluate(it, simulator, "session", users=16, candidates=table, repeats="allowed")
        for it in ("best_rate", score_table(simulator, everything), by_rate(simulator, asked))
    )
    assert [(it.metrics, it.notes) for it in others] == [(expected.metrics, [])] * 2
    sizes = [requests.slate_size for requests in asked]
    assert (sizes[0], sizes) == (6, sorted(sizes))
    assert len(asked[0].item_ids) == simulator.n_items
    assert [{*ids} for ids in asked[0].candidates] == [{*table["item_id"]}] * 16


def test_a_function_that_gives_only_short_lists_is_filled_up(simulator):
    table = pd.DataFrame({"item_id": best_first(simulator)[-110:]})
    ours, popular = (
        kuaisim.evaluate(it, simulator, "listwise", users=16, candidates=table)
        for it in (by_rate(simulator, most=6), "popular")
    )
    assert ours.metrics == popular.metrics
    assert ours.notes[0].endswith("asked for 96 items: ValueError('too long')")
    assert ours.notes[1].startswith("100.0% of the items shown are popular ones")


def test_a_function_that_ranks_its_candidates_is_asked_once(simulator, monkeypatch):
    module, sizes = ModuleType("aware"), []
    module.rank = lambda requests: sizes.append(requests.slate_size) or requests.candidates
    module.wrong = lambda requests: [["gone"] for _ in requests.user_ids]
    monkeypatch.setitem(sys.modules, "aware", module)
    settings = {"candidates": candidate_table(simulator, random_mask(simulator, 0)), "users": 8}
    result = kuaisim.evaluate("aware:rank", simulator, "listwise", repeats="allowed", **settings)
    assert (sizes, result.notes) == ([6] * 5, [])
    with pytest.raises(kuaisim.InputError, match="Return the log's own ids"):
        kuaisim.evaluate("aware:wrong", simulator, "listwise", **settings)


def test_a_table_gives_its_own_scores(simulator):
    observation = kuaisim.make("session", simulator, users=2).reset()
    user = simulator.user_ids[observation[1, USER]]
    values = [1 + 1e-12, 1.0, 1.0]
    table = pd.DataFrame(
        {"user_id": user, "item_id": simulator.item_ids[[7, 3, 5]], "score": values}
    )
    rows, items = torch.tensor([1, 1, 0, 1, 1]), torch.tensor([3, 7, 7, 5, 4])
    scores = resolve(table, simulator, "session").order(
        Situation(observation, rows, 6), rows, items
    )
    assert scores.tolist() == [1, 1 + 1e-12, -np.inf, 1, -np.inf]


@pytest.mark.parametrize(("most", "last"), [(10**9, -200), (6, -np.inf)])
def test_a_function_scores_minus_the_rank(simulator, most, last):
    observation, asked = kuaisim.make("session", simulator, users=3).reset(), []
    observation[:, ITEMS] = -1
    ranker, ids = by_rate(simulator, asked, most), best_first(simulator)[[4, 0, 200, 4]]
    items = simulator.catalogue.item_indices(ids)
    situation = Situation(observation, torch.arange(3), 6)
    scores = ranker.order(situation, torch.tensor([2, 0, 2, 2]), items)
    assert (scores.dtype, scores.tolist()) == (torch.float64, [-4, 0, last, -4])
    assert [{*it} for it in asked[-1].candidates] == [{ids[1]}, {ids[0], ids[2]}]
    assert len(ranker.notes()) == (most == 6)
    assert len(ranker.order(situation, items[:0], items[:0])) == 0


def test_the_share_of_replaced_items_is_noted(simulator):
    table = pd.DataFrame({"item_id": simulator.item_ids[4:200]})
    slates = torch.arange(6).expand(32, -1)
    result = kuaisim.evaluate(lambda _: slates, simulator, "session", users=32, candidates=table)
    assert [note[:26] for note in result.notes] == ["66.7% of the items that th"]


def test_a_saved_policy_opens_without_the_file_of_its_run(simulator, tmp_path):
    file = tmp_path / "c.csv"
    pd.DataFrame({"item_id": simulator.item_ids[:6]}).to_csv(file)
    cf = untrained(CF, simulator, "listwise", env={"candidates": file})
    saved("cf", cf, "listwise", candidates=str(file)).save(tmp_path / "policy")

    def coverage(**settings):
        result = kuaisim.evaluate(tmp_path / "policy", simulator, "listwise", **settings)
        return result.metrics["request/coverage"]["mean"]

    assert coverage() == 6
    file.unlink()
    assert len(kuaisim.load_policy(tmp_path / "policy").recommend(simulator.user_ids[0])) == 6
    assert coverage(candidates=None) > 6
    with pytest.raises(kuaisim.InputError, match=r"env\.candidates=null"):
        coverage()


def test_the_commands_and_compare_take_the_setting(cli, simulator, simulator_folder):
    table = pd.DataFrame({"item_id": simulator.item_ids[:6]})
    table.to_csv("c.csv")
    options = "--simulator", simulator_folder, "--task", "listwise", "--users", 8
    for command in (("evaluate", "popular"), ("compare", "popular", "random", "--refits", 0)):
        assert "candidates=c.csv" in cli(*command, *options, "env.candidates=c.csv")[1]
        document = json.loads(cli(*command, *options, "env.candidates=c.csv", "--json")[1])
        assert document["env"]["candidates"] == "c.csv"
        assert "only 6 candidates" in document["notes"][0]
    result = kuaisim.compare(
        "popular", "random", simulator, "listwise", users=8, candidates=table, refits=0
    )
    assert result.b == document["b"]
