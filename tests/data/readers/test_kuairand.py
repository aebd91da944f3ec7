import gzip

import pandas as pd
import pytest

from kuaisim import InputError
from kuaisim.data.load import read_log
from kuaisim.data.readers.kuairand import USER_FEATURES
from tests.helpers import as_frame

LOG = """\
user_id,video_id,date,time_ms,is_click,is_like,is_follow,is_comment,is_forward,is_hate,long_view,tab
0,7,20220425,1650882384975,1,0,0,0,0,0,1,1
0,8,20220426,1650899000000,0,1,0,0,0,0,0,1
1,7,20220425,1650882384000,0,0,0,0,0,1,0,1
1,7,20220425,1650882384000,0,0,0,0,0,1,0,1
1,7,20220425,1650882384000,0,0,0,0,0,1,0,2
"""
VIDEOS = """\
video_id,video_type,upload_type,video_duration,music_type,tag
7,NORMAL,Web,87433.0,9.0,"39,2"
8,AD,Web,,,
9,AD,Web,100.0,9,2
"""
USERS = f"user_id,{','.join(USER_FEATURES)}\n0,high,-124{',1' * 11}\n1,low,0{',' * 11}\n"


def write(folder, log=LOG, videos=VIDEOS, name="log_standard_a_pure.csv"):
    (folder / "data").mkdir(parents=True, exist_ok=True)
    (folder / "data" / name).write_bytes(log if isinstance(log, bytes) else log.encode())
    (folder / "data/video_features_basic_pure.csv").write_text(videos)
    (folder / "data/user_features_pure.csv").write_text(USERS)
    return folder


@pytest.mark.parametrize(("last", "seconds"), [("0", [1.5] * 4 + [0]), ("", None)])
def test_watch_time_is_offered_if_every_row_has_it(tmp_path, last, seconds):
    values = ["play_time_ms", *["1500"] * 4, last]
    lines = map(",".join, zip(LOG.splitlines(), values, strict=True))
    amounts = read_log(write(tmp_path, "\n".join(lines))).rows.amounts
    assert (amounts if amounts is None else amounts["watch_seconds"].tolist()) == seconds


def test_rows_and_features(tmp_path):
    log = read_log(write(tmp_path))
    rows = as_frame(log)
    assert rows["item_id"].tolist() == [7, 8, 7, 7, 7]
    assert rows["is_hate"].tolist() == [False, False, True, True, True]
    assert rows["time"][0] == 1650882384975
    # The second row's time falls on the 25th in UTC, and its `date` decides.
    assert rows["day"][:2].tolist() == [19107, 19108]
    assert log.rows.duplicates == 1
    assert log.item_features.loc[7, ["tag", "music_type", "video_duration"]].tolist() == [
        ["39", "2"],
        "9",
        8,
    ]
    assert log.item_features.loc[8, ["tag", "music_type", "video_duration"]].isna().all()
    assert log.user_features["is_live_streamer"].tolist() == ["0", "0"]


def test_either_level_of_the_archive_and_every_part(tmp_path):
    write(write(tmp_path), name="log_standard_b_pure.csv")
    write(tmp_path, gzip.compress(LOG.encode()), name="log_standard_b_pure.csv.gz")
    write(tmp_path, name="log_random_pure.csv")
    assert len(read_log(tmp_path).rows) == len(read_log(tmp_path / "data").rows) == 10


@pytest.mark.parametrize(
    ("suffix", "official", "partial"),
    [("pure", True, True), ("1k", True, False), ("27k_part2", True, False), ("mine", False, False)],
)
def test_only_official_releases_state_random_rates(tmp_path, suffix, official, partial):
    log = read_log(write(tmp_path, name=f"log_standard_a_{suffix}.csv"))
    assert log.random_rates == ({"is_click": 0.176, "long_view": 0.085} if official else {})
    assert ("calibration, not evidence" in str(log.fit_notes)) == official
    assert ("when a pool video was shown" in str(log.notes)) == log.partial == partial
    assert log.rows.context["tab"].tolist() == ["1", "1", "1", "1", "2"]

    log = read_log(write(tmp_path, name=f"log_random_{suffix}.csv"))
    assert (log.randomised, log.random_rates, log.partial) == (True, {}, partial)
    assert "calibration" not in str(log.fit_notes)


@pytest.mark.parametrize(("ids", "what"), [("0,99", "item"), ("99,7", "user")])
def test_a_random_log_with_nothing_in_common_is_refused(tmp_path, ids, what):
    random = f"{HEADER}\n{ids},20220425,1650882384975,1,0,0,0,0,0,1,1\n"
    with pytest.raises(InputError, match=f"log_random_pure.csv.* has no {what} in common"):
        read_log(write(write(tmp_path), random, name="log_random_pure.csv"))


HEADER, BODY = LOG.split("\n", 1)
SAVED_OTHERWISE = {
    "semicolons": LOG.replace(",", ";"),
    "tabs": LOG.replace(",", "\t"),
    "mark and CRLF": "\ufeff" + LOG.replace("\n", "\r\n"),
    "mixed line ends": LOG.replace("\n", "\r\n", 3),
    "header spelling": HEADER.upper().replace("_", " ").replace(",", " , ") + "\n" + BODY,
    "title": "My export\n\n" + LOG,
    "padded title": "My export" + "," * 11 + "\n" + LOG,
    "empty rows": LOG.replace("\n1,7", "\n\n" + "," * 11 + "\n1,7", 1) + "\n\n",
    "words for labels": LOG.replace("975,1,0,0", "975,TRUE,false,0.0"),
    "ISO dates": LOG.replace("20220425", "2022-04-25"),
    "floats for ids": LOG.replace("0,7,", "0.0,7.0,"),
    "trailing separators": LOG.replace("\n", ",\n"),
    "no last newline": LOG.rstrip(),
}


@pytest.mark.parametrize("form", SAVED_OTHERWISE)
def test_a_file_as_people_save_it_reads_the_same(tmp_path, form):
    clean = read_log(write(tmp_path / "clean"))
    other = read_log(write(tmp_path / "it's [1] x=y", SAVED_OTHERWISE[form]))
    pd.testing.assert_frame_equal(as_frame(other), as_frame(clean))
    assert other.rows.duplicates == clean.rows.duplicates


def test_gzip_reads_the_same(tmp_path):
    folder = write(tmp_path, gzip.compress(LOG.encode()), name="log_standard_pure.csv.gz")
    assert len(read_log(folder).rows) == 5


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (LOG.replace("is_like", "liked"), "has no column is_like"),
        (LOG.replace("tab", "is_like"), "two columns named is_like"),
        (LOG.replace("000,0,1,0", "000,2,1,0"), "row 2 below the header: is_click is '2'.*0 or 1"),
        (LOG.replace("0,8,", ",8,"), "row 2 below the header: user_id is empty"),
        (LOG.replace("0,8,", "0.5,8,"), "user_id is '0.5'"),
        (LOG.replace("1650882384975", "1.65088E+12"), "time_ms is '1.65088E.12'"),
        (LOG.replace("20220426", "03/04/2022"), "date is '03/04/2022'"),
        (LOG.replace("20220426", "20220431"), "date is '20220431'"),
        (LOG[:-3], "row 5 below the header, has fewer values.*cut off"),
        (LOG.replace("0,8,", "0,0,8,"), "row 2 below the header, has more values"),
        (LOG.replace(",1\n0,8", ',"1\n0,8'), "Close any open quote"),
        (HEADER, "no rows"),
        ("", "is empty"),
        (LOG.encode("utf-16"), "UTF-8"),
    ],
)
def test_a_wrong_file_is_named_with_its_row_and_cause(tmp_path, log, message):
    with pytest.raises(InputError, match=f"log_standard_a_pure.csv.*{message}"):
        read_log(write(tmp_path, log))


def test_conflicting_features_are_refused(tmp_path):
    with pytest.raises(InputError, match="two different rows for video_id 9"):
        read_log(write(tmp_path, videos=VIDEOS + "9,AD,Web,5.0,9,2\n"))


def test_missing_things_are_named(tmp_path):
    with pytest.raises(InputError, match="nowhere does not exist"):
        read_log(tmp_path / "nowhere")
    (write(tmp_path) / "data/user_features_pure.csv").unlink()
    with pytest.raises(InputError, match="has no user_features_"):
        read_log(tmp_path)
