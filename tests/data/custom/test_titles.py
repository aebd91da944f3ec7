"""Finding the items' titles in a table of item features."""

import pandas as pd
import pytest

from kuaisim.data.load import read_log
from kuaisim.data.prepare import prepare
from kuaisim.data.readers.rows import SizeLimits
from kuaisim.platform.execution.simulator_cache import fingerprint

IDS = list(range(100, 140))
FILMS = [f"Film {item_id}" for item_id in IDS]
OTHERS = [f"Other {item_id}" for item_id in IDS]
LOG = pd.DataFrame({"item_id": IDS + IDS[-3:], "user_id": 1, "timestamp": 5}).assign(
    click=lambda log: log.index % 2
)


def prepared(table, **limits):
    return prepare(read_log(LOG, SizeLimits(**limits), described={"item_features": table}), 1)


def items(**columns):
    return pd.DataFrame({"item_id": IDS, **columns})[::-1]


@pytest.mark.parametrize(
    "columns",
    [
        {"title": FILMS},
        {"productName": FILMS},
        {"Movie Title": FILMS, "name": OTHERS},
        {"description": OTHERS, "headline": FILMS},
        {"description": FILMS, "name": IDS, "title": None, "artist_name": OTHERS},
        {"title": [["a", text] for text in OTHERS], "item_name": FILMS},
    ],
)
def test_the_surest_column_of_words_gives_the_titles(columns):
    assert prepared(items(**columns)).item_titles.tolist() == FILMS


def test_a_table_of_only_ids_and_titles_gives_no_feature():
    dataset = prepared(items(productName=FILMS))
    assert dataset.item_attributes.names == ()
    assert "The items' titles come from the column product_name." in dataset.notes
    assert "not used" not in " ".join(dataset.notes)


def test_a_log_without_titles_has_none():
    assert prepared(items(genre="drama", name=IDS)).item_titles is None
    by_name = items(description=FILMS).rename(columns={"item_id": "name"})
    assert prepared({"file": by_name, "id": "name"}).item_titles is None


def test_titles_stay_as_written_and_missing_ones_are_empty(tmp_path):
    written = ['A|B, "C"', "[REC]", "1984", "007.0", "千と千尋", None, "NULL", "é" * 201]
    items(title=written + FILMS[8:])[1:].to_csv(tmp_path / "items.csv", index=False)
    expected = [*written[:5], "", "", "é" * 199 + "…", *FILMS[8:-1], ""]
    assert prepared(tmp_path / "items.csv").item_titles.tolist() == expected


def test_a_column_gives_titles_whether_or_not_it_is_a_feature():
    table = items(name=FILMS, genre="drama")
    left_out = prepared({"file": table, "columns": ["genre"]})
    listed = prepared({"file": table, "columns": ["name"]})
    assert left_out.item_titles.tolist() == listed.item_titles.tolist() == FILMS
    assert left_out.item_attributes.names == ("genre=drama",)
    assert listed.item_attributes.names == tuple(f"name={film}" for film in FILMS)


def test_faults_in_titles_that_are_no_feature_do_not_stop_a_fit(tmp_path):
    twice = pd.concat([items(title=FILMS), items(title=OTHERS)]).assign(genre="drama")
    assert prepared({"file": twice, "columns": ["genre"]}).item_titles.tolist() == FILMS

    items(title=FILMS, Title=OTHERS, genre="drama").to_csv(tmp_path / "items.csv", index=False)
    dataset = prepared({"file": tmp_path / "items.csv", "columns": ["genre"]})
    assert (dataset.item_titles, dataset.item_attributes.names) == (None, ("genre=drama",))
    assert "two columns named title" in " ".join(dataset.notes)


def test_titles_follow_the_items_that_a_limit_keeps():
    assert prepared(items(title=FILMS), max_items=3).item_titles.tolist() == FILMS[-3:]


def test_a_cached_fit_is_redone_for_other_titles():
    assert fingerprint(prepared(items(title=FILMS))) != fingerprint(prepared(items(title=OTHERS)))
