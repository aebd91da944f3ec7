"""Values that would lose their meaning are refused, and ordinary ones are read."""

import numpy as np
import pandas as pd
import pytest

from kuaisim import InputError
from kuaisim.data.files.id_tables import id_columns, open_id_table
from kuaisim.data.load import read_log
from kuaisim.simulator.catalogue import as_text

TIMES = pd.date_range("2024-04-13 00:11:58", periods=20, freq="37h")
LOG = pd.DataFrame({"user_id": 1, "item_id": range(20), "timestamp": TIMES, "click": [0, 1] * 10})
LARGE = 50_000_000 + np.arange(20)
ROUNDED = {
    "float32": LARGE.astype("float32"),
    "negative": -LARGE.astype("float32"),
    "nullable": pd.array(LARGE, "Float32"),
    "arrow": pd.array(LARGE.astype("float32"), "float32[pyarrow]"),
    "category": pd.Categorical(LARGE.astype("float32")),
    "objects": pd.Series([*LARGE.astype("float32")], dtype=object),
    "float16": (3000 + np.arange(20)).astype("float16"),
    "float64": (2**53 + np.arange(20)).astype("float64"),
}


@pytest.mark.parametrize("kind", ROUNDED)
def test_rounded_ids_are_refused(kind):
    with pytest.raises(InputError, match=r"item_id is .* no digits lost"):
        read_log(LOG.assign(item_id=ROUNDED[kind]))
    with pytest.raises(InputError, match="lost digits"):
        as_text(ROUNDED[kind])  # The ids of a ranker and of `recommend` are looked up by this.


@pytest.mark.parametrize("kind", ["float32", "float64"])
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_so_are_they_in_every_table(tmp_path, kind, suffix):
    path = tmp_path / f"table.{suffix}"
    options = {"float_format": "%.1f"} if suffix == "csv" else {}
    getattr(LOG.assign(item_id=ROUNDED[kind]), f"to_{suffix}")(path, index=False, **options)
    with pytest.raises(InputError, match="no digits lost"):
        read_log(path)
    with pytest.raises(InputError, match="no digits lost"):
        read_log(LOG.assign(item_id=LARGE), described={"item_features": path})
    with pytest.raises(InputError, match="no digits lost"), open_id_table(str(path), "") as table:
        table.frame(id_columns(table, ["item"], ""))


def test_so_are_they_in_a_slate_a_session_or_a_time():
    slates = LOG.assign(item_id=[ROUNDED["float32"][:2]] * 20, click=[[0, 1]] * 20)
    with pytest.raises(InputError, match="no digits lost"):
        read_log(slates, described={"rows": "slates", "behaviours": "click"})
    with pytest.raises(InputError, match="no digits lost"):
        read_log(LOG.assign(s=ROUNDED["float32"]), described={"columns": {"session_id": "s"}})
    with pytest.raises(InputError, match="timestamp is"):
        read_log(LOG.assign(timestamp=np.arange(20, dtype="float32") + 1.7e9))


def test_floats_that_are_exact_are_ids_and_large_ones_are_amounts(tmp_path):
    table = LOG.assign(item_id=LARGE.astype(float), user_id=np.float32(7), paid=ROUNDED["float32"])
    table.to_csv(tmp_path / "log.csv", index=False)
    for source in (table, tmp_path / "log.csv"):
        rows = read_log(source, described={"amounts": "paid"}).rows
        assert (rows.item_ids.tolist(), rows.user_ids.tolist()) == (LARGE.tolist(), [7])
        assert rows.amounts["paid"].tolist() == ROUNDED["float32"].tolist()


@pytest.mark.parametrize(
    "written",
    [
        list,
        lambda vector: vector.astype("float32"),
        str,
        lambda vector: str(vector.tolist()),
        lambda vector: " ".join(map(str, vector)),
        lambda vector: ",".join(map(str, vector)),
    ],
)
def test_an_embedding_is_not_a_list_of_categories(written):
    vectors = [*map(written, np.random.default_rng(0).normal(size=(20, 8)).round(2))]
    items = pd.DataFrame({"item_id": range(20), "genre": "a", "vector": vectors})
    with pytest.raises(InputError, match=r"vector is .* an embedding.*`columns`"):
        read_log(LOG, described={"item_features": items})
    log = read_log(LOG, described={"item_features": {"file": items, "columns": "genre"}})
    assert [*log.item_features] == ["genre"]


@pytest.mark.parametrize("missing", ["NULL", r"\N", "#N/A"])
def test_nor_is_one_that_most_items_lack(missing):
    vectors = [*map(str, np.random.default_rng(0).normal(size=(5, 8)).round(2).tolist())]
    items = pd.DataFrame({"item_id": range(20), "vector": vectors + [missing] * 15})
    with pytest.raises(InputError, match=r"vector is .* an embedding"):
        read_log(LOG, described={"item_features": items})


def test_ranges_and_lists_of_whole_numbers_are_categories():
    items = pd.DataFrame({"item_id": range(20), "band": "(0.5, 1.5]", "tags": "[3.0, 4.0]"})
    items["sizes"] = "7.5|8|8.5"
    found = read_log(LOG, described={"item_features": items}).item_features
    assert [*found] == ["band", "sizes", "tags"]


@pytest.mark.parametrize(
    "form",
    [
        "%d %b %Y %H:%M:%S",
        "%d-%b-%Y %H:%M:%S",
        "%d-%b-%y %H:%M:%S",
        "%Y-%m-%d %I:%M:%S %p",
        "%B %-d, %Y, %-I:%M:%S %p",
        "%a, %d %b %Y %H:%M:%S +0000",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%Y-%m-%d %I:%M:%S %p UTC",
        "%a %b %d %H:%M:%S %Y",
        "%d/%b/%Y:%H:%M:%S +0000",
    ],
)
def test_times_with_a_named_month_or_twelve_hours(form):
    log = read_log(LOG.assign(timestamp=TIMES.strftime(form)))
    assert log.rows.table["time"].tolist() == TIMES.as_unit("ms").astype(int).tolist()


WORDS = LOG.assign(item_id=["None", "nan", *"abcdefghijklmnopqr"])


def test_a_quoted_word_is_an_id_and_a_bare_one_is_missing(tmp_path):
    WORDS.to_csv(tmp_path / "log.csv", index=False, quoting=2)
    WORDS.to_json(tmp_path / "log.json", orient="records", date_format="iso")
    for source in (WORDS, tmp_path / "log.csv", tmp_path / "log.json"):
        assert {*read_log(source).rows.item_ids} == {*WORDS["item_id"]}
    text = (tmp_path / "log.csv").read_text()
    (tmp_path / "log.csv").write_text(text.replace('"c"', "None"))
    with pytest.raises(InputError, match=r"row 5 .*item_id is 'None'.*not a missing value"):
        read_log(tmp_path / "log.csv")


@pytest.mark.parametrize(
    ("name", "ids"),
    [("item_id", [*map(str, range(39)), "nan"]), ("user_id", [*"abc" * 13, "NULL"])],
)
def test_a_quoted_word_among_numbers_or_for_a_user_is_a_placeholder(name, ids):
    with pytest.raises(InputError, match=f"{name} is '{ids[-1]}'.*placeholder"):
        read_log(pd.concat([LOG] * 2).assign(**{name: ids}))


@pytest.mark.parametrize("shown", [["None", "a"], "['None', 'a']"])
def test_so_is_one_in_a_slate(shown):
    slates = LOG.assign(item_id=[shown] * 20, click=[[0, 1]] * 20)
    log = read_log(slates, described={"rows": "slates", "behaviours": "click"})
    assert {*log.rows.item_ids} == {"None", "a"}
