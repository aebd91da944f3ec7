import numpy as np
import pytest
import torch

from kuaisim import InputError
from kuaisim.data.synthetic import SyntheticLog
from kuaisim.data.synthetic_world import true_probabilities


def test_the_seed_decides_the_files(tmp_path):
    def content(name, seed):
        SyntheticLog(users=30, items=20, seed=seed).write(tmp_path / name)
        return [path.read_bytes() for path in sorted((tmp_path / name / "data").iterdir())]

    assert content("a", 1) == content("b", 1) != content("a", 2)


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
