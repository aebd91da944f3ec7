"""The items' text and vectors are read however they were saved, or refused with the cause."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kuaisim import InputError
from kuaisim.data.load import LoadSettings, read_log
from kuaisim.data.readers.features import bin_starts, in_bins, quantile_bins
from kuaisim.platform.execution.simulator_cache import fingerprint

TIMES = pd.date_range("2024-04-13 00:11:58", periods=20, freq="37h")
LOG = pd.DataFrame({"user_id": 1, "item_id": range(20), "timestamp": TIMES, "click": [0, 1] * 10})
VECTORS = np.random.default_rng(0).normal(size=(20, 8)).round(3)
LISTS = pd.DataFrame({"item_id": range(20), "embedding": VECTORS.tolist()})
WIDE = pd.DataFrame(VECTORS).add_prefix("v").assign(item_id=range(20))
TEXTS = pd.DataFrame({"item_id": range(20), "title": [f"Film {number}" for number in range(20)]})


def read(**keys):
    return read_log(LOG, described=keys)


def with_entry(vector):
    return LISTS.assign(embedding=[*LISTS["embedding"][:3], vector, *LISTS["embedding"][4:]])


@pytest.mark.parametrize(
    "table",
    [
        LISTS.assign(genre="drama"),
        LISTS.assign(embedding=[*VECTORS.astype("float32")]),
        LISTS.assign(embedding=[str([*vector]) for vector in VECTORS]),
        LISTS.assign(embedding=["|".join(map(str, vector)) for vector in VECTORS]),
        pd.concat([LISTS, LISTS])[::-1],
        WIDE,
    ],
)
def test_vectors_are_the_same_in_every_form(tmp_path, table):
    table.to_parquet(tmp_path / "vectors.parquet")
    table.to_csv(tmp_path / "vectors.csv")
    table.to_csv(tmp_path / "german.csv", sep=";", decimal=",", index=False)
    table.to_json(tmp_path / "vectors.jsonl", orient="records", lines=True)
    for source in (table, *tmp_path.iterdir()):
        found = read(item_vectors=source).item_content.sort_index()
        assert found.to_numpy() == pytest.approx(VECTORS, abs=1e-6)


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (with_entry([0.5] * 7), "row 4: .*Most vectors have 8 numbers"),
        (with_entry([np.nan] * 8), "row 4: .*finite numbers.*leave out its row"),
        (with_entry([np.inf] + [0.5] * 7), "row 4: .*finite numbers"),
        (with_entry([1e200] * 8), "row 4: .*finite numbers"),
        (with_entry([]), "row 4: .*finite numbers"),
        (with_entry(None), "row 4: embedding is empty"),
        (LISTS.assign(embedding=str(np.linspace(0, 1, 2000))), "NumPy cut it short"),
        (WIDE.assign(v5=WIDE["v5"].where(WIDE.index != 3)), "row 4: v5 is empty"),
        (WIDE.assign(genre="drama"), "genre is 'drama'.*`columns`"),
        (LISTS.assign(other=LISTS["embedding"]), "several columns of lists"),
        (LISTS[["item_id"]], "only ids"),
        (LISTS.assign(item_id=[0, *range(19)]), "two different rows for item_id 0"),
        (LISTS.assign(item_id=range(100, 120)), "no item of the log, whose first is '0'"),
    ],
)
def test_bad_vectors_are_refused(table, cause):
    with pytest.raises(InputError, match=cause):
        read(item_vectors=table)


def test_unknown_ids_are_ignored_and_items_without_a_vector_are_counted():
    log = read(item_vectors=LISTS.assign(item_id=range(5, 25)))
    assert log.item_content.index.tolist() == [*range(5, 20)]
    assert "5 of the log's 20 items have no vector, and get the average vector." in log.notes


def test_a_folder_may_hold_the_vectors_apart_or_among_the_features(tmp_path):
    LOG.to_csv(tmp_path / "log.csv", index=False)
    for name, features in (("vectors", []), ("items", ["genre"])):
        path = tmp_path / f"{name}.parquet"
        LISTS.assign(genre="drama").to_parquet(path)
        (tmp_path / "log.yaml").write_text(f"log: .\nitem_vectors: {path.name}\n")
        log = read_log(tmp_path / "log.yaml")
        assert ([*log.item_features], log.item_content.shape) == (features, (20, 8))
        path.unlink()


def test_text_is_whole_and_joined_and_may_be_empty():
    plots = ["word " * 300, None, " \n", "Two\nlines", *["NULL"] * 16]
    items = TEXTS.assign(plot=plots, title=TEXTS["title"].where(TEXTS.index != 2))
    log = read(item_features=items, item_text=["Title", "plot"])
    assert log.item_content[0] == "Film 0. " + "word " * 299 + "word"
    assert log.item_content[[1, 3, 4]].tolist() == ["Film 1", "Film 3. Two lines", "Film 4"]
    assert "1 of the log's 20 items have no text, and get the average vector." in log.notes
    assert not any("not used" in note for note in log.notes)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"item_text": "title"}, "columns of item_features"),
        ({"item_features": TEXTS, "item_text": "plot"}, "no column plot"),
        ({"item_features": TEXTS.assign(title=""), "item_text": "title"}, "no item .* has a text"),
        ({"item_features": TEXTS, "item_text": "title", "item_vectors": LISTS}, "Keep one"),
        ({"text_encoder": "mine"}, "embeds item_text"),
        ({"item_vectors": "absent.parquet"}, "does not exist"),
        ({"new_items": True}, "come from item_features"),
    ],
)
def test_keys_that_do_not_fit_together_are_refused(keys, cause):
    with pytest.raises(InputError, match=cause):
        read(**keys)


def test_text_with_line_breaks_in_a_csv_file_is_not_taken_for_a_stray_quote(tmp_path):
    prose = TEXTS.assign(title=TEXTS["title"] + "\nSmall, and light")
    prose.to_csv(tmp_path / "prose.csv", index=False)
    from_file, from_frame = (read(item_features=own) for own in (tmp_path / "prose.csv", prose))
    assert [*from_file.item_titles] == [*from_frame.item_titles]
    stray = TEXTS.to_csv(index=False).replace("Film 3", '"Film 3').replace("Film 5", 'Film 5"')
    (tmp_path / "stray.csv").write_text(stray)
    with pytest.raises(InputError, match="stray quote"):
        read(item_features=tmp_path / "stray.csv")


def test_a_cached_fit_is_redone_if_the_content_or_the_new_items_change():
    more = pd.concat([TEXTS, TEXTS.assign(item_id=range(20, 40))])
    descriptions = [
        {"item_vectors": LISTS},
        {"item_vectors": with_entry([0.5] * 8)},
        {"item_features": more},
        {"item_features": more, "new_items": True},
        {"item_features": more[:-1], "new_items": True},
        {"item_features": more, "item_text": "title"},
        {"item_features": more, "item_text": "title", "text_encoder": "another"},
    ]
    datasets = [LoadSettings(min_interactions=1).dataset(LOG, keys) for keys in descriptions]
    assert len({*map(fingerprint, datasets)}) == len(descriptions)


@given(st.lists(st.none() | st.integers(0, 30) | st.floats(-1e9, 1e9), min_size=1, max_size=80))
def test_a_new_items_number_falls_in_the_bin_of_an_equal_one(values):
    numbers = pd.Series(values, dtype=float)
    assert in_bins(numbers, bin_starts(numbers)).equals(quantile_bins(numbers))
