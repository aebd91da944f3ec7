"""A description's `context`, `random_log` and `random_rates`, and what `inspect` says of them."""

import gzip
import io

import pandas as pd
import pytest

from kuaisim import InputError
from kuaisim.cli.data import inspection
from kuaisim.data.load import LoadSettings
from kuaisim.data.summary import summarise
from kuaisim.reporting.tables import Table

LOG = """\
user_id,item_id,timestamp,page,promoted,like,click
1,7,2024-03-01,home,0,1,1
1,8,2024-03-02,home,0,0,1
2,7,2024-03-01,search,1,0,1
2,8,2024-03-03,home,0,0,0
guest,x,2024-03-02,,0,0,0
"""
RANDOM = """\
user_id,item_id,timestamp,page,promoted,like,click
2,8,2024-03-02,search,1,1,1
1,7,2024-03-03,home,0,0,0
1,8,2024-03-01,home,0,1,0
1,8,2024-03-04,cart,0,0,0
3,7,2024-03-01,home,0,0,0
1,9,2024-03-01,home,0,0,0
"""
CONTEXT = ["page", "promoted"]


def frame(text):
    return pd.read_csv(io.StringIO(text))


def load(log=LOG, least=1, **keys):
    return LoadSettings(min_interactions=least).load(frame(log), {"context": CONTEXT, **keys})


def rows_of(dataset):
    rows = dataset.rows
    users, items = dataset.user_ids[rows.users.numpy()], dataset.item_ids[rows.items.numpy()]
    return list(zip(users, items, rows.feedback.tolist(), strict=True))


KEPT = [("1", "8", [False, True]), ("1", "7", [False, False]), ("2", "8", [True, True])]


def test_context_columns_are_not_behaviours():
    log, dataset = load()
    assert dataset.behaviours.names == ("click", "like")
    with pytest.raises(InputError, match="whether they are behaviours: promoted"):
        load(context="page")
    summary = summarise(log, dataset)
    assert summary["commonest_context"] == {"page": "home", "promoted": "0"}
    assert summary["contexts"] == {
        "page": {
            "home": {"rows": 3, "rate": 2 / 3},
            "": {"rows": 1, "rate": 0},
            "search": {"rows": 1, "rate": 1},
        },
        "promoted": {"0": {"rows": 4, "rate": 0.5}, "1": {"rows": 1, "rate": 1}},
    }
    parts = list(inspection(summary))
    rows = [["home", "3", "0.6667"], ["(empty)", "1", "0.0000"], ["search", "1", "1.0000"]]
    assert Table(["page", "rows", "click rate"], rows) in parts
    assert "commonest context is page = home, promoted = 0." in parts[-1]


def test_a_context_value_may_be_spelled_in_any_case_or_unicode_form():
    pages = ["café page", "café page", "CAFE\u0301\u00a0page", "search", "search"]
    log = frame(LOG).assign(page=pages, promoted=False).to_csv(index=False)
    random = frame(RANDOM).assign(page="Search", promoted="FALSE")
    _, dataset = load(log, random_log=random)
    assert dataset.contexts.values == {"page": ["café page", "search"], "promoted": ["false"]}
    assert dataset.rows.contexts[:, 0].bincount().tolist() == [3, 2]
    assert dataset.unbiased.rows.contexts.tolist() == [[1, 0]] * 4
    assert dataset.contexts.codes_of({"page": "SEARCH", "promoted": False}).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"context": "User ID"}, "context: user_id is the user_id column"),
        ({"context": "timestamp"}, "is the timestamp column"),
        ({"context": "like", "behaviours": {"good": "like > 0"}}, "like is a behaviour's column"),
        ({"context": "like", "primary": "like"}, "like is a behaviour's column"),
        ({"context": ["page", "Page"]}, "page is listed twice"),
        ({"context": "tab"}, "has no column tab"),
    ],
)
def test_a_wrong_context_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        load(**keys)


def test_a_random_log_is_read_as_the_log_is_and_every_row_is_accounted_for():
    log, dataset = load(random_log=frame(RANDOM))  # Its ids are integers, and the log's are text.
    assert dataset.randomised
    assert rows_of(dataset.unbiased) == KEPT
    search = dataset.contexts.codes_of({"page": "search", "promoted": 1}).tolist()
    assert dataset.unbiased.rows.contexts.tolist() == [[0, 0], [0, 0], search]
    summary = summarise(log, dataset)
    assert summary["unbiased"] == {
        "read": 6,
        "dropped_rows": {"other users": 1, "other items": 1, "other contexts": 1},
        "rows": 3,
        "rates": {"click": 1 / 3, "like": 2 / 3},
    }
    assert "half of their users will fit the selection correction" in str([*inspection(summary)])


@pytest.mark.parametrize("kind", [str, float])
def test_a_random_logs_ids_match_a_log_of_integers(kind):
    random = frame(RANDOM).astype({"user_id": kind, "item_id": kind})
    _, dataset = load(LOG.rpartition("guest")[0], random_log=random)
    assert rows_of(dataset.unbiased) == [
        (int(user), int(item), labels) for user, item, labels in KEPT
    ]


@pytest.mark.parametrize(("absent", "codes"), [(CONTEXT, {(0, 0)}), (["page"], {(0, 0), (0, 3)})])
def test_a_random_log_may_lack_times_and_contexts(absent, codes):
    random = frame(RANDOM).drop(columns=["timestamp", *absent])
    _, dataset = load(random_log=random, idle_minutes=30)
    assert (dataset.timed, dataset.unbiased.timed, len(dataset.unbiased.rows)) == (True, False, 4)
    assert {*map(tuple, dataset.unbiased.rows.contexts.tolist())} == codes


def test_the_log_settles_the_order_of_a_random_logs_dates():
    log = frame(LOG).assign(timestamp=["13/03/2024", *["12/03/2024"] * 4]).to_csv(index=False)
    _, dataset = load(log, random_log=frame(RANDOM).assign(timestamp="01/03/2024"))
    assert dataset.unbiased.date_range() == ("2024-03-01", "2024-03-01")


@pytest.mark.parametrize("name", ["logs/random/part.csv", "logs/random"])
def test_a_random_log_in_the_logs_folder_is_not_part_of_the_log(tmp_path, name):
    (tmp_path / "logs/random").mkdir(parents=True)
    (tmp_path / "logs/log.csv").write_text(LOG)
    (tmp_path / "logs/random/part.csv").write_text(RANDOM)
    (tmp_path / "logs/random/part.csv.gz").write_bytes(gzip.compress(RANDOM.encode()))
    (tmp_path / "log.yaml").write_text(f"log: logs\ncontext: {CONTEXT}\nrandom_log: {name}")
    log, dataset = LoadSettings(min_interactions=1).load(tmp_path / "log.yaml")
    assert (log.files, len(log.rows)) == (("log.csv", "part.csv"), 5)
    assert rows_of(dataset.unbiased) == KEPT


@pytest.mark.parametrize(
    ("log", "random"), [("a/log.csv", "a/log.csv"), ("a", "a/log.csv"), ("a", "a"), ("a", "b.csv")]
)
def test_the_log_is_not_its_own_random_log(tmp_path, log, random):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/log.csv").write_text(LOG)
    frame(LOG)[::-1].to_csv(tmp_path / "b.csv", index=False)
    with pytest.raises(InputError, match="random_log is the log itself"):
        LoadSettings().load(tmp_path / log, {"random_log": tmp_path / random, "context": CONTEXT})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"item_id": "sku-7"}, "no item in common with the log. .* 'sku-7', .* '7'"),
        ({"user_id": "001"}, "no user in common with the log. .* '001', .* '1'"),
        ({"user_id": [1, 5] * 3, "item_id": [5, 7] * 3}, "no row .* has both a user and an item"),
        ({"item_id": "x"}, "no item in common with the log once .* fewer than 2"),
        ({"user_id": "guest"}, "no user in common with the log once .* fewer than 2"),
        ({"page": "feed"}, "no context in common with the log.*'feed'.*'home'"),
        ({"click": 2}, "row 1: click is '2'"),
    ],
)
def test_a_random_log_that_cannot_be_used_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        load(least=2, random_log=frame(RANDOM).assign(**changes), idle_minutes=30)


def test_a_missing_random_log_or_column_is_named():
    with pytest.raises(InputError, match=r"random_log: .*nowhere does not exist"):
        load(random_log="nowhere")
    with pytest.raises(InputError, match=r"has no column like.*A random log needs"):
        load(random_log=frame(RANDOM).drop(columns="like"))


def test_stated_rates_are_kept_and_yield_to_a_random_log():
    log, dataset = load(random_rates={"Like": "0.185"})
    assert (dataset.random_rates, dataset.randomised) == ({"like": 0.185}, False)
    rates = [part for part in inspection(summarise(log, dataset)) if isinstance(part, Table)][1]
    assert rates.rows == [["click (primary)", "0.6000", "-"], ["like", "0.2000", "0.1850"]]
    _, dataset = load(random_rates={"like": 0.185}, random_log=frame(RANDOM))
    assert (dataset.random_rates, dataset.randomised) == ({"like": 0.185}, True)
    assert any("random_rates is used only if" in note for note in dataset.notes)
    unset = dict.fromkeys(("random_rates", "random_log", "context"))
    assert load(behaviours="click", **unset)[1].random_rates == {}


@pytest.mark.parametrize(
    ("rates", "message"),
    [
        *(
            ({"like": rate}, "strictly between 0 and 1")
            for rate in (0, 1, -0.1, True, None, "nan", [])
        ),
        ({"like": 18.5}, "random_rates.like: .*not 18.5. For 18.5%, write 0.185"),
        ({"like": "18.5%"}, "write 0.185"),
        ({"like": "0.5 %"}, "write 0.005"),
        ({"liked": 0.1}, "random_rates: unknown behaviour 'liked'. Did you mean 'like'"),
        (0.185, "random_rates: expected `key: value` pairs"),
    ],
)
def test_impossible_rates_are_refused(rates, message):
    with pytest.raises(InputError, match=message):
        load(random_rates=rates)


def test_a_behaviour_that_needs_another_cannot_be_the_commoner():
    def log(likes_without_click):
        clicks = [1] * 500 + [0] * 500
        likes = [1, 0] * 250 + [1] * likes_without_click + [0] * (500 - likes_without_click)
        return frame(LOG).loc[[0] * 1000].assign(click=clicks, like=likes).to_csv(index=False)

    rates = {"click": 0.1, "like": 0.2}
    with pytest.raises(InputError, match=r"like \(0.2\) cannot be .* click \(0.1\).*250 of .* 251"):
        load(log(1), random_rates=rates)
    assert load(log(50), random_rates=rates)[1].random_rates == rates
    assert load(log(1), random_rates={"click": 0.2, "like": 0.1})[1].random_rates["like"] == 0.1
    assert load(random_rates=rates)[1].random_rates == rates  # Five rows are too few to tell.
