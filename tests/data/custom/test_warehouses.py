"""What warehouses write, a description's conditions, and the inputs that look valid but are not."""

import gzip
import io
import re

import pandas as pd
import pytest

from kuaisim import InputError
from kuaisim.data.load import read_log
from kuaisim.data.prepare import prepare
from tests.helpers import as_frame

LOG = """\
user_id,item_id,timestamp,click
1,a,2024-03-08 11:47:00,1
1,b,2024-03-09 11:48:00,0
2,a,2024-03-09 11:49:00,0
2,b,2024-03-09 11:50:00,1
"""


def frame(**columns):
    return pd.read_csv(io.StringIO(LOG)).assign(**columns)


@pytest.fixture
def read(tmp_path):
    def read(table, **keys):
        (tmp_path / "log.csv").write_text(
            table if isinstance(table, str) else table.to_csv(index=False)
        )
        return read_log(tmp_path / "log.csv", described=keys)

    return read


def assert_clean(log):
    pd.testing.assert_frame_equal(as_frame(log), as_frame(read_log(frame())))


JSON_LINES = frame().to_json(orient="records", lines=True)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("log.jsonl", JSON_LINES.encode()),
        ("log.ndjson", ("\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n")).encode()),
        ("log.json.gz", gzip.compress(JSON_LINES.encode(), mtime=0)),
        ("log.json", frame().astype(str).to_json(orient="records", indent=2).encode()),
        ("log.jsonl", JSON_LINES.replace('"click":1', '"click":true,"a/b~":{"c":[1]}').encode()),
    ],
    ids=range(5),
)
def test_json_is_read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert_clean(read_log(tmp_path / name))
    assert_clean(read_log(tmp_path))


def test_a_json_part_may_lack_a_key_or_be_empty(tmp_path):
    lines = JSON_LINES.replace(',"click":0', "").splitlines()
    for number, line in enumerate([lines[1], lines[0], "", lines[2], lines[3]]):
        (tmp_path / f"part-{number}.json").write_text(line)
    for keys in ({}, {"behaviours": "click"}):
        log = read_log(tmp_path, described=keys | {"empty_as_zero": True})
        assert log.rows.feedback[:, 0].tolist() == [0, 1, 0, 1]
    with pytest.raises(InputError, match="has no column like"):
        read_log(tmp_path, described={"behaviours": "like"})


def test_a_column_of_kinds_does_not_make_a_log_of_impressions_events(read):
    assert_clean(read(frame(action=["click", "view", "view", "click"])))


def test_a_json_file_that_was_cut_off_is_refused(tmp_path):
    (tmp_path / "log.jsonl").write_text(JSON_LINES[:-20])
    with pytest.raises(InputError, match=r"log.jsonl cannot be read .*Malformed JSON") as refusal:
        read_log(tmp_path / "log.jsonl")
    # DuckDB's own message names our scratch copy, and goes on to advise its options and show SQL.
    assert not re.search(r"rows\.json|Try |LINE |read_json", str(refusal.value))


def test_partition_folders_are_columns_but_not_behaviours(tmp_path):
    table = frame(shard=[1, 0, 0, 1], page=["a b", "a b", "c/d", "c/d"])
    table.to_parquet(tmp_path / "log", partition_cols=["user_id", "shard", "page"])
    (tmp_path / "log/schema.json").write_text("{}")
    log = read_log(tmp_path / "log", described={"filter": "page == c/d"})
    assert (log.rows.user_ids.tolist(), log.behaviours.names) == ([2], ("click",))
    assert log.rows.dropped == {"outside the filter": 2}


def test_recboles_files_are_read_as_they_are(tmp_path):
    header = ["user_id:token", "item_id:token", "timestamp:float", "click:float"]
    frame().to_csv(tmp_path / "d.inter", sep="\t", index=False, header=header)
    (tmp_path / "d.item").write_text("item_id:token\tclass:token_seq\na\tDrama War\nb\tWar\n")
    log = read_log(tmp_path)
    assert_clean(log)
    assert log.item_features["class"].tolist() == [["Drama", "War"], ["War"]]
    # A description of release 0.1.0 had to name the types too.
    columns = dict(zip(("user_id", "item_id", "timestamp"), header, strict=False))
    keys = {"columns": columns, "behaviours": {"click": "click_float"}}
    assert_clean(read_log(tmp_path / "d.inter", described=keys))


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("event in [cart, 'Buy now']", [0, 1, 1, 0]),
        ("event NOT IN (cart, buy now)", [1, 0, 0, 1]),
        ("stars in [1, 5]", [1, 0, 0, 1]),
        ("stars >= 2 and event != cart", [0, 0, 1, 1]),
        ("click or event == cart and stars > 2", [1, 0, 0, 1]),
        ("(click or event == cart) and stars > 1", [0, 1, 0, 1]),
        ("not click and stars < 3", [0, 1, 0, 0]),
        ("event == buy now and click", [0, 0, 0, 0]),
        ("event == rock and roll", [0, 0, 0, 1]),
        ("event not in [NA, view] and timestamp < 2024-03-09 11:49", [0, 1, 0, 0]),
        ("user_id != 01", [1, 1, 1, 1]),
        ("Signed in or out", [0, 0, 1, 1]),
        ('event == "x\'); DROP TABLE all_rows; --" or stars == 1', [1, 0, 0, 0]),
    ],
)
def test_conditions(read, condition, expected):
    table = frame(
        event=["view", "cart", "buy now", "rock and roll"],
        stars=[1, 2, 3, 5],
        signed_in_or_out=[0, 0, 1, 1],
    )
    log = read(table, behaviours={"b": condition}, rows="impressions")
    assert log.rows.feedback[:, 0].tolist() == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"filter": "click == 1 && stars == 2"}, "is not a condition"),
        ({"filter": "(" * 500 + "click" + ")" * 500}, "at most"),
        ({"filter": "not " * 900 + "click == 1"}, "at most"),
        ({"filter": "item_id != a and not clik"}, "no column clik"),
        ({"filter": "item_id != a & not click"}, "is not a condition"),
        ({"filter": "item_id != [a, b]"}, "is not a condition"),
        ({"filter": "~click"}, "is not a condition"),
        ({"amounts": {"paid": "click / (2 * user_id)"}}, "without brackets"),
        ({"amounts": {"paid": "click + user_id"}}, "is not an amount"),
        ({"filter": "page in [a]"}, "no column page"),
        ({"filter": "item_id > 3"}, "row 1 below the header: item_id is 'a'"),
        ({"filter": "click > 1"}, "every row .* is dropped: outside the filter"),
        ({"amounts": {"paid": "click * -2"}}, "row 1 .* must lie between 0 and"),
        ({"amounts": {"paid": "1 / click"}}, "row 2 .* must lie between 0 and"),
        ({"amounts": {"paid": "2 *"}}, "is not an amount"),
        ({"shown": "click"}, "shown is for `rows: events`"),
        ({"file_order": True}, "for a log without times"),
    ],
)
def test_a_faulty_description_gets_one_message(read, keys, message):
    with pytest.raises(InputError, match=message):
        read(LOG, **keys)


@pytest.mark.parametrize("empty", ["", "NULL", r"\N", "NA"])
def test_empty_labels_are_zero_only_on_request(read, empty):
    text = LOG.replace(",0\n", f",{empty}\n")
    with pytest.raises(InputError, match="row 2 below the header: click is") as refusal:
        read(text)
    assert empty or "set `empty_as_zero: true`" in str(refusal.value)
    assert_clean(read(text, empty_as_zero=True))


@pytest.mark.parametrize("missing", ["", "NULL", "null", r"\N", "None", "nan", "NA"])
def test_rows_without_a_user_are_refused_or_dropped_and_counted(read, missing):
    text = LOG + f"{missing},a,2024-03-09 12:00:00,1\n" * 2
    with pytest.raises(InputError, match=r"row 5 below the header: user_id .*drop_missing_users"):
        read(text)
    log = read(text, drop_missing_users=True)
    assert_clean(log)
    assert log.rows.dropped == {"no user": 2}


def test_a_thousands_point_is_not_read_as_a_decimal_point(read):
    text = frame(paid=["1,5", "0", "1.200", "0"]).to_csv(sep=";", index=False)
    with pytest.raises(InputError, match=r"row 3 .* without thousands separators"):
        read(text, amounts="paid")


def test_file_order_is_the_order_of_a_log_without_times(read):
    table = pd.DataFrame({"user_id": 1, "item_id": [5, 3, 9, 1, 7], "click": [0, 1, 0, 1, 1]})
    data = prepare(read(table, columns={"timestamp": None}, file_order=True), 1)
    assert data.item_ids[data.rows.items].tolist() == [5, 3, 9, 1, 7]


@pytest.mark.parametrize("values", [[1, 1, 0, 0], [1, 1, 1, 1]])
def test_a_column_that_never_varies_within_a_user_is_no_behaviour(read, values):
    log = read(frame(is_member=values))
    assert_clean(log)
    assert any("is_member" in note and "not taken as a behaviour" in note for note in log.notes)
    assert read(frame(is_member=values), primary="is_member").behaviours.primary == "is_member"


@pytest.mark.parametrize("within", ["user_id", "item_id", "day"])
def test_nor_is_one_that_describes_an_item_or_a_visit(read, within):
    table = pd.MultiIndex.from_product(
        [range(20), range(20), (1, 2)], names=["user_id", "item_id", "day"]
    )
    table = table.to_frame(index=False)
    table = table.assign(timestamp="2024-03-0" + table["day"].astype(str), flag=table[within] % 2)
    with pytest.raises(InputError, match="flag never varies within"):
        read(table.drop(columns="day"))


@pytest.mark.parametrize("labels", ["tfft", "TFFT", "YNNY"])
def test_postgres_labels(read, labels):
    log = read(frame(click=[*labels], purchase=[1, 0, 0, 0]))
    assert (log.behaviours.primary, log.rows.feedback[:, 0].tolist()) == ("click", [1, 0, 0, 1])


@pytest.mark.parametrize(
    "ending", [".000 -0800", " -08:00", " -08", "-08:00[America/Los_Angeles]", " -0800 PST"]
)
def test_a_space_before_the_offset(read, ending):
    assert_clean(read(LOG.replace(" 11:", " 03:").replace(":00,", f":00{ending},")))


@pytest.mark.parametrize("form", ["%y%m%d%H", "%y%m%d", "%y%m%d%H%M", "%y%m%d%H%M%S", "%d%m%Y"])
def test_a_date_in_digits_is_not_taken_for_unix_time(read, form):
    table = frame(timestamp=pd.date_range("2024-03-01 09:00", periods=4, freq="7D").strftime(form))
    with pytest.raises(InputError, match=f"looks like a date.*{form}"):
        read(table)
    assert prepare(read(table, time_format=form), 1).date_range() == ("2024-03-01", "2024-03-22")


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
@pytest.mark.parametrize("items", [[[1, 2]] * 4, [{"a": 1}] * 4])
def test_a_list_or_a_record_is_not_an_id(tmp_path, suffix, items):
    getattr(frame(item_id=items), f"to_{suffix}")(tmp_path / f"log.{suffix}", index=False)
    with pytest.raises(InputError, match=r"not one id.*rows: slates"):
        read_log(tmp_path / f"log.{suffix}")


def test_json_parts_are_the_log_beside_a_csv_of_users(tmp_path):
    log = pd.DataFrame({"user_id": [1, 1, 2, 2], "item_id": [1, 2, 1, 2], "click": [1, 0, 0, 1]})
    log["timestamp"] = "2024-01-01"
    log.to_json(tmp_path / "part-0.jsonl", orient="records", lines=True)
    pd.DataFrame({"user_id": [1, 2], "city": ["a", "b"]}).to_csv(
        tmp_path / "users.csv", index=False
    )
    assert len(read_log(tmp_path).rows.table) == 4
