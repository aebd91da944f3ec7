import json

import numpy as np
import pandas as pd
import pytest
import torch

import kuaisim
from kuaisim.algorithms.registry import ALGORITHMS
from kuaisim.algorithms.training.collected import Collected
from kuaisim.core.seeding import derive_seed
from kuaisim.envs.features import Features
from kuaisim.envs.registry import TASKS
from kuaisim.evaluation.off_policy.convert import convert
from kuaisim.policies.saved import SavedPolicy
from tests.helpers import untrained

pytestmark = pytest.mark.filterwarnings("ignore::kuaisim.core.errors.ResultWarning")


@pytest.fixture(scope="module")
def written(simulator, tmp_path_factory):
    out = tmp_path_factory.mktemp("collected") / "a"
    return kuaisim.collect("best_rate", simulator, "session", out, episodes=60, epsilon=0.3)


def test_numpys_integers_are_taken_as_integers(simulator, tmp_path):
    kuaisim.collect(
        "random", simulator, "session", tmp_path, episodes=np.int64(3), seed=np.int64(1)
    )
    assert Collected(tmp_path).about["episodes"] == 3


def test_pandas_reads_the_rows_in_the_logs_ids(written, simulator):
    rows = pd.read_parquet(written.path)
    assert (len(rows), rows["episode"].nunique()) == (written.rows, 60)
    assert {*rows["item_id"]} <= {*simulator.item_ids}
    first = rows.query("position == 0")
    assert first["reward"].sum() / 60 == pytest.approx(written.mean_return)
    assert (first["terminated"] | first["truncated"]).sum() == 60
    uniform = 0.3 / simulator.n_items
    assert sorted({*first["propensity"]}) == pytest.approx([uniform, 0.7 + uniform])


@pytest.mark.parametrize(("policy", "task"), [("popular", "session"), ("click_only", "retention")])
def test_the_observations_that_are_read_back_are_those_of_the_env(
    simulator, tmp_path, policy, task
):
    kuaisim.collect(policy, simulator, task, tmp_path, episodes=9, seed=5)
    requests = Collected(tmp_path).part(0, simulator)
    seed = derive_seed(derive_seed(5, 0), "collection")
    # A collection's exploration may repeat an item, and that is shown as it was drawn.
    batch = {"users": 9, "seed": seed, "action": "slate", "autoreset": False}
    settings = TASKS[task].settings_on(simulator, {})
    env = TASKS[task](simulator, settings, **batch, replaces_repeats=False)
    observation, rows = env.reset(), requests.first.nonzero()[:, 0]
    while (active := env.active).any():
        assert torch.equal(requests.observation[rows][active], observation[active])
        step = env.step(requests.slate[rows])
        assert torch.equal(requests.final_observation[rows][active], step.observation[active])
        assert torch.equal(requests.reward[rows][active], step.reward[active])
        observation, rows = step.observation, rows + step.active


@pytest.mark.parametrize("name", ["best_rate", "myopic_oracle", "ddpg", "cql", "table"])
def test_a_low_temperature_mostly_shows_the_policys_own_first_item(simulator, tmp_path, name):
    policy = name
    if name in ALGORITHMS:
        algorithm = untrained(ALGORITHMS[name], simulator, "session")
        origin = {"task": "session", "env": {}, "evaluation": {}}
        policy = SavedPolicy.assemble(name, algorithm, algorithm.state_dict(), origin)
    elif name == "table":
        pairs = pd.MultiIndex.from_product([simulator.user_ids, simulator.item_ids[:20]])
        policy = pairs.to_frame(False, ["user_id", "item_id"]).assign(
            score=lambda it: it["item_id"]
        )
    firsts = []
    for out, given in (("a", {"epsilon": 0}), ("b", {"temperature": 0.05})):
        kuaisim.collect(
            policy, simulator, "listwise", tmp_path / out, episodes=40, requests=1, **given
        )
        firsts.append(pd.read_parquet(tmp_path / out).query("position == 0"))
    assert (firsts[0]["propensity"] == 1).all()
    assert (firsts[0]["item_id"] == firsts[1]["item_id"]).mean() > 0.6


def test_a_temperature_is_refused_for_a_policy_without_scores(simulator, tmp_path):
    with pytest.raises(kuaisim.InputError, match="Give an epsilon"):
        kuaisim.collect(
            "examples.ranker:second_chance", simulator, "session", tmp_path, temperature=1
        )
    assert not [*tmp_path.iterdir()]


def test_no_folder_is_overwritten(written, simulator, tmp_path):
    (tmp_path / "trajectories-02024.parquet").write_text("mine")
    for out, words in ((written.path, "already holds"), (tmp_path, "something else")):
        with pytest.raises(kuaisim.InputError, match=words):
            kuaisim.collect("popular", simulator, "session", out)
    with pytest.raises(kuaisim.InputError, match="not empty"):
        convert(written.path, "rllib", tmp_path)


def test_a_policy_is_its_own_target_under_a_scenario_and_with_long_slates(simulator, tmp_path):
    env = {"scenario": "clickbait", "held_out_users": 0.5, "slate_size": 30, "requests": 1}
    kuaisim.collect("best_fixed", simulator, "listwise", tmp_path, episodes=80, **env)
    found = kuaisim.estimate("best_fixed", tmp_path, epsilon=0.1)
    assert found.effective_sample_size == pytest.approx(80)


def test_a_changed_file_is_refused(simulator, tmp_path):
    kuaisim.collect("popular", simulator, "listwise", tmp_path, episodes=4)
    pd.read_parquet(tmp_path).assign(propensity=1.0).to_parquet(
        tmp_path / "trajectories-00000.parquet"
    )
    with pytest.raises(kuaisim.InputError, match=r"00000\.parquet is missing or has changed"):
        kuaisim.estimate("popular", tmp_path)


def test_the_commands_agree_on_the_logging_policys_value(cli, simulator_folder):
    common = "--epsilon", 0.5, "--json"
    arguments = "--simulator", simulator_folder, "--task", "listwise", "--episodes", 200
    collected = json.loads(cli("collect", "popular", *arguments, "--out", "a", *common)[1])
    assert (collected["rows"], collected["episodes"]) == (200 * 5 * 6, 200)
    found = json.loads(cli("estimate", "popular", "--log", collected["path"], *common)[1])
    assert found["effective_sample_size"] == pytest.approx(1000)
    assert found["warnings"] == []
    assert found["estimates"]["pdis"]["mean"] == pytest.approx(collected["mean_return"])
    assert found["estimates"]["ips"]["mean"] == pytest.approx(collected["mean_return"] / 5)
    assert found["refused"].keys() == {"iips", "pseudo_inverse"}
    assert "WARNING: The policy goes where" in cli("estimate", "random", "--log", "a")[1]


def test_minari_loads_an_export(written, simulator, tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    convert(written.path, "minari", tmp_path / "session-v0")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    dataset, requests = (
        minari.load_dataset("session-v0"),
        Collected(written.path).part(0, simulator),
    )
    assert (dataset.total_episodes, dataset.total_steps) == (60, written.requests)
    last, own = dataset[59], requests.select(requests.episodes == 59)
    assert np.array_equal(last.actions, own.slate)
    assert np.array_equal(last.rewards, own.reward)
    assert np.allclose(last.observations[:-1], Features(simulator.catalogue, 6)(own.observation))
    assert last.terminations[-1]


@pytest.mark.integration
def test_ray_writes_the_same_files(shared_ray, simulator, tmp_path):
    for workers in (1, 2):
        out, given = tmp_path / str(workers), {"episodes": 5000, "requests": 1, "workers": workers}
        kuaisim.collect("random", simulator, "listwise", out, **given)
    assert Collected(tmp_path / "1").checksum == Collected(tmp_path / "2").checksum
    assert pd.read_parquet(tmp_path / "2")["episode"].nunique() == 5000


@pytest.mark.integration
def test_rllibs_own_behaviour_cloning_learns_from_an_export(shared_ray, simulator, tmp_path):
    from ray.rllib.algorithms.bc import BCConfig

    given = {"episodes": 400, "slate_size": 2, "repeats": "allowed"}
    kuaisim.collect(
        lambda it: torch.tensor([[7, 3]] * len(it)), simulator, "listwise", tmp_path / "a", **given
    )
    spaces = convert(tmp_path / "a", "rllib", tmp_path / "rllib")
    config = BCConfig().environment(**spaces).training(lr=3e-3, train_batch_size_per_learner=128)
    config.offline_data(input_=[str(tmp_path / "rllib")], dataset_num_iters_per_learner=10)
    config.offline_data(map_batches_kwargs={"concurrency": 1, "num_cpus": 1})
    algorithm = config.build_algo()
    try:
        for _ in range(3):
            algorithm.train()
        features = Features(simulator.catalogue, 2)(kuaisim.make("listwise", simulator).reset())
        (found,) = algorithm.learner_group.foreach_learner(lambda it: it.module["default_policy"])
        logits = found.get().forward_inference({"obs": features})["action_dist_inputs"]
    finally:
        algorithm.stop()
    assert (logits.view(len(features), 2, -1).argmax(2) == torch.tensor([7, 3])).all()
