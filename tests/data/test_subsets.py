"""A subset is the same rows from any copy of its data set, or the user is told that it is not."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kuaisim
from kuaisim.core.errors import InputError
from kuaisim.data import subsets
from kuaisim.data.load import LoadSettings
from kuaisim.platform.config.experiment import load_experiment, ready_folder
from kuaisim.platform.execution.simulator_cache import fingerprint
from kuaisim.simulator.fit import fit_dataset
from kuaisim.simulator.subsets import PINS, Pin, mismatches, replay_simulator
from tests.data.official import pack, tables
from tests.helpers import altered

KUAIRAND, JESTER = LoadSettings(subset="kuairand-v1"), LoadSettings(subset="jester-v1")
needs_data = pytest.mark.skipif(
    not os.environ.get("KUAISIM_DATA"), reason="KUAISIM_DATA is not set"
)


def moved(log, days):
    dates = pd.to_datetime(log["date"].astype(str)) + pd.Timedelta(days=days)
    return log.assign(date=dates.dt.strftime("%Y%m%d"), time_ms=log["time_ms"] + days * 86_400_000)


def official_archive(folder, log, users, videos):
    """Shuffle the log of 25 April to 8 May, and add earlier days and a random log."""
    earlier = moved(log, -14).assign(tab=14, play_time_ms=None)
    is_first = earlier["date"] < "20220422"
    named = {
        "log_standard_4_08_to_4_21": earlier[is_first],
        "log_standard_4_22_to_5_08": pd.concat([log, earlier[~is_first]]),
        "log_random_4_22_to_5_08": log.assign(is_click=0, long_view=0),
        "user_features": users,
        "video_features_basic": videos,
    }
    files = {
        f"KuaiRand-Pure/data/{name}_pure.csv": table.sample(frac=1, random_state=0).to_csv(
            index=False
        )
        for name, table in named.items()
    }
    return pack(folder / "KuaiRand-Pure.tar.gz", files)


def test_the_official_archive_gives_only_the_last_days_and_no_random_log(log_folder, tmp_path):
    log, users, videos = tables(log_folder)
    log = moved(log, (pd.Timestamp("2022-04-25") - pd.Timestamp(str(log["date"].min()))).days)
    log = log.assign(tab=log.index % 2, play_time_ms=log.index)
    copy = tmp_path / "KuaiRand-Pure"
    copy.mkdir()
    named = {"log_standard": log, "user_features": users, "video_features_basic": videos}
    for name, table in named.items():
        table.to_csv(copy / f"{name}_pure.csv", index=False)
    archive, wanted = official_archive(tmp_path, log, users, videos), LoadSettings().dataset(copy)
    assert fingerprint(KUAIRAND.dataset(archive)) == fingerprint(wanted)
    assert len(LoadSettings().dataset(archive).rows) > 1.9 * len(wanted.rows)
    with pytest.raises(InputError, match="the subset jester-v1 is of Jester"):
        JESTER.dataset(copy)


def test_each_difference_from_a_pin_is_said(simulator, monkeypatch):
    pin = Pin.of(simulator)

    def said(pinned):
        monkeypatch.setitem(PINS, "kuairand-v1", pinned)
        return " ".join(mismatches("kuairand-v1", simulator))

    def shifted(by):
        return pin._replace(terms={name: np.add(terms, by) for name, terms in pin.terms.items()})

    assert said(pin) == said(shifted(0.01)) == ""
    assert "correction is 0.050 from" in said(shifted(0.05))
    assert "benchmark's is randomised_rows" in said(
        pin._replace(correction_source="randomised_rows")
    )
    assert "benchmark's has 7 rows" in said(pin._replace(size="7 rows"))
    assert "their values or their split differ" in said(pin._replace(rows=""))
    assert "features differ" in said(pin._replace(features=""))


def test_one_changed_label_or_feature_changes_a_pin(simulator):
    feedback, tags = simulator.histories.feedback.clone(), simulator.catalogue.item_attributes
    feedback[7, 2] ^= True
    pin = Pin.of(altered(simulator))
    assert (
        Pin.of(altered(simulator, replace(simulator.histories, feedback=feedback))).rows != pin.rows
    )
    other_tags = replace(tags, codes=tags.codes.roll(1, 0))
    assert Pin.of(altered(simulator, item_attributes=other_tags)).features != pin.features


@pytest.mark.integration
def test_a_run_builds_the_held_out_people_and_says_that_other_rows_are_not_the_benchmarks(
    lab, monkeypatch
):
    monkeypatch.setattr(subsets, "HELD_OUT_PEOPLE", 10)
    listed = Path(subsets.__file__).with_name("jester_people.txt").read_text().split("\n", 1)[1]
    people = [1, *map(int, listed.split()[:40])]
    index = pd.MultiIndex.from_product([people, range(1, 101)], names=["user_id", "item_id"])
    ratings = pd.DataFrame({"rating": np.random.default_rng(0).uniform(-10, 10, 4100)}, index)
    Path("copy").mkdir()
    ratings.to_csv("copy/ratings.csv")
    Path("copy/jokes.csv").touch()
    log, dataset = JESTER.load("copy")
    assert len(log.held_out) == 10
    assert sorted([*log.held_out.index, *dataset.user_ids]) == people[1:]

    shutil.copy(ready_folder() / "benchmark/cold_start_real.yaml", "e.yaml")
    result = lab.run("data=copy", "algorithms={best_rate: {}}", "seeds=[0]")
    assert "has 3,000 rows of 30 users" in result["mismatches"][0]
    assert "held-out people's ratings differ" in result["mismatches"][1]
    assert "not comparable" in lab.err
    best = {row["label"]: row["metrics"] for row in result["leaderboard"]}["myopic_oracle"]
    likes = (ratings["rating"] >= 4).groupby("user_id").sum()[log.held_out.index]
    assert best["request/avg_l_reward"]["mean"] == pytest.approx(likes.clip(upper=24).mean() / 24)


def test_held_out_needs_the_subset_that_has_such_people():
    with pytest.raises(InputError, match=r"held_out needs `data` with fit\.subset=jester-v1"):
        load_experiment(ready_folder() / "benchmark/cold_start_real.yaml", ["simulator=sims/a"])


@pytest.mark.real_data
@needs_data
def test_the_real_rows_in_the_official_layout_match_their_pin(tmp_path):
    files = sorted((Path(os.environ["KUAISIM_DATA"]) / "KuaiRand-Pure/data").iterdir())
    if len(files) != 3:
        pytest.skip("this builds an archive around the standard log of 25 April to 8 May")
    log, users, videos = (pd.read_csv(file, dtype=str) for file in files)
    archive = official_archive(tmp_path, log.astype({"time_ms": int}), users, videos)
    assert mismatches("kuairand-v1", fit_dataset(KUAIRAND.dataset(archive))) == []


@pytest.mark.real_data
@needs_data
def test_jester_matches_its_pin_and_each_held_out_person_is_played_once():
    log, dataset = JESTER.load(os.environ["KUAISIM_DATA"])
    simulator = fit_dataset(dataset)
    people = replay_simulator(simulator, log.held_out)
    assert mismatches("jester-v1", simulator, people) == []
    assert int((dataset.rows.users.bincount() == 100).sum()) == 400
    result = kuaisim.evaluate("random", simulator, "listwise", scored_in=people, repeats="allowed")
    assert result.per_user["user_id"].nunique() == len(result.per_user) == 573
