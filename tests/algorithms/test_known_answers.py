"""Each learner on a tiny task whose best policy is known."""

import pytest
import torch

import kuaisim
from examples.gspo import GSPO
from examples.reinforce import Reinforce
from kuaisim.algorithms.registry import ALGORITHMS
from kuaisim.algorithms.training.collected import LoggedRequests
from kuaisim.algorithms.training.offline import StoredRequests
from kuaisim.algorithms.training.trainer import Trainer
from kuaisim.core.devices import CPU
from kuaisim.data.dataset import split_rows
from kuaisim.data.history import Histories
from kuaisim.envs.listwise import ListwiseEnv
from kuaisim.envs.metrics import lift
from kuaisim.envs.retention import RetentionEnv, RetentionSettings
from kuaisim.envs.rng import Purpose
from kuaisim.envs.session import SessionEnv, SessionSettings
from kuaisim.envs.step import Outcome
from kuaisim.policies.saved import SavedPolicy
from kuaisim.simulator.fit import catalogue_of
from kuaisim.simulator.observation import FEEDBACK, REQUEST, USER
from tests.helpers import altered, generator, train_without_ray, untrained

QUICK = {"batch_size": 128, "tau": 0.05}

pytestmark = pytest.mark.learning


def is_even(items):
    return items % 2 == 0


@pytest.fixture(scope="module")
def planted(truth, dataset):
    """Users with no history, and items whose first coordinate says whether they are even."""
    vectors = 0.1 * catalogue_of(dataset, split_rows(dataset), "paper").item_vectors
    vectors[:, 0] = is_even(torch.arange(truth.n_items)) * 2.0 - 1
    return altered(truth, truth.histories.select(slice(0)), item_vectors=vectors)


class DelayedReward(SessionEnv):
    """Two requests. In the first, even items pay 0.3 at once, and odd ones pay 1 in the second."""

    def _initial_state(self, users):
        return {"owed": torch.zeros(len(users))}

    def _outcome(self, l_reward, feedback):
        observation = self.cohort.observation
        second = observation[:, REQUEST] == 1
        bait = is_even(observation[:, FEEDBACK.start - 6 : FEEDBACK.start]).float().mean(1)
        reward = torch.where(second, self._task_state["owed"], 0.3 * bait)
        self._task_state = {"owed": 1 - bait}
        return Outcome(reward, second, second, torch.zeros(self.users, dtype=torch.int64))


@pytest.mark.parametrize(("gamma", "bait_share"), [(0.9, 0), (0, 1)])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ddpg", {**QUICK, "noise": 0.3, "actor_lr": 1e-4, "critic_lr": 4e-4}),
        ("td3", {**QUICK, "noise": 0.3}),
        ("hac", {**QUICK, "noise": 0.3, "supervision": 1}),
        ("sac", {**QUICK, "actor_lr": 1e-3, "critic_lr": 1e-3, "target_entropy": -1}),
        ("a2c", {"batch_size": 128, "gae_lambda": 0}),
        ("ppo", {"gae_lambda": 0}),
        ("slateq", {**QUICK, "noise": 0.3}),
        ("topk_reinforce", {"batch_size": 128}),
        (
            "slot_ppo",
            {
                "gae_lambda": 0,
                "shortlist": 24,
                "entropy": 0.5,
                "sharpness": 1,
                "steps_per_sync": 2,
                "minibatches": 2,
                "noise": 1,
                "lr": 1e-3,
            },
        ),
        ("reinforce", {}),
        ("grpo", {"steps_per_sync": 2, "batch_size": 128, "encoder": "pooled"}),
    ],
)
@pytest.mark.every_commit
def test_a_session_learner_waits_for_a_late_reward_unless_it_is_myopic(
    planted, name, settings, gamma, bait_share
):
    kind = (ALGORITHMS | {"reinforce": Reinforce})[name]
    action = "slate" if kind.action_kind == "slate" else "hyper"
    env = DelayedReward(planted, SessionSettings(), users=64, seed=0, action=action, autoreset=True)
    if name in ("slateq", "topk_reinforce", "slot_ppo", "grpo"):
        # These credit each item with its own clicks, which have no part in this task's reward.
        show = env.cohort.show
        env.cohort.show = lambda *slates: 0 * show(*slates)
    algorithm = train_without_ray(kind, env, 25_000, gamma=gamma, **settings)
    observation = env.reset()
    action = algorithm.act(observation).action
    assert is_even(env.step(action).slate).float().mean() == pytest.approx(bait_share, abs=0.05)
    if name == "ddpg":
        value = algorithm.critic(algorithm.encoder(observation), action).mean().item()
        assert value == pytest.approx(0.3 if bait_share else gamma, abs=0.15)


class LateReturn(RetentionEnv):
    """Two requests, of which only the first has a say in the return day."""

    def _outcome(self, l_reward, feedback):
        first = self.cohort.observation[:, REQUEST] == 0
        return super()._outcome(2 * l_reward * first, feedback)


@pytest.mark.parametrize("lambda_", [3, -3])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("cem", {"batch_size": 4000}),
        ("td3", QUICK),
        ("rlur", {**QUICK, "immediate_weight": 0}),
        ("sac", {**QUICK, "updates_per_step": 0.5}),
        ("ppo", {"steps_per_sync": 4}),
    ],
)
def test_a_retention_learner_gives_up_clicks_only_where_they_drive_users_away(
    truth, name, settings, lambda_
):
    rules = RetentionSettings(sessions=1, requests=2, lambda_=lambda_)
    env = LateReturn(truth, rules, users=128, seed=0, action="fusion", autoreset=True)
    algorithm = train_without_ray(ALGORITHMS[name], env, 80_000, **settings)

    def first_reward(policy):
        scored = kuaisim.evaluate(policy, truth, "retention", users=512, sessions=1, requests=1)
        return scored.metrics["request/avg_l_reward"]["mean"]

    learned = first_reward(lambda seen: algorithm.act(seen).action)
    clicks = torch.eye(7)[0].expand(512, -1) * lambda_ / abs(lambda_)
    random, best = first_reward("random"), first_reward(lambda seen: clicks)
    assert (learned - random) / (best - random) > 0.6


@pytest.mark.parametrize("sign", [1, -1])
def test_gfn4retention_follows_the_reward_that_flows_through_a_session(truth, sign):
    env = kuaisim.make("retention", truth, users=128, sessions=1, requests=3)
    # With the default alpha the reward is a small part of the flow, and the result varies by seed.
    algorithm = train_without_ray(
        ALGORITHMS["gfn4retention"], env, 100_000, alpha=5, reward={"is_click": sign}
    )

    def clicks(policy):
        scored = kuaisim.evaluate(policy, truth, "retention", users=512, sessions=1, requests=1)
        return scored.metrics["behaviour/is_click_rate"]["mean"]

    learned, random = clicks(lambda seen: algorithm.act(seen).action), clicks("random")
    best = clicks(lambda seen: sign * torch.eye(7)[0].expand(512, -1))
    assert (learned - random) / (best - random) > 0.6


def scored_slot_ppo(simulator, scenario, gamma, steps, users):
    settings = {"leave": "probabilistic", "scenario": scenario}
    env = kuaisim.make("session", simulator, users=128, **settings)
    learned = train_without_ray(ALGORITHMS["slot_ppo"], env, steps, gamma=gamma)
    origin = {"task": "session", "env": {}}
    saved = SavedPolicy.assemble("slot_ppo", learned, learned.state_dict(), origin)
    return kuaisim.evaluate(saved, simulator, "session", users=users, **settings)


def test_slot_ppo_spreads_topics_only_if_it_looks_ahead(truth):
    def over_limit(gamma):
        scenario = {"filter_bubble": {"window": 1, "limit": 2}}
        scored = scored_slot_ppo(truth, scenario, gamma, steps=40_000, users=128)
        return scored.metrics["scenario/filter_bubble/over_limit"]["mean"]

    assert over_limit(0.9) < 0.05 < 0.2 < over_limit(0)


def test_slot_ppo_avoids_clickbait_only_if_it_looks_ahead(simulator):
    def scores(gamma):
        scenario = {"clickbait": {"gain": 1.5, "trace": 1}}
        return scored_slot_ppo(simulator, scenario, gamma, steps=60_000, users=512).per_user

    lifts = lift(scores(0.97), scores(0))
    assert lifts["scenario/clickbait/satisfaction"]["low"] > 0
    assert lifts["session/total_reward"]["low"] > 0


class PlantedTastes:
    """Users of one kind click only even items, and the others only odd ones."""

    def __init__(self, simulator, action="slate"):
        super().__init__(
            simulator, self.settings_type(rho=0), users=64, seed=0, action=action, autoreset=True
        )
        self.kinds = simulator.catalogue.user_attributes.one_hot()[:, 0] > 0
        show = self.cohort.show

        def planted(slates, *others):
            liked = self.liked(self.cohort.observation, slates)
            clicked = liked & (self.cohort.noise(Purpose.DRIFT, 6) < 0.9)
            return torch.zeros_like(show(slates, *others)) + clicked[..., None] * torch.eye(7)[0]

        self.cohort.show = planted

    def liked(self, observation, slates):
        return is_even(slates) == self.kinds[observation[:, USER], None]


class TwoTastes(PlantedTastes, ListwiseEnv):
    pass


class TwoTastesInSessions(PlantedTastes, SessionEnv):
    pass


LISTWISE_LEARNERS = [
    ("cf", {}),
    ("prm", {"candidates": 12}),
    ("listcvae", {"updates_per_step": 2.5}),
    ("gfn4rec", {}),
]


@pytest.mark.parametrize(("name", "settings"), LISTWISE_LEARNERS)
def test_a_listwise_learner_finds_each_users_planted_preference(planted, name, settings):
    env = TwoTastes(planted)
    assert 0.2 < env.kinds.float().mean() < 0.8
    algorithm = train_without_ray(ALGORITHMS[name], env, 40_000, batch_size=128, **settings)
    observation = env.reset()
    assert env.liked(observation, algorithm.act(observation).action).float().mean() > 0.95


@pytest.mark.parametrize(("name", "settings"), LISTWISE_LEARNERS)
def test_a_listwise_learner_fills_a_long_session_with_new_items_that_the_user_likes(
    planted, name, settings
):
    env = TwoTastesInSessions(planted)
    steps = 40_000 if name == "listcvae" else 20_000
    algorithm = train_without_ray(ALGORITHMS[name], env, steps, batch_size=128, **settings)
    first = observation = env.reset()
    slates = []
    for _ in range(12):  # These 72 items are more than the history holds.
        slates.append(algorithm.act(env.with_session(observation)).action)
        step = env.step(slates[-1])
        observation = step.observation
        assert not step.terminated.any()  # A user who clicked nothing would leave after 10.
    shown = torch.cat(slates, 1)
    assert env.liked(first, shown).float().mean() > 0.95
    assert {len(items.unique()) for items in shown} == {72}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [(ALGORITHMS["grpo"], {}), (ALGORITHMS["grpo"], {"levels": 3}), (GSPO, {})],
)
def test_grpo_finds_each_users_planted_preference(planted, kind, settings):
    env = TwoTastes(planted)
    algorithm = train_without_ray(kind, env, 20_000, batch_size=64, kl=0.1, **settings)
    observation = env.reset()
    assert env.liked(observation, algorithm.act(observation).action).float().mean() > 0.95


@pytest.mark.parametrize("name", ["sasrec", "tiger"])
def test_a_supervised_learner_finds_the_liked_item_that_follows_the_last_liked_one(planted, name):
    """Each user likes four items in a row of one cycle, and between them passes over others."""
    randomness, users = generator(), planted.catalogue.n_users
    cycle = torch.randperm(200, generator=randomness)[:20]
    liked = cycle[(torch.randint(20, (users, 1), generator=randomness) + torch.arange(4)) % 20]
    passed = 200 + (torch.randint(8, (users, 1), generator=randomness) + torch.arange(4)) % 8
    items = torch.stack([liked, passed], 2).flatten()
    feedback = (items < 200)[:, None] & (torch.arange(7) == 0)
    log = Histories(users, torch.arange(users).repeat_interleave(8), items, feedback)
    rows = LoggedRequests.of_log(log, log.positions, torch.arange(len(log)), 6)
    algorithm = untrained(
        ALGORITHMS[name], planted, "session", encoder={"name": "sasrec", "length": 8}
    )
    data = StoredRequests(1, lambda _: rows, 6, False, CPU, [])
    Trainer(algorithm.for_learning(0), data, seed=0).train(30)

    later = rows.select((log.positions > 0) & (items < 200))
    assert (algorithm.act(later.observation).action[:, :1] == later.slate).float().mean() > 0.95
    before_passed = rows.select(log.positions == 1)
    assert (algorithm.act(before_passed.observation).action[:, 0] < 200).all()


def test_prms_reranker_finds_what_a_frozen_first_stage_cannot(planted):
    env = TwoTastes(planted)
    env.kinds.fill_(True)
    prm = train_without_ray(ALGORITHMS["prm"], env, 15_000, lr=1e-12, noise=1, reranker_rows=16)
    observation = env.reset()
    with torch.no_grad():
        prm.scorer.head.weight[0] = 0  # So the first stage is blind to the planted coordinate.
    decision = prm.act(observation)
    assert is_even(decision.extras["shortlist"]).float().mean() < 0.7
    assert is_even(decision.action).float().mean() > 0.95


@pytest.mark.parametrize(
    "encoder", ["transformer", "topics", {"name": "gru", "length": 6}, "examples.encoder:Attention"]
)
def test_an_encoder_learns(planted, encoder):
    env = TwoTastes(planted)
    cf = train_without_ray(ALGORITHMS["cf"], env, 12_000, batch_size=32, encoder=encoder, lr=3e-3)
    observation = env.reset()
    assert env.liked(observation, cf.act(observation).action).float().mean() > 0.9


def test_ddpg_learns_personal_tastes_past_best_rate(truth):
    env = kuaisim.make("session", truth, action="hyper")
    ddpg = train_without_ray(ALGORITHMS["ddpg"], env, 200_000)
    learned = kuaisim.evaluate(lambda seen: ddpg.act(seen).action, truth, "session", action="hyper")
    best_rate = kuaisim.evaluate("best_rate", truth, "session")
    assert lift(learned.per_user, best_rate.per_user)["session/total_reward"]["low"] > 0


def test_other_reward_weights_change_what_is_learned(truth):
    def click_rate(**settings):
        env = kuaisim.make("listwise", truth, users=64)
        cf = train_without_ray(ALGORITHMS["cf"], env, 30_000, **settings)
        scored = kuaisim.evaluate(lambda seen: cf.act(seen).action, truth, "listwise", users=512)
        return scored.metrics["behaviour/is_click_rate"]["mean"]

    assert click_rate(reward={"is_click": -1}) < click_rate() / 2
