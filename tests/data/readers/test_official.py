"""Each format, from its archive to a trained policy."""

import shutil
from dataclasses import replace
from functools import partial

import pandas as pd
import pytest
import torch

import kuaisim
from kuaisim.algorithms.cf import CF
from kuaisim.data.load import read_log
from kuaisim.data.prepare import prepare
from kuaisim.data.summary import summarise
from kuaisim.data.synthetic import SyntheticLog
from kuaisim.envs.metrics import lift
from kuaisim.platform.execution.simulator_cache import fingerprint
from kuaisim.policies.saved import SavedPolicy
from kuaisim.simulator.fidelity.responses import on_unbiased_rows
from kuaisim.simulator.response import select
from tests.data.official import kuairand, kuairec, movielens, pack, tables
from tests.helpers import as_frame, train_without_ray


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    SyntheticLog(users=400, items=150, seed=2).write(folder)
    return folder


def custom(small, folder):
    log, _, videos = tables(small)
    ids = {"user_id": log["user_id"].map("{:04}".format), "item_id": "é" + log["video_id"].map(str)}
    log = log[["is_click", "is_like"]].assign(**ids, timestamp=log["time_ms"])
    items = videos[["tag"]].assign(item_id="é" + videos["video_id"].map(str))
    return pack(
        folder / "custom.zip", {"log.csv": log.to_csv(), "items.parquet": items.to_parquet()}
    )


FORMATS = {
    "kuairand": (kuairand, "is_click"),
    "kuairec": (kuairec, "like"),
    "kuairec without times": (partial(kuairec, timed=False), "like"),
    "movielens": (movielens, "click"),
    "custom": (custom, "is_click"),
}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.learning
def test_an_archive_gives_a_policy_that_beats_random(small, tmp_path, name):
    make, primary = FORMATS[name]
    kuaisim.fit(make(small, tmp_path)).save(tmp_path / "sim")
    sim = kuaisim.load_simulator(tmp_path / "sim")
    assert sim.behaviours[0] == primary
    assert sim.fit_report["auc"][primary] > 0.6

    trained = train_without_ray(CF, kuaisim.make("listwise", sim, users=64), 8000, warmup=0)
    origin = {"task": "listwise", "env": {}, "evaluation": {"users": 256}}
    SavedPolicy.assemble("cf", trained, trained.state_dict(), origin).save(tmp_path / "policy")
    policy = kuaisim.load_policy(tmp_path / "policy")
    for task, metric in {"listwise": "request/avg_l_reward", "session": "session/depth"}.items():
        runs = [
            kuaisim.evaluate(each, sim, task, users=256).per_user for each in (policy, "random")
        ]
        assert lift(*runs)[metric]["low"] > 0
    history = pd.DataFrame({"Item ID": sim.item_ids[:3], primary.upper(): 1})
    for user in (sim.user_ids[7], "a stranger"):
        slate = policy.recommend(user, history)
        assert {type(item) for item in slate} == {str if name == "custom" else int}
        assert len(set(slate) & set(sim.item_ids[3:])) == 6

    if name == "kuairec without times":
        with pytest.raises(kuaisim.InputError, match=r"no timestamps, so .* no return model"):
            kuaisim.make("retention", sim)
    else:
        runs = [
            kuaisim.evaluate(name, sim, "retention").per_user for name in ("click_only", "random")
        ]
        assert lift(*runs)["retention/return_day"]["high"] < 0


@pytest.mark.parametrize("make", [kuairand, kuairec, movielens])
def test_an_archive_and_each_level_of_its_folder_read_the_same(small, tmp_path, make):
    archive = make(small, tmp_path)
    shutil.unpack_archive(archive, tmp_path / "unpacked")
    (root,) = (tmp_path / "unpacked").glob("[!_]*")
    packed = read_log(archive)
    for folder in (root.parent, root, *root.glob("data")):
        log = read_log(folder)
        assert (log.name, log.files) == (root.name, packed.files)
        pd.testing.assert_frame_equal(as_frame(log), as_frame(packed))


def test_kuairands_releases_give_the_same_rows(small, tmp_path):
    logs = [read_log(kuairand(small, tmp_path, release)) for release in ("Pure", "1K", "27K")]
    assert [log.name for log in logs] == ["KuaiRand-Pure", "KuaiRand-1K", "KuaiRand-27K"]
    first, *others = map(prepare, logs)
    for other in others:
        assert torch.equal(first.rows.feedback, other.rows.feedback)
        assert torch.equal(first.unbiased.times, other.unbiased.times)
    assert len(logs[2].rows) + logs[2].unbiased.read["rows"] == len(tables(small)[0])


def test_kuairecs_behaviours_and_its_rows_without_times(small, tmp_path):
    log, source = read_log(kuairec(small, tmp_path)), tables(small)[0]
    rows, source = as_frame(log), source[source.index % 10 > 0]
    assert rows["time"].tolist() == source["time_ms"].tolist()
    assert rows["like"].tolist() == source["is_click"].tolist()
    assert rows["finished"].tolist() == (source["is_click"] | (source.index % 3 == 0)).tolist()
    assert log.item_features.loc[0, "tag"][1] == "30"
    assert not log.randomised
    unbiased = summarise(log, prepare(log))["unbiased"]
    assert unbiased["dropped_rows"]["no timestamp"] == 7
    assert unbiased["rows"] + sum(unbiased["dropped_rows"].values()) == unbiased["read"]


def test_movielens_behaviours_features_and_split(small, tmp_path):
    log, source = read_log(movielens(small, tmp_path)), tables(small)[0][::-1]
    assert as_frame(log)["click"].tolist() == source["is_click"].tolist()
    stars = source[["is_click", "long_view", "is_like"]].all(axis=1)
    assert as_frame(log)["star"].tolist() == stars.tolist()
    assert (log.item_features.loc[0, "genre"][0], log.item_features.loc[0, "decade"]) == (
        "Comedy",
        "1990s",
    )
    assert prepare(log).split == "last_rows"
    assert {*prepare(log).item_titles} == {'"Café: Two, The (1995)'}

    shutil.unpack_archive(tmp_path / "ml-1m.zip", tmp_path)
    ratings = tmp_path / "ml-1m/ratings.dat"
    ratings.write_bytes(ratings.read_bytes()[:-1])
    with pytest.raises(kuaisim.InputError, match=rf"ratings\.dat, row {len(source)}.*cut off"):
        read_log(ratings.parent)


def test_an_unbiased_row_is_scored_as_an_env_would_at_the_start(simulator, dataset):
    test = dataset.days >= dataset.days.max() - 1
    both = replace(dataset, unbiased=dataset.select(test))
    assert fingerprint(both) != fingerprint(dataset)  # Otherwise a cached fit would lack them.
    log, rows = replace(simulator.log, dataset=both), both.unbiased.rows
    models = simulator.catalogue, simulator.exposure, simulator.correction
    report = on_unbiased_rows(simulator.model, log, *models, 0)
    assert (report.rows, report.randomised) == (simulator.fit_report["rows"]["test"], False)
    state = select(simulator.start_states, rows.users)
    rates = simulator.responses(1, None).probabilities(state, rows.users, rows.items[:, None], 7)
    assert [behaviour.simulated_rate for behaviour in report.behaviours.values()] == pytest.approx(
        rates.mean((0, 1)).tolist(), abs=1e-5
    )


def test_a_folder_of_two_data_sets_or_none_is_refused(small, tmp_path):
    with pytest.raises(kuaisim.InputError, match="holds no log"):
        read_log(tmp_path)
    for make in (kuairec, movielens):
        shutil.unpack_archive(make(small, tmp_path), tmp_path)
    with pytest.raises(kuaisim.InputError, match=r"holds both .*KuaiRec 2.0.* and .*ml-1m"):
        read_log(tmp_path)
