"""Reading custom logs: the ways that people save them, their descriptions, and their errors."""

import gzip
import io

import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kuaisim import InputError
from kuaisim.data.load import read_log
from kuaisim.data.prepare import prepare
from kuaisim.data.readers.rows import SizeLimits
from kuaisim.data.summary import summarise
from tests.data.official import pack
from tests.helpers import as_frame

LOG = """\
user_id,item_id,timestamp,like,click,seconds
007,NA,2022-04-25 23:50:00,0,1,1.5
7,b,2022-04-25 10:00:00,0,0,30
007,b,2022-04-26 00:10:00,1,1,12.25
7,NA,2022-04-27 09:00:00,0,1,4
"""
HEADER, *LINES = LOG.splitlines()
TIMES = [line.split(",")[2] for line in LINES]


def frame():
    return pd.read_csv(io.StringIO(LOG), dtype={"user_id": str}, keep_default_na=False)


def timed(form):
    text = LOG
    for time in TIMES:
        text = text.replace(time, str(form(pd.Timestamp(time, tz="UTC"))))
    return text


def strftime(form):
    return timed(lambda time: time.strftime(form))


@pytest.fixture
def read(tmp_path):
    def read(content=LOG, name="log.csv", yaml=None):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        if yaml is None:
            return read_log(tmp_path / name)
        (tmp_path / "log.yaml").write_text(f"log: {name}\n{yaml}")
        return read_log(tmp_path / "log.yaml")

    return read


def assert_clean(log):
    data = prepare(log, 1)
    assert (data.user_ids.tolist(), data.item_ids.tolist()) == (["7", "007"], ["b", "NA"])
    assert data.behaviours.names == ("click", "like")
    assert (data.rows.users.tolist(), data.rows.items.tolist()) == ([0, 0, 1, 1], [0, 1, 1, 0])
    assert data.rows.feedback.int().tolist() == [[0, 0], [1, 0], [1, 0], [1, 1]]
    assert (data.times // 1000).tolist() == [1650880800, 1651050000, 1650930600, 1650931800]
    assert data.days.tolist() == [19107, 19109, 19107, 19108]


def test_it_needs_no_settings_and_says_what_it_chose(read):
    log = read()
    assert_clean(log)
    assert log.notes == (
        "The behaviours are the columns of zeros and ones: click, like.",
        "These columns of the log are not used: seconds.",
        "The primary behaviour is click, the commonest.",
    )


SAVED_OTHERWISE = {
    "semicolons": LOG.replace(",", ";").replace(".", ","),
    "tabs": LOG.replace(",", "\t"),
    "mark and CRLF": "\ufeff" + LOG.replace("\n", "\r\n"),
    "header spelling": "\n".join([" User ID,itemId , TimeStamp,Like,CLICK,Seconds (s)", *LINES]),
    "title": 'My "export, of April\n\n' + LOG,
    "empty rows": LOG.replace("\n7,", "\n\n,,,,,\n7,"),
    "words": LOG.replace(",0,1,", ",false,TRUE,").replace(",1,1,", ",1.0,yes,"),
    "quoted": frame().to_csv(index=False, quoting=1),
    "with an index": frame().to_csv(),
    "unsorted": "\n".join([HEADER, *reversed(LINES)]),
    "other order of columns": frame().iloc[:, ::-1].to_csv(index=False),
    "seconds": timed(lambda time: int(time.timestamp())),
    "float seconds": timed(lambda time: time.timestamp()),
    "milliseconds": timed(lambda time: int(time.timestamp()) * 1000),
    "nanoseconds": timed(lambda time: int(time.timestamp()) * 10**9),
    "T and Z": strftime("%Y-%m-%dT%H:%M:%S.000Z"),
    "an offset": timed(lambda time: time.tz_convert("Asia/Shanghai").isoformat()),
    "slashes": strftime("%Y/%m/%d %H:%M"),
    "digits": strftime("%Y%m%d%H%M%S"),
    "digits to the minute": strftime("%Y%m%d%H%M.0"),
    "a line break in a value": LOG.replace("12.25", '"a, b\nc"'),
    "day first": strftime("%d.%m.%Y %H:%M"),
    "month first": strftime("%-m/%d/%y %-I:%M %p"),
}


@pytest.mark.parametrize("form", SAVED_OTHERWISE)
def test_a_file_as_people_save_it_reads_the_same(read, form):
    assert_clean(read(SAVED_OTHERWISE[form], "it's {} [1].csv"))


def test_gzip_parquet_a_folder_and_a_dataframe_read_the_same(read, tmp_path):
    typed = frame().astype({"timestamp": "datetime64[ns]", "like": bool, "click": float})
    assert_clean(read(gzip.compress(LOG.encode()), "log.csv.gz"))
    assert_clean(read(typed.to_parquet(), "log.parquet"))
    assert_clean(read_log(typed.astype({"item_id": "category"}).set_index("user_id")))
    zoned = typed["timestamp"].dt.tz_localize("UTC").dt.tz_convert("America/New_York")
    assert_clean(read_log(typed.assign(timestamp=zoned)))

    parts = tmp_path / "parts/day=1"
    parts.mkdir(parents=True)
    typed[:2].to_parquet(parts / "a.parquet")
    frame()[2:].iloc[:, ::-1].to_csv(parts.parent / "b.csv", index=False, sep=";")
    (parts / "._a.csv").write_text("\0")
    (parts.parent / "c.txt").write_text(LOG)
    log = read_log(parts.parent)
    assert_clean(log)
    assert log.notes[:2] == (
        "These are in the folder, and are not read: c.txt.",
        "Only some files are under day=..., so that is not a column.",
    )
    assert_clean(read_log(typed.assign(band=pd.cut(typed["seconds"], 2))))
    assert_clean(read(gzip.compress(LOG.encode()), "LOG.CSV.GZ"))
    assert_clean(
        read(pack(tmp_path / "a.zip", {"a.csv": LOG}).read_bytes(), "a.zip", "primary: click")
    )


def test_numbers_come_back_as_numbers_and_text_as_text(read):
    numbered = frame().assign(user_id=[10, 9, 10, 9])
    assert read(numbered.to_csv()).rows.user_ids.tolist() == [9, 10]
    assert read_log(numbered.astype({"user_id": float})).rows.user_ids.tolist() == [9, 10]
    assert read_log(numbered.astype({"user_id": str})).rows.user_ids.tolist() == ["9", "10"]
    assert read(numbered.astype({"user_id": float}).to_csv()).rows.user_ids.tolist() == [9, 10]
    for ids in ([3, -1], [1, 2**64 - 1], ["1", "1.0"]):
        assert read(numbered.assign(user_id=ids * 2).to_csv()).rows.user_ids.tolist() == ids


IDS = st.text(st.characters(exclude_categories=["C", "Z"]) | st.sampled_from("\"',; "), min_size=1)


@settings(max_examples=5)
@given(st.lists(IDS.filter(str.strip).map(str.strip), min_size=20, max_size=20))
def test_any_text_is_an_id(tmp_path_factory, ids):
    path = tmp_path_factory.mktemp("ids") / "log.csv"
    rows = pd.DataFrame({"user_id": ids, "item_id": ids[::-1], "timestamp": 5, "click": 0})
    rows.to_csv(path, index=False, quoting=1)
    real = {"placeholder_ids": {"user_id": [], "item_id": []}}
    found = as_frame(read_log(path, described=real))[["user_id", "item_id"]].astype(str)
    assert found.to_numpy().tolist() == rows[["user_id", "item_id"]].to_numpy().tolist()


NAMED = [f"{a}{b}" for a in ("", "is_", "has_", "did_") for b in ("buy", "tap", "save", "play")]
MANY = [f"b{number}" for number in range(17)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LOG.replace(":00,1,1", ":00,2,1"), "log.csv, row 3 below the header: like is '2'.*0 or 1"),
        (LOG.replace(":00,1,1", ":00,,1"), "row 3 below the header: like is empty"),
        (LOG.replace("\n7,b", "\n,b"), "log.csv, row 2 below the header: user_id is empty"),
        (LOG.replace("\n7,b", "\n1.23457E+18,b"), "row 2 .*digits lost"),
        (LOG[:-8], "log.csv, row 4 below the header, has fewer values.*cut off"),
        (strftime("03/04/2022"), "row 1 .*'03/04/2022'.*two orders.*time_format"),
        (strftime("%y-%m-%d"), "row 1 .*'22-04-25'.*two orders"),
        (LOG.replace(",1.5", ',"Al').replace("12.25", '12"'), "row 1 .*hold the rows after it"),
        (LOG.replace(TIMES[1], "03/04/22"), "row 2 .*'03/04/22'. It must be a time"),
        (LOG.replace(TIMES[1], "2022-02-30"), "row 2 .*'2022-02-30'"),
        (LOG.replace(TIMES[1], ""), "row 2 .*timestamp is empty"),
        (LOG.replace(TIMES[1], "1.65088E+12"), "row 2 .*plain digits"),
        (timed(lambda time: 44676.5), "row 1 .*spreadsheet's day number"),
        (LOG.replace(TIMES[3], "16510"), "row 4 .*decades before.*cut off"),
        (LOG.replace(",0,0,", ",0,1,"), "click is 1 in every row.*positives only"),
        (frame().iloc[:, :3].to_csv(index=False), "no column of zeros and ones.*positives only"),
        (LOG.replace("timestamp", "ts"), "no column timestamp.*it names.* ts,.*under `columns`"),
        (LOG.replace("seconds", "Like"), "two columns named like"),
        (HEADER, "no rows"),
        (frame().assign(**dict.fromkeys(NAMED, 0)).to_csv(), "18 behaviours, and the limit is 16"),
        (LOG.replace("b", "é").encode("latin-1"), "log.csv cannot be read.*UTF-8"),
    ],
)
def test_a_wrong_log_is_named_with_its_row_and_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        prepare(read(content), 1)


def test_cut_off_packed_files_are_refused(read):
    for name, content in {
        "a.csv.gz": gzip.compress(LOG.encode()),
        "a.pq": frame().to_parquet(),
    }.items():
        with pytest.raises(InputError, match=f"{name} cannot be read"):
            read(content[:-12], name)


def test_an_error_in_a_folder_or_a_dataframe_names_its_location(tmp_path):
    (tmp_path / "a.csv").write_text(LOG)
    (tmp_path / "b.csv").write_text(LOG.replace("\n7,b", "\n,b"))
    with pytest.raises(InputError, match=r"b\.csv, row 2 below the header: user_id is empty"):
        read_log(tmp_path)
    (tmp_path / "b.csv").write_text(LOG.replace("like", "share"))
    with pytest.raises(InputError, match=r"only one of .*a\.csv and .*b\.csv has the column like"):
        read_log(tmp_path)
    with pytest.raises(InputError, match="the DataFrame, row 2: item_id is empty"):
        read_log(frame().assign(item_id=[1, None, 2, 3]))


RATINGS = """\
Who;What;When;Stars;Event
u;a;03/04/2022 23:50;4,5;Buy
u;b;04/04/2022 00:10;1;it's {}
u;c;04/04/2022 07:00;3;view
v;a;04/04/2022 09:00;4;view
"""
MAPPED = """\
columns: {user_id: who, item_id: What, timestamp: When}
time_format: "%d/%m/%Y %H:%M"
behaviours:
  Liked: Stars >= 4
  seen: stars>0.5
  bought: event == buy
  odd: event == it's {}
primary: liked
negative: odd
"""


def test_a_description_maps_columns_and_derives_behaviours(read):
    log = read(RATINGS, yaml=MAPPED)
    assert log.behaviours.names == ("liked", "seen", "bought", "odd")
    assert (log.behaviours.primary, log.behaviours.negative) == ("liked", ("odd",))
    assert log.rows.feedback.T.tolist() == [[1, 0, 0, 1], [1, 1, 1, 1], [1, 0, 0, 0], [0, 1, 0, 0]]
    assert as_frame(log)["time"][0] == pd.Timestamp("2022-04-03 23:50Z").timestamp() * 1000


@pytest.mark.parametrize(
    ("rule", "days", "sessions"),
    [
        ("", [0, 1, 0, 2], 4),
        ("time_zone: America/New_York", [0, 0, 0, 2], 3),
        ("idle_minutes: 20", [0, 0, 0, 2], 3),
        ("idle_minutes: 19", [0, 1, 0, 2], 4),
    ],
)
def test_the_session_rules(read, rule, days, sessions):
    log = read(strftime("%Y-%m-%dT%H:%MZ").replace("Z", ":00Z"), yaml=rule)
    assert (as_frame(log)["day"] - 19107).iloc[[0, 2, 1, 3]].tolist() == days
    assert summarise(log, prepare(log, 1))["sessions"] == sessions


def test_a_condition_that_never_holds_is_pointed_out(read):
    log = read(yaml="behaviours:\n- quiet: like == false\n- typo: item_id == bb")
    assert log.rows.feedback.sum(0).tolist() == [3, 0]
    assert prepare(log, 1).notes[-1].startswith("No row has typo.")


def test_a_time_without_a_zone_is_in_the_stated_one(read):
    utc, local = (as_frame(read(yaml=f"time_zone: {zone}")) for zone in ("UTC", "Asia/Shanghai"))
    assert set(utc["time"] - local["time"]) == {8 * 3_600_000}
    assert utc["day"].equals(local["day"])


def test_a_log_without_times_is_said_to_have_none_and_its_order_decides_nothing(read):
    first, second = (
        prepare(read(text, yaml="columns: {timestamp: null}"), 1)
        for text in (LOG, SAVED_OTHERWISE["unsorted"])
    )
    assert (first.timed, first.split, first.date_range()) == (False, "last_share", None)
    assert "no timestamps" in first.notes[-1]
    assert torch.equal(first.rows.items, second.rows.items)


@pytest.mark.parametrize(
    ("yaml", "message"),
    [
        ("behavior: [like]", "log.yaml: unknown key 'behavior'. Did you mean 'behaviours'"),
        ("behaviours: [share]", "has no column share"),
        ("behaviours: [seconds]", "row 1 below the header: seconds is '1.5'.*0 or 1"),
        ("behaviours: [seconds > 2]", "give 'seconds > 2' a name"),
        ("behaviours: {a: seconds > 1 & like > 0}", "is not a condition"),
        ("behaviours: {a: item_id > 1}", "item_id is 'NA'. It must be a number"),
        ("behaviours: {a: like, A: click}", "give each a distinct name"),
        (f"behaviours: {MANY}", "17 behaviours, and the limit is 16"),
        ("primary: clik", "primary: unknown behaviour 'clik'. Did you mean 'click'"),
        ("primary: like\nnegative: [like]", "both primary and negative"),
        ("time_zone: Beijing", "time_zone: unknown zone 'Beijing'"),
        ("time_format: '%d/%m/%Y'", "row 1 .*a time written as %d/%m/%Y"),
        ("time_format: '%Q'", "time_format"),
        ("time_zone: localtime", "unknown zone"),
        ("columns: {user_id: item_id}", "same column"),
        ("columns: {timestamp: null}\nidle_minutes: 5", "needs a timestamp"),
        ("item_features: nowhere.csv", "nowhere.csv does not exist"),
    ],
)
def test_a_wrong_description_names_the_cause(read, yaml, message):
    with pytest.raises(InputError, match=message):
        read(yaml=yaml)


def test_feature_tables_become_categories(tmp_path):
    items = pd.DataFrame({"item_id": [f"{n:03}" for n in range(32)], "price": range(32)})
    items = items.assign(title="The " + items["item_id"], genres="a | b", tags="['x y', 'z']")
    items = items.assign(words="p q", shop_id=items["price"] % 17 // 1).astype({"price": str})
    items.loc[1, "price"] = "unknown"
    log = items[["item_id"]].assign(user_id=1, timestamp=5, click=[0, 1] * 16)
    log.to_csv(tmp_path / "log.csv", index=False)
    items.to_csv(tmp_path / "items.csv", index=False)
    (tmp_path / "User Features.csv").write_text("User ID,age\n1,young\n2,old\n")

    found = read_log(tmp_path)
    assert found.user_features.to_dict("index") == {1: {"age": ["young"]}}
    last = {"genres": ["a", "b"], "price": 15, "tags": ["x y", "z"], "words": ["p q"]}
    assert found.item_features.loc["031"].to_dict() == last
    assert pd.isna(found.item_features.loc["001", "price"])
    assert found.notes[-2].startswith("price has no number in 1 row")
    assert found.notes[-1].endswith("are not used: shop_id.")
    assert found.item_titles["031"] == "The 031"

    with pytest.raises(InputError, match=r"row 2: price is '1,234\.5'\. It must be a number"):
        read_log(log, described={"item_features": items.replace("unknown", "1,234.5")})
    table = {"file": items.rename(columns={"item_id": "sku"}), "id": "sku", "columns": "shop_id"}
    found = read_log(log, described={"item_features": table | {"lists": {"words": " "}}})
    assert found.item_features.loc["031"].to_dict() == {"shop_id": ["14"], "words": ["p", "q"]}
    with pytest.raises(InputError, match=r"no item_id of the DataFrame is in the log.*'000'"):
        read_log(log, described={"item_features": items.assign(item_id=range(32))})


def test_a_subsampled_log_is_a_part_of_the_whole_and_every_row_is_accounted_for(log_folder):
    whole = as_frame(read_log(log_folder))
    few, more = (read_log(log_folder, SizeLimits(max_users=n)).rows.user_ids for n in (50, 200))
    assert (len(few), len(more)) == (50, 200)
    assert set(few) < set(more)

    log = read_log(log_folder, SizeLimits(max_users=200, max_items=40))
    theirs, cut = whole[whole["user_id"].isin(more)], as_frame(log)
    expected = theirs[theirs["item_id"].isin(log.rows.item_ids)].reset_index(drop=True)
    pd.testing.assert_frame_equal(cut, expected)
    assert len(cut) == theirs["item_id"].value_counts().iloc[:40].sum()
    summary = summarise(log, prepare(log))
    assert summary["dropped_rows"] == {
        "beyond --max-users": len(whole) - len(theirs),
        "beyond --max-items": len(theirs) - len(cut),
        "under --min-interactions": len(cut) - summary["rows"],
    }


def test_empty_rows_are_counted(read):
    log = read(SAVED_OTHERWISE["empty rows"])
    assert summarise(log, prepare(log, 1))["dropped_rows"] == {"empty": 2}


def test_a_log_too_large_to_hold_is_refused_unread(tmp_path):
    with (tmp_path / "log.csv").open("wb") as file:
        file.truncate(11 * 10**9)
    with pytest.raises(InputError, match=r"11 GB.*--max-users"):
        read_log(tmp_path / "log.csv")
