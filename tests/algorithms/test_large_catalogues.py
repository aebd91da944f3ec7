"""Retrieval through the index, and the learners that use it."""

from dataclasses import replace

import pytest
import torch

import kuaisim
from kuaisim.algorithms.common.item_scorer import ItemScorer
from kuaisim.algorithms.registry import ALGORITHMS
from kuaisim.policies.saved import SavedPolicy
from kuaisim.ranking.index import ItemIndex
from kuaisim.ranking.item_lists import repeated, within
from kuaisim.ranking.topk import TopKRanker
from kuaisim.simulator.observation import ITEMS, PADDING, WIDTH
from tests.helpers import ONLINE_BASELINES, generator, train_without_ray, untrained


@pytest.fixture(scope="module")
def large(simulator):
    """A catalogue of 60,001 items, whose vectors are scattered around the fitted ones."""
    catalogue, randomness = simulator.catalogue, generator()
    copies = torch.randint(catalogue.n_items, (60_001,), generator=randomness)
    vectors = catalogue.item_vectors[copies]
    vectors += 0.5 * vectors.std(0) * torch.randn(vectors.shape, generator=randomness)
    counts = torch.rand(len(copies), generator=randomness)
    return replace(catalogue, item_ids=range(len(copies)), item_vectors=vectors, item_counts=counts)


def test_the_index_finds_the_best_unseen_items(large):
    queries, observation = (
        torch.randn(200, 32, generator=generator()),
        torch.full((200, WIDTH), PADDING),
    )
    exact, index = TopKRanker(large.item_vectors), ItemIndex(large)
    observation[:, ITEMS.stop - 3 : ITEMS.stop] = exact(queries, observation, 3)
    found = index(queries, observation, 6)
    assert within(exact(queries, observation, 6), found).float().mean() >= 0.95
    assert not (within(found, observation[:, ITEMS]) | repeated(found)).any()
    assert index.search(queries[:2], large.n_items).sort().values.diff().eq(1).all()


def test_a_scorer_keeps_its_size_and_finds_an_item_by_its_learned_offset(large):
    scorer = ItemScorer(large, indexed=True)
    assert sum(it.numel() for it in scorer.state_dict().values()) < 150_000
    favourite = large.item_counts.argmax()
    scorer.own.data[scorer.rows(favourite), -1] = 100
    queries = scorer.queries(torch.randn(200, 64, generator=generator()))
    best, _ = scorer.best(queries, torch.full((200, WIDTH), PADDING), 6, None)
    assert (best[:, 0] == favourite).all()
    assert not repeated(best).any()
    assert within((queries @ scorer.items().T).topk(6).indices, best).float().mean() >= 0.95


def test_target_networks_share_the_items_table(simulator):
    ddpg = untrained(ALGORITHMS["ddpg"], simulator, "session")
    ours, theirs = (next(it.buffers()) for it in (ddpg.encoder, ddpg.targets["encoder"]))
    assert len(ours) > simulator.n_items
    assert ours is theirs


@pytest.mark.learning
@pytest.mark.parametrize(
    ("name", "task"),
    [it for it in ONLINE_BASELINES if ALGORITHMS[it[0]].action_kind in ("slate", "hyper")],
)
def test_a_learner_that_ranks_items_learns_and_is_stored_with_an_index(
    simulator, tmp_path, name, task
):
    kind, given = ALGORITHMS[name], {"retrieval": "indexed"}
    action = untrained(kind, simulator, task).problem.action
    algorithm = train_without_ray(
        kind, kuaisim.make(task, simulator, users=128, action=action, **given), 16_000
    )
    origin = {"task": task, "env": given, "evaluation": {"users": 512}}
    SavedPolicy.assemble(name, algorithm, algorithm.state_dict(), origin).save(tmp_path)
    policy, metric = kuaisim.load_policy(tmp_path), kuaisim.envs.registry.TASKS[task].primary_metric
    learned = kuaisim.evaluate(policy, simulator, task).metrics[metric]
    assert learned["low"] > kuaisim.evaluate("random", simulator, task).metrics[metric]["high"]
    allowed = simulator.item_ids[:9].tolist()
    assert {*policy.recommend(simulator.user_ids[0], k=5, candidates=allowed)} < {*allowed}


def test_an_index_is_refused_beside_candidates(simulator):
    with pytest.raises(kuaisim.InputError, match="always ranked exactly"):
        kuaisim.make("session", simulator, retrieval="indexed", candidates={"last_days": 3})


def test_a_policy_that_was_trained_without_the_index_keeps_exact_rankings(simulator, monkeypatch):
    ddpg, origin = (
        untrained(ALGORITHMS["ddpg"], simulator, "session"),
        {"task": "session", "env": {}, "evaluation": {}},
    )
    policy = SavedPolicy.assemble("ddpg", ddpg, ddpg.state_dict(), origin)
    exact = kuaisim.evaluate(policy, simulator, "session", users=8).metrics
    monkeypatch.setattr("kuaisim.ranking.index.MOST_EXACT_ITEMS", 10)
    monkeypatch.setattr(ItemIndex, "search", None)  # Any search of an index now fails.
    assert kuaisim.evaluate(policy, simulator, "session", users=8).metrics == exact
    with pytest.raises(TypeError):
        kuaisim.evaluate(policy, simulator, "session", users=8, retrieval="indexed")
