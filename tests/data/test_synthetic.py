import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch

from kuaisim import InputError
from kuaisim.data.synthetic import SyntheticLog, true_probabilities


def test_the_seed_decides_the_files(tmp_path):
    def content(name, seed):
        SyntheticLog(users=30, items=20, seed=seed).write(tmp_path / name)
        return [path.read_bytes() for path in sorted((tmp_path / name / "data").iterdir())]

    assert content("a", 1) == content("b", 1) != content("a", 2)


def _log(folder, kind="standard"):
    return pd.read_csv(folder / f"data/log_{kind}_synthetic.csv")


@pytest.mark.parametrize("platform", ["promotes", "random", "personalises", "personalises_wrongly"])
def test_each_platform_shows_items_by_its_own_rule(tmp_path, platform):
    log = SyntheticLog(users=5, items=8, rows_per_session=500, platform=platform)
    log.write(tmp_path)
    world, rows = SyntheticLog(users=5, items=8).world(), _log(tmp_path)
    assert torch.equal(world.user_traits, log.world().user_traits)
    assert (world.mistaken_for != np.arange(5)).all()
    assert len({*world.mistaken_for}) == 5
    match = (world.user_traits[:, :6] @ world.item_traits[:, :6].T).double().numpy()
    weights = {
        "promotes": np.tile(world.exposure, (5, 1)),
        "random": np.ones((5, 8)),
        "personalises": world.exposure * np.exp(1.5 * match),
        "personalises_wrongly": world.exposure * np.exp(1.5 * match[world.mistaken_for]),
    }[platform]
    shares = weights / weights.sum(1, keepdims=True)
    assert world.exposure_of(np.arange(5), platform) == pytest.approx(shares, rel=1e-4)
    for user, items in rows.groupby("user_id")["video_id"]:
        counts = np.bincount(items, minlength=8)
        assert scipy.stats.chisquare(counts, len(items) * shares[user]).pvalue > 1e-4


def test_the_random_log_is_uniform_and_leaves_the_standard_log_alone(tmp_path):
    log = SyntheticLog(users=30, items=20, platform="personalises", random_rows=20_000)
    log.write(tmp_path)
    standard, random, world = _log(tmp_path), _log(tmp_path, "random"), log.world()
    assert len(random) == 20_000
    assert {*random["date"]} == {*standard["date"]}
    for column in ("user_id", "video_id", "date"):
        assert scipy.stats.chisquare(random[column].value_counts()).pvalue > 0.001
    rate = true_probabilities(world.user_traits, world.item_traits[None])[..., 0].mean()
    assert random["is_click"].mean() == pytest.approx(rate.item(), abs=0.012)

    log.model_copy(update={"random_rows": 0}).write(tmp_path)
    assert _log(tmp_path).equals(standard)
    assert not [*tmp_path.glob("data/log_random*")]


def test_the_default_platform_is_left_out_of_ids():
    assert not {"platform", "random_rows"} & {*SyntheticLog().identifying_values()}


def test_it_never_writes_among_real_files(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/log_standard_pure.csv").touch()
    with pytest.raises(InputError, match="already holds other data"):
        SyntheticLog().write(tmp_path)


def test_the_log_follows_its_truth(synthetic, dataset):
    world, rows = synthetic.world(), dataset.rows
    users = world.user_traits[dataset.user_ids.tolist()][rows.users]
    items = world.item_traits[dataset.item_ids.tolist()][rows.items]
    expected = true_probabilities(users, items[:, None])[:, 0]
    for part in (expected[:, 0] < 0.4, expected[:, 0] >= 0.4):
        error = rows.feedback[part].sum(0) - expected[part].sum(0)
        assert (error.abs() < 4 * expected[part].sum(0).sqrt()).all()
    assert rows.feedback[rows.feedback[:, 1], 0].float().mean() > 0.98


def test_tastes_are_personal(synthetic):
    world = synthetic.world()
    clicks = true_probabilities(world.user_traits, world.item_traits[None])[..., 0]
    assert clicks.amax(1).mean() > clicks.mean(0).max() + 0.05
    assert len(torch.unique(clicks.argmax(1))) > 20


def test_loyal_users_return_sooner(synthetic, dataset):
    gaps = dataset.visits().dropna().groupby("user")["gap"].mean()
    loyalty = synthetic.world().loyalty[dataset.user_ids[gaps.index]]
    assert np.corrcoef(loyalty, gaps)[0, 1] < -0.4


@pytest.mark.parametrize(
    ("option", "value", "limit"),
    [
        ("users", 10**9, "10000000"),
        ("items", 10**9, "10000000"),
        ("days", 10**6, "10000"),
        ("rows-per-session", 10**6, "20,000,000"),
        ("rows-per-session", "inf", "rows_per_session"),
    ],
)
def test_a_size_past_a_limit_is_refused(cli, tmp_path, option, value, limit):
    code, _, message = cli("synthesize", "log", f"--{option}", value)
    assert (code, message.count("\n")) == (2, 1)
    assert limit in message
    assert not list(tmp_path.iterdir())


def test_an_interrupted_log_leaves_the_earlier_one(tmp_path, monkeypatch):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def interrupt(*arguments):
        raise KeyboardInterrupt

    SyntheticLog(users=30, items=20, random_rows=10).write(tmp_path)
    before = contents()
    monkeypatch.setattr("kuaisim.data.synthetic.true_feedback", interrupt)
    for folder in (tmp_path, tmp_path / "new/log"):
        with pytest.raises(KeyboardInterrupt):
            SyntheticLog(users=40, items=20).write(folder)
    assert contents() == before
