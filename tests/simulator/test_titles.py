"""A simulator keeps the items' titles, and learns nothing from them."""

from dataclasses import replace

import pandas as pd
import pytest
import torch

import kuaisim
from kuaisim.core.devices import moved
from kuaisim.simulator.fit import fit_dataset


@pytest.fixture(scope="module")
def titles(dataset):
    return ["", *(f"Film {item_id}" for item_id in dataset.item_ids[1:])]


@pytest.fixture(scope="module")
def titled(dataset, titles):
    return fit_dataset(replace(dataset, item_titles=pd.Index(titles)))


def test_titles_change_only_the_stored_table_of_items(simulator, titled):
    plain, other = simulator._bundle, titled._bundle
    assert [name for name in plain.parts if plain.encoded(name) != other.encoded(name)] == ["items"]
    assert list(plain.table("items")) == ["id", "features"]
    assert simulator.catalogue.item_titles is None


def test_titles_survive_saving_moving_and_exporting(titled, titles, tmp_path):
    titled.save(tmp_path / "simulator")
    kuaisim.export("best_rate", titled, "listwise").save(tmp_path / "policy")
    for holder in (
        kuaisim.load_simulator(tmp_path / "simulator").catalogue,
        kuaisim.load_policy(tmp_path / "policy").catalogue,
        titled.before_test().catalogue,
        titled.to(torch.device("cpu")).catalogue,
        moved(titled.catalogue, torch.device("meta")),
        titled.log.dataset,
    ):
        assert holder.item_titles.tolist() == titles


def test_a_label_is_the_title_or_else_the_id(simulator, titled):
    items, ids = torch.tensor([2, 0, 2]), simulator.item_ids
    assert simulator.catalogue.item_labels(items) == [str(ids[2]), str(ids[0]), str(ids[2])]
    assert titled.catalogue.item_labels(items) == [f"Film {ids[2]}", str(ids[0]), f"Film {ids[2]}"]
    assert titled.catalogue.item_labels(items[:0]) == []


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([[0]], r"shape \(1, 1\)"),
        ([0.0], "float32"),
        ([-1], "index -1"),
        ([10**6], "index 1000000"),
    ],
)
def test_labels_refuse_what_is_not_a_list_of_indices(simulator, items, message):
    with pytest.raises(kuaisim.InputError, match=message):
        simulator.catalogue.item_labels(torch.tensor(items))
