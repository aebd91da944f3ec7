"""Logs of events, of slates and of positives, and how `inspect` recognises them."""

import json

import numpy as np
import pandas as pd
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from kuaisim import InputError
from kuaisim.data.load import read_log
from kuaisim.data.prepare import prepare
from tests.helpers import as_frame

CLICK = {"behaviours": {"click": "event == click"}}


def events(*rows, columns=("user_id", "item_id", "timestamp", "event")):
    table = pd.DataFrame(rows, columns=columns)
    return table.assign(
        timestamp=pd.Timestamp("2024-03-01") + pd.to_timedelta(table["timestamp"], "min")
    )


def outcomes(log):
    table = as_frame(log)[["user_id", "item_id", *log.behaviours.names]]
    return (
        table.join(log.rows.amounts).to_numpy().tolist()
        if log.rows.amounts is not None
        else table.to_numpy().tolist()
    )


@pytest.mark.parametrize("keys", [{}, {"rows": "events"}])
def test_an_impression_and_its_click_are_one_row(keys):
    log = read_log(
        events(("u1", "a", 0, "impression"), ("u1", "a", 0.1, "click")), described=CLICK | keys
    )
    assert (outcomes(log), log.shape) == ([["u1", "a", True]], "events")


def test_items_that_are_shown_again_and_again_do_not_hide_that_rows_are_events():
    shown = [("u", item, minute, "item_impression") for item in "ab" for minute in range(4)]
    log = read_log(events(*shown, ("u", "a", 5, "click")), described=CLICK)
    assert (len(log.rows), log.rows.feedback.sum()) == (8, 1)


def test_a_price_on_every_event_counts_once_and_only_on_request():
    kinds = ("impression", "click", "purchase", "purchase")
    rows = [("u", "a", 0, kind, 10, 1) for kind in kinds]
    rows += [("u", "a", 0, "impression", 10, 2), ("u", None, 1, "login", None, None)]
    table = events(*rows, columns=("user_id", "item_id", "timestamp", "event", "price", "request"))
    keys = CLICK | {"rows": "events", "columns": {"request_id": "request"}}
    with pytest.raises(InputError, match="several kinds of event have a value"):
        read_log(table, described=keys | {"amounts": "price"})
    log = read_log(table, described=keys | {"amounts": {"paid": "price if event == purchase"}})
    assert outcomes(log) == [["u", "a", True, 10], ["u", "a", False, 0]]


def test_rows_that_each_state_an_outcome_are_not_joined():
    table = events(("u1", "a", 0, "skip"), ("u1", "b", 1, "click"), ("u2", "a", 2, "click"))
    assert len(read_log(table, described=CLICK).rows) == 3
    twice = events(("u1", "a", 0, "impression"), ("u1", "a", 1, "click"))
    assert len(read_log(twice, described=CLICK | {"rows": "impressions"}).rows) == 2


def test_an_action_goes_to_the_latest_impression_within_the_window():
    table = events(
        ("u", "a", 0, "Impression", None),
        ("u", "a", 10, "impression", None),
        ("u", "a", 10, "click", None),
        ("u", "a", 11, "click", None),
        ("u", "a", 12, "scroll", None),
        ("u", "a", 13, "buy", 5),
        ("u", "a", 14, "buy", 2.5),
        ("u", "b", 0, "impression", None),
        ("u", "b", 31, "click", None),
        ("v", "a", 11, "click", None),
        columns=("user_id", "item_id", "timestamp", "event", "paid"),
    )
    keys = {
        "rows": "events",
        "window_minutes": 30,
        "amounts": {"revenue": "paid"},
        "primary": "click",
    }
    log = read_log(
        table, described=keys | {"behaviours": {"click": "event == click", "buy": "event == buy"}}
    )
    assert outcomes(log) == [
        ["u", "a", False, False, 0],
        ["u", "a", True, True, 7.5],
        ["u", "b", False, False, 0],
    ]
    assert log.rows.dropped == {
        "other events": 1,
        "actions joined to an impression": 4,
        "actions without an impression": 2,
    }
    assert log.rows.read["rows"] == len(table)
    assert any("33% of the actions have no impression" in note for note in log.notes)


@settings(max_examples=10)
@given(
    st.lists(
        st.tuples(st.sampled_from("uv"), st.sampled_from("ab"), st.integers(0, 9), st.booleans())
    )
)
def test_the_join_matches_its_definition(drawn):
    shown = sorted({("u", "a", 0), *(row[:3] for row in drawn if row[3])})
    clicks = [row[:3] for row in drawn if not row[3]]
    clicked = {
        max(
            (view for view in shown if view[:2] == click[:2] and 0 <= click[2] - view[2] <= 3),
            default=None,
        )
        for click in clicks
    }
    table = events(*((*row, "click") for row in clicks), *((*row, "view") for row in shown))
    log = read_log(table, described=CLICK | {"rows": "events", "window_minutes": 3})
    assert outcomes(log) == [[*view[:2], view in clicked] for view in shown]


def test_events_without_an_order_are_read_as_impressions_with_a_note():
    rows = [("u", "a", "view"), ("u", "a", "purchase"), ("u", "b", "view")]
    table = pd.DataFrame(rows, columns=["user_id", "item_id", "event"])
    described = {"behaviours": {"buy": "event == purchase"}, "columns": {"timestamp": None}}
    log = read_log(table, described=described)
    assert (log.shape, len(log.rows)) == ("impressions", 3)
    assert any("The rows may be events" in note for note in log.notes)


def test_events_whose_impressions_cannot_be_told_are_refused():
    table = events(("u", "a", 0, "render"), ("u", "a", 1, "hover"), ("u", "a", 2, "click"))
    with pytest.raises(InputError, match="no behaviour are: hover, render"):
        read_log(table, described=CLICK)
    log = read_log(table, described=CLICK | {"rows": "events", "shown": "event == render"})
    assert outcomes(log) == [["u", "a", True]]


SLATES = {"rows": "slates", "columns": {"item_id": "shown"}, "behaviours": {"click": "clicked"}}
LISTED = [[1, 11, False], [1, 12, True], [1, 13, False], [2, 12, False], [2, 14, False]]


def slates(shown=([11, 12, 13], [12, 14]), clicked=([12], []), **others):
    columns = {"user_id": [1, 2], "timestamp": ["2024-03-01", "2024-03-02"]}
    return pd.DataFrame(columns | {"shown": list(shown), "clicked": list(clicked)} | others)


@pytest.mark.parametrize(
    "written",
    [
        str,
        json.dumps,
        lambda ids: json.dumps([*map(str, ids)]),
        lambda ids: str([*map(str, ids)]),
        lambda ids: str(np.array(ids)),
        lambda ids: str(np.array(ids, float)),
        lambda ids: "{" + ",".join(map(str, ids)) + "}",
        *(lambda ids, mark=mark: mark.join(map(str, ids)) for mark in (" ", ",", ", ", "|", ";")),
    ],
)
def test_lists_are_read_however_they_are_written(tmp_path, written):
    table = slates()
    table[["shown", "clicked"]] = table[["shown", "clicked"]].map(written)
    table.to_csv(tmp_path / "log.csv", index=False)
    assert outcomes(read_log(tmp_path / "log.csv", described=SLATES)) == LISTED


@pytest.mark.parametrize(
    "clicked", [([12], None), ([0, 1, 0], [0, 0]), ([False, True, False], [False] * 2), (12, None)]
)
@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_responses_are_a_list_of_items_or_of_labels(tmp_path, clicked, suffix):
    table, path = slates(clicked=clicked), tmp_path / f"log.{suffix}"
    table.to_parquet(path) if suffix == "parquet" else table.to_json(
        path, orient="records", lines=True
    )
    assert outcomes(read_log(path, described=SLATES)) == LISTED


def test_minds_file_is_read_as_it_is(tmp_path):
    lines = [
        "1\tU1\t11/15/2019 8:55:22 AM\tN7 N8\tN1-0 N2-1",
        "2\tU2\t11/11/2019 1:00:00 PM\t\tN2-0",
    ]
    (tmp_path / "behaviors.tsv").write_text("\n".join(lines))
    keys = {"rows": "slates", "header": ["id", "user_id", "timestamp", "history", "item_id"]}
    log = read_log(tmp_path / "behaviors.tsv", described=keys)
    assert outcomes(log) == [["U1", "N1", False], ["U1", "N2", True], ["U2", "N2", False]]


def test_a_slate_is_a_request_with_positions_and_amounts():
    table = slates(read=[30, None], dwell=[[1, 2, 3], [4, 5.5]])
    log = read_log(table, described=SLATES | {"ordered_lists": True, "amounts": ["read", "dwell"]})
    assert log.rows.table["request"].tolist() == [0, 0, 0, 1, 1]
    assert log.rows.context["position"].tolist() == [*"12312"]
    assert log.rows.amounts.T.to_numpy().tolist() == [[0, 30, 0, 0, 0], [1, 2, 3, 4, 5.5]]
    assert log.rows.duplicates == 0


def test_an_amounts_product_applies_to_each_item():
    table = slates(units=["1,0,2", "3,1"], cents=[[100, 200, 300], None], rate=[2, 1])
    keys = {"amounts": {"paid": "units * cents * rate / 100"}, "empty_as_zero": True}
    assert read_log(table, described=SLATES | keys).rows.amounts["paid"].tolist() == [
        2,
        0,
        12,
        0,
        0,
    ]


def test_an_id_in_a_typed_list_may_hold_any_separator():
    table = slates(shown=(["red shoe"], ["v1|2"]), clicked=(["red shoe"], []))
    assert outcomes(read_log(table, described=SLATES)) == [
        [1, "red shoe", True],
        [2, "v1|2", False],
    ]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (slates(clicked=([98], [99])), "row 1: clicked is '.98.'. It must list some of the items"),
        (slates(shown=("[11 ... 13]", "[12]")), "row 1: .* cut short"),
        (slates(shown=([11, None], [12])), "row 1: .* must be an id"),
        (slates(shown=([[11, 12]], [[12]])), "not lists or records"),
    ],
)
def test_a_faulty_list_names_its_row(table, message):
    with pytest.raises(InputError, match=message):
        read_log(table, described=SLATES)


@pytest.mark.parametrize("condition", ["clicked == false", "clicked != true", "not clicked"])
def test_a_negated_list_of_labels_is_not_read_as_the_list_itself(condition):
    keys = SLATES | {"behaviours": {"passed": condition}}
    with pytest.raises(InputError, match="It cannot be a condition"):
        read_log(slates(clicked=([0, 1, 0], [0, 0])), described=keys)


ORDERS = pd.DataFrame(
    {
        "CustomerID": [7.0, 7.0, None, 8.0, 8.0],
        "StockCode": [*"abaab"],
        "InvoiceDate": pd.date_range("2024-03-01", periods=5),
        "Quantity": [2, -1, 1, 3, 1],
        "UnitPrice": [1.5, 4, 1.5, 1.5, 4],
    }
)


@pytest.mark.parametrize(
    ("table", "shape", "rows"),
    [
        (ORDERS, "positives", [[7, "a", True, 3], [8, "a", True, 4.5], [8, "b", True, 4]]),
        (slates(), "slates", LISTED),
        (
            events(("u", "a", 0, "view"), ("u", "a", 1, "click"), ("u", "b", 1, "view")).assign(
                is_new=[0, 1, 0]
            ),
            "events",
            [["u", "a", True], ["u", "b", False]],
        ),
    ],
)
def test_inspect_prints_a_description_that_reads_the_log(cli, tmp_path, table, shape, rows):
    table.to_csv(tmp_path / "log.csv", index=False)
    code, out, _ = cli("inspect", "log.csv", "--min-interactions", 1, "--json")
    text = json.loads(out)["suggested_description"]
    assert (code, yaml.safe_load(text)["rows"]) == (0, shape)
    assert text in cli("inspect", "log.csv", "--min-interactions", 1)[1]
    (tmp_path / "log.yaml").write_text(text)
    assert outcomes(read_log(tmp_path / "log.yaml")) == rows
    code, _, error = cli("fit", "log.csv", "--out", "simulator")
    assert (code, text in error) == (2, True)


def test_a_session_id_is_the_users_own_and_ends_after_a_day():
    rows = [
        ("u", "a", 0, 1, 0),
        ("u", "b", 1439, 1, 1),
        ("u", "b", 1441, 1, 0),
        ("u", "a", 5, 2, 0),
        ("v", "a", 0, 1, 1),
        ("u", "a", 9000, 1, 0),
    ]
    table = events(*rows, columns=("user_id", "item_id", "timestamp", "visit", "click"))
    log = read_log(table, described={"columns": {"session_id": "visit"}, "behaviours": "click"})
    assert pd.factorize(log.rows.table["session"])[0].tolist() == [0, 0, 0, 1, 2, 3]
    assert log.rows.table["day"][:5].nunique() == 1


def test_without_user_ids_each_row_is_a_user_and_only_items_are_filtered():
    table = pd.DataFrame({"item_id": [*"aaab"], "click": [0, 1, 0, 1]})
    data = prepare(read_log(table, described={"columns": {"user_id": None, "timestamp": None}}), 2)
    assert (len(data.user_ids), data.item_ids.tolist(), data.anonymous) == (3, ["a"], True)


@pytest.mark.parametrize("others", ["2024-03-01 10:00:00", "unknown"])
def test_the_times_of_a_log_of_positives_are_guessed_from_its_positives(others):
    times = [others] * 30 + [f"{day}/03/2024 02:39" for day in range(1, 31)]
    log = pd.DataFrame({"user_id": range(60), "item_id": range(60), "timestamp": times})
    log["event"] = ["view"] * 30 + ["buy"] * 30
    read = read_log(log, described={"rows": "positives", "behaviours": {"buy": "event == buy"}})
    assert read.rows.table["day"].nunique() == len(read.rows) == 30
