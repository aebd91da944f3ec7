"""`env.candidates`: the class, the table that it is read from, and the env that it restricts."""

import gymnasium
import pandas as pd
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st

import kuaisim
from kuaisim.ranking.candidates import Candidates
from kuaisim.ranking.topk import TopKRanker, top_unseen
from kuaisim.simulator.observation import ITEMS, USER, WIDTH
from tests.helpers import candidate_table, generator, random_actions, random_mask

pytestmark = pytest.mark.filterwarnings("ignore::kuaisim.core.errors.ResultWarning")


def of_mask(mask):
    return Candidates.of_pairs(*mask.nonzero().T, *mask.shape)


@given(st.integers(1, 200), st.floats(0, 1), st.booleans(), st.integers(0, 99))
def test_a_ranking_prefers_unseen_candidates_then_seen_ones(n_items, share, by_user, seed):
    randomness, size = generator(seed), min(6, n_items)
    mask = torch.rand(5, n_items, generator=randomness) < share
    mask = mask if by_user else mask[:1].expand(5, -1)
    candidates = (
        of_mask(mask) if by_user else Candidates.of_pairs(None, *mask[0].nonzero().T, 5, n_items)
    )
    observation = torch.zeros(40, WIDTH, dtype=torch.int32)
    observation[:, USER] = users = torch.randint(5, (40,), generator=randomness)
    observation[:, ITEMS] = torch.randint(-1, n_items, (40, 50), generator=randomness)
    everything, allowed = torch.arange(n_items).expand(40, -1), mask[users]
    assert torch.equal(candidates.mask(users), allowed)
    assert torch.equal(candidates.allows(users, everything), allowed)
    assert not candidates.allows(users, torch.full((40, 1), -1)).any()

    scores = torch.rand(40, n_items, generator=randomness).argsort().float()
    seen = (everything[:, :, None] == observation[:, None, ITEMS]).any(2)
    expected = (scores - 1000 * seen - 5000 * ~allowed).topk(size).indices
    ranker = TopKRanker(torch.eye(n_items))
    for slates in (
        top_unseen(scores, observation, size, candidates),
        ranker(scores, observation, size, candidates=candidates),
    ):
        usable = allowed.gather(1, expected)
        assert torch.equal(slates[usable], expected[usable])
        assert slates.min() >= 0
        assert (slates.sort().values.diff() > 0).all()


def test_a_million_items_take_no_matrix():
    users, items = torch.arange(10**6), torch.arange(10**6).flip(0)
    candidates = Candidates.of_pairs(users, items, 10**6, 10**6)
    assert candidates.allows(users[-2:], torch.tensor([[1], [1]])).tolist() == [[True], [False]]
    assert candidates.mask(torch.tensor([0, -1])).nonzero().tolist() == [[0, 10**6 - 1]]


@pytest.mark.parametrize("count", [5, 16, 41])
def test_a_sample_is_distinct_and_uniform(count):
    candidates = Candidates.of_pairs(None, 2 * torch.arange(count), 1, 100)
    drawn = candidates.sample(torch.zeros(3000), torch.rand(3000, 17, generator=generator()))
    assert {len({*row} - {-1}) for row in drawn.tolist()} == {min(count, 16)}
    assert scipy.stats.chisquare(drawn[drawn >= 0].bincount()[::2]).pvalue > 0.001


def test_a_file_a_uri_and_a_frame_give_the_same_candidates(simulator, tmp_path):
    mask = random_mask(simulator, 0)
    table = candidate_table(simulator, mask)
    pd.concat([table, table]).assign(note="x").to_csv(tmp_path / "c.csv", sep=";")
    table.to_parquet(tmp_path / "c.parquet")
    for setting in (table, tmp_path / "c.csv", (tmp_path / "c.parquet").as_uri()):
        env = kuaisim.make("session", simulator, candidates=setting, repeats="allowed")
        assert torch.equal(env.candidates.mask(torch.arange(len(mask))), mask)
        assert env.notes() == []
    assert kuaisim.make("session", simulator).candidates is None


def test_an_edited_file_is_read_again(simulator, tmp_path):
    for count in (7, 8):
        pd.DataFrame({"item_id": simulator.item_ids[:count]}).to_csv(tmp_path / "c.csv")
        assert (
            len(kuaisim.make("session", simulator, candidates=tmp_path / "c.csv").candidates)
            == count
        )


def test_what_is_not_used_is_counted(simulator):
    users, items = simulator.user_ids, simulator.item_ids
    rows = [(users[0], item) for item in items[:6]] + [(users[1], item) for item in items[:5]]
    rows += [(users[1], "gone"), (users[2], "gone"), ("nobody", items[0])]
    table = pd.DataFrame(rows, columns=["user_id", "item_id"]).astype(str)
    with pytest.warns(UserWarning, match="3 of the 14 candidates"):
        env = kuaisim.make("session", simulator, users=8, candidates=table)
    assert env.notes()[1].startswith("2 of the simulator's 3 users")
    assert env.notes()[2].startswith("The median user has only 6 candidates")
    assert env.reset()[:, USER].tolist() == [0] * 8
    brief = kuaisim.make("listwise", simulator, candidates=table, requests=1, slate_size=2)
    assert len(brief.notes()) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "there is no table of candidates"),
        ("", "is empty"),
        ("item_id\n", "has no rows below its header"),
        ("video\n1", "has no column item_id"),
        ("item_id\ngone", "no row of .* has an item of the simulator, such as"),
        ("user_id,item_id\nnobody,{item}", "and one of its users"),
        ("user_id,item_id\n,{item}", "row 1 below the header: user_id is empty"),
        ("item_id\n{item}\n{item}", "no user more than 1 of .* a slate needs 6"),
    ],
)
def test_a_table_with_nothing_usable_is_refused(simulator, tmp_path, text, message):
    if text is not None:
        (tmp_path / "c.csv").write_text(text.format(item=simulator.item_ids[0]))
    with pytest.raises(kuaisim.InputError, match=message):
        kuaisim.make("session", simulator, candidates=tmp_path / "c.csv")


@pytest.mark.parametrize("setting", [[1, 2], 7, ""])
def test_a_setting_that_is_no_table_is_refused(simulator, setting):
    with pytest.raises(kuaisim.InputError, match="candidates: expected the path"):
        kuaisim.make("session", simulator, candidates=setting)


def test_only_listed_users_are_drawn_on_each_side_of_the_held_out_split(simulator):
    mask = random_mask(simulator, 0)
    listed = {*mask.any(1).nonzero()[:, 0].tolist()}
    settings = {"candidates": candidate_table(simulator, mask), "held_out_users": 0.3}
    trained = {*kuaisim.make("session", simulator, **settings).reset()[:, USER].tolist()}
    evaluated = set()

    def policy(observation):
        evaluated.update(observation[:, USER].tolist())
        return torch.zeros(256, 6, dtype=torch.int64)

    kuaisim.evaluate(policy, simulator, "listwise", users=256, **settings)
    assert (trained | evaluated, trained & evaluated) == (listed, set())

    mask[list(evaluated)] = False
    settings["candidates"] = candidate_table(simulator, mask)
    with pytest.raises(kuaisim.InputError, match="have candidates for evaluation"):
        kuaisim.evaluate("random", simulator, "listwise", **settings)


def test_a_disallowed_item_gives_way_to_the_most_popular_unused_candidate(simulator):
    popular = simulator.catalogue.item_counts.argsort(descending=True, stable=True)
    table = pd.DataFrame({"item_id": simulator.item_ids[popular[10:20]]})
    env = kuaisim.make("session", simulator, users=1, slate_size=4, candidates=table)
    observation = env.reset()
    observation[:, ITEMS] = popular[11]
    slates = env.actions.slates(popular[None, [0, 15, 10, 1]], observation, None)
    assert torch.equal(slates, popular[None, [12, 15, 10, 13]])


@pytest.mark.parametrize(("task", "action"), [("session", "hyper"), ("retention", "fusion")])
def test_allowing_every_item_changes_no_slate(simulator, task, action):
    table, randomness = pd.DataFrame({"item_id": simulator.item_ids}), generator()
    envs = [
        kuaisim.make(task, simulator, users=8, action=action, candidates=given)
        for given in (None, table)
    ]
    assert torch.equal(*(env.reset() for env in envs))
    for _ in range(8):
        actions = random_actions(envs[0], randomness)
        assert torch.equal(*(env.step(actions).slate for env in envs))


def test_a_short_pool_is_standardised_over_its_own_items(simulator):
    table = pd.DataFrame({"item_id": simulator.item_ids[:20]})
    env = kuaisim.make("retention", simulator, users=1, candidates=table)
    env.reset()
    env.step(random_actions(env, generator()))
    pool = env.actions.state
    scores = pool["scores"][0, 0, pool["items"][0] >= 0]
    assert (len(scores), scores.mean(), scores.std(correction=0)) == pytest.approx(
        (20, 0, 1), abs=1e-4
    )


def test_gymnasium_takes_the_setting(simulator):
    table = pd.DataFrame({"item_id": simulator.item_ids[:20]})
    envs = gymnasium.make_vec("KuaiSim/Session-v0", 4, simulator=simulator, candidates=table)
    one = gymnasium.make(
        "KuaiSim/Session-v0", simulator=simulator, candidates=table, action="slate"
    )
    for env in (envs, one):
        env.reset(seed=0)
        assert env.step(env.action_space.sample())[-1]["slate"].max() < 20
