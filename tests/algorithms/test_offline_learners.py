import shutil
from copy import deepcopy

import pandas as pd
import pytest
import torch

import kuaisim
from kuaisim.algorithms.common.myopic import MyopicLearner
from kuaisim.algorithms.registry import ALGORITHMS
from kuaisim.algorithms.training.collected import LoggedRequests
from kuaisim.algorithms.training.offline import OfflineReader, stored_requests
from kuaisim.algorithms.training.trainer import Trainer
from kuaisim.data.history import Histories
from kuaisim.envs.metrics import lift
from kuaisim.envs.session import SessionEnv
from kuaisim.envs.users import eligible_users
from kuaisim.simulator.observation import ITEMS, USER
from tests.helpers import OFFLINE, untrained

pytestmark = pytest.mark.filterwarnings("ignore::kuaisim.core.errors.ResultWarning")


@pytest.fixture(scope="module")
def folder(simulator, tmp_path_factory):
    out = tmp_path_factory.mktemp("offline") / "data"
    return kuaisim.collect("popular", simulator, "session", out, episodes=2500, temperature=2).path


def opened(data, simulator, **env):
    return stored_requests(data, simulator, SessionEnv, SessionEnv.settings_on(simulator, env))


def trainer_of(name, data, simulator, env=None, **settings):
    algorithm = untrained(ALGORITHMS[name], simulator, "session", env=env, data=data, **settings)
    return Trainer(algorithm.for_learning(0), opened(data, simulator, **env or {}), seed=0)


def test_an_epoch_reads_each_request_once_in_whole_episodes(folder, simulator):
    data = opened(folder, simulator)
    parts = [data.part(number) for number in range(data.parts)]
    total, algorithm = (
        sum(map(len, parts)),
        untrained(ALGORITHMS["topk_reinforce"], simulator, "session", gamma=0.5, users=1),
    )
    reader = OfflineReader(data, algorithm, seed=0)
    batches = [reader.collect(total // 2), reader.collect(total - total // 2)]
    assert all(it["first"][0] and it["terminated"][-1] for it in batches)
    slates = torch.cat([it["slate"] for it in batches])
    assert sorted(slates.tolist()) == sorted(torch.cat([it.slate for it in parts]).tolist())
    assert torch.equal(batches[0]["discount"], 0.5 * ~batches[0]["terminated"])


def test_every_worker_of_a_replay_learner_reads_equally_many_rows(folder, simulator):
    algorithm = untrained(ALGORITHMS["cql"], simulator, "session", users=7)
    readers = [OfflineReader(opened(folder, simulator), algorithm, seed) for seed in (0, 1)]
    assert {len(it.collect(3)["reward"]) for it in readers for _ in range(4)} == {21}


def test_workers_that_read_whole_episodes_update_only_if_all_agree(folder, simulator):
    class OnSteps(ALGORITHMS["bc"]):
        learns_from = "steps"

    for agreed in (True, False):
        algorithm = untrained(OnSteps, simulator, "session").for_learning(0)
        trainer = Trainer(algorithm, opened(folder, simulator), 0, 0, lambda _, it=agreed: it)
        assert bool(trainer.train(1)) == agreed


def test_the_log_gives_only_the_training_rows_of_the_training_users(simulator):
    requests = opened("log", simulator, held_out_users=0.3).part(0)
    rows = simulator.histories.select(simulator.log.split.train)
    rows = rows.select(torch.isin(rows.users, eligible_users(rows.n_users, 0.3, evaluating=False)))
    assert torch.equal(requests.slate[:, 0], rows.items)
    assert torch.equal(requests.observation[:, USER].long(), rows.users)


def test_a_logged_rows_observation_holds_no_row_of_the_same_time():
    rows = Histories(1, torch.zeros(4).long(), torch.tensor([5, 6, 7, 8]), torch.ones(4, 1).bool())
    requests = LoggedRequests.of_log(rows, torch.tensor([0, 0, 2, 2]), torch.arange(4), 6)
    assert requests.observation[:, ITEMS.stop - 1].tolist() == [-1, -1, 6, 6]


@pytest.mark.parametrize("name", [*OFFLINE, "topk_reinforce"])
@pytest.mark.parametrize("source", ["log", "collected", "indexed"])
def test_training_takes_no_step_and_resumes_exactly(folder, simulator, monkeypatch, name, source):
    monkeypatch.delattr("kuaisim.envs.base.TaskEnv.step")
    small = {"users": 8, "batch_size": 16}
    if not issubclass(ALGORITHMS[name], MyopicLearner):
        small["gamma"] = 0.5
    if name in OFFLINE:
        small["warmup"] = 0
    data, env = (
        "log" if source == "log" else folder,
        {"retrieval": "indexed"} if source == "indexed" else {},
    )
    first, second = (trainer_of(name, data, simulator, env, **small) for _ in range(2))
    assert first.train(3)
    second.algorithm.load_state_dict(first.algorithm.state_dict())
    second.algorithm.optimizers["all"].load_state_dict(
        deepcopy(first.algorithm.optimizers["all"].state_dict())
    )
    second.restore(deepcopy(first.snapshot()))
    for trainer in (first, second):
        trainer.train(2)
    assert all(map(torch.equal, first.algorithm.parameters(), second.algorithm.parameters()))


def test_data_of_another_log_is_refused_and_another_env_is_noted(folder, simulator, personalised):
    with pytest.raises(kuaisim.InputError, match="a simulator of another log"):
        opened(folder, personalised)
    assert opened(folder, simulator).notes == []
    assert "collected with rho=0.2, unlike" in opened(folder, simulator, rho=0).notes[0]


def played(trainer, simulator, **env):
    act = trainer.algorithm.act
    return kuaisim.evaluate(lambda it: act(it).action, simulator, "session", users=512, **env)


@pytest.mark.learning
def test_the_offline_learners_beat_the_logging_policy_and_its_clone(folder, simulator):
    results = {}
    for name in ("bc", "sqn", "bcq", "cql", "topk_reinforce"):
        trainer = trainer_of(name, folder, simulator)
        trainer.train(60_000 // (256 * trainer.algorithm.settings.steps_per_sync))
        results[name] = played(trainer, simulator).per_user
    clone, popular = results.pop("bc"), kuaisim.evaluate("popular", simulator, "session", users=512)
    assert clone["reward"].mean() == pytest.approx(popular.per_user["reward"].mean(), rel=0.1)
    for name, found in results.items():
        assert lift(found, clone)["session/total_reward"]["low"] > 0, name


@pytest.mark.learning
@pytest.mark.parametrize(
    ("name", "loose", "strict"),
    [("cql", {"alpha": 0}, {"alpha": 1}), ("bcq", {"threshold": 1e-9}, {"threshold": 0.3})],
)
def test_the_constraint_keeps_a_learner_to_the_items_of_its_data(
    simulator, tmp_path, name, loose, strict
):
    worst = simulator.catalogue.item_rates[:, 0].argsort()[:60]
    table = pd.DataFrame({"item_id": simulator.item_ids[worst]})
    data = kuaisim.collect(
        "random", simulator, "session", tmp_path, episodes=500, candidates=table
    ).path
    shares = []
    for settings in (loose, strict):
        (trainer := trainer_of(name, data, simulator, **settings)).train(20)
        slates = trainer.algorithm.act(kuaisim.make("session", simulator).reset()).action
        shares.append(torch.isin(slates, worst).float().mean())
    assert shares[0] < 0.6 < 0.95 < shares[1]


@pytest.mark.integration
def test_an_offline_trial_is_marked_and_is_known_by_its_datas_content(shared_ray, lab, folder):
    changes = "user_steps=4096", f"algorithms={{cql: {{data: {folder}}}, bc: {{}}}}"
    rows = lab.run(*changes)["leaderboard"]
    assert {it["label"] for it in rows if it["offline"]} == {"cql", "bc"}
    shutil.copytree(folder, "moved")
    assert all(it["reused"] for it in lab.run(*changes, "algorithms.cql.data=moved")["runs"])
    assert "cql (offline)" in lab.cli("report", "e")[1]
