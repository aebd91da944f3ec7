"""A log is read unasked only where it leaves no doubt. Otherwise it gets a description to use."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import kuaisim
from kuaisim import InputError
from kuaisim.data.load import read_log
from kuaisim.data.prepare import prepare
from tests.data.official import pack

ROWS = 240
_RANDOM = np.random.default_rng(0)
CLICK = (_RANDOM.random(ROWS) < 0.3).astype(int)
COMMON = (_RANDOM.random(ROWS) < 0.7).astype(int)
LOG = pd.DataFrame(
    {
        "user_id": 100 + np.arange(ROWS) % 20,
        "item_id": 500 + _RANDOM.integers(15, size=ROWS),
        "timestamp": pd.date_range("2024-03-13", periods=ROWS, freq="h"),
        "click": CLICK,
        "purchase": CLICK * (_RANDOM.random(ROWS) < 0.3),
    }
)


@pytest.fixture
def by_the_guess(tmp_path):
    """Return a function that expects a refusal, and reads the log by the description in it."""

    def read(table, message, **options):
        table.to_csv(tmp_path / "log.csv", index=False, **options)
        with pytest.raises(InputError, match=message) as refusal:
            read_log(tmp_path / "log.csv")
        (tmp_path / "log.yaml").write_text(str(refusal.value).rpartition("\n\n")[2])
        return read_log(tmp_path / "log.yaml")

    return read


def assert_rewards_clicks(log, names=("click", "purchase")):
    assert (log.behaviours.primary, log.behaviours.names) == ("click", names)
    assert log.rows.feedback[:, 0].tolist() == CLICK.tolist()


@pytest.mark.parametrize("name", ["skipped", "dislike", "is_hate", "Not Interested"])
def test_a_negative_behaviour_is_never_rewarded(name):
    log = read_log(LOG.assign(**{name: 1 - CLICK}))
    assert (log.behaviours.primary, [*log.behaviours.positives]) == ("click", ["click", "purchase"])
    assert len(log.behaviours.negative) == 1


@pytest.mark.parametrize("behaviours", [["click", "dislike"], {"click": "click", "no": "dislike"}])
def test_nor_is_a_listed_one_unless_the_description_says_so(behaviours):
    table, keys = LOG.assign(dislike=COMMON), {"behaviours": behaviours}
    assert read_log(table, described=keys).behaviours.positives == {"click": 1}
    stated = read_log(table, described=keys | {"negative": [], "primary": "click"})
    assert stated.behaviours.negative == ()


@pytest.mark.parametrize(
    "keys",
    [
        {"behaviours": {"click": "click", "quick_skip": "dislike > 0"}},
        {"behaviours": {"purchase": "purchase", "low_rating": "dislike > 0"}},
        {"behaviours": ["click", "purchase", "dislike"], "negative": ["purchase"]},
    ],
)
def test_one_that_sounds_harmful_does_not_become_the_reward_unasked(keys):
    with pytest.raises(InputError, match=r"signs of harm|is the reward"):
        read_log(LOG.assign(dislike=COMMON), described=keys)


def test_counts_of_clicks_under_a_short_name_are_not_passed_over(by_the_guess):
    table = LOG.drop(columns="click").assign(clk=CLICK * (1 + np.arange(ROWS) % 5))
    assert by_the_guess(table, "clk").behaviours.primary == "clk"


def test_a_log_of_skips_alone_is_offered_their_absence(by_the_guess):
    log = by_the_guess(LOG.iloc[:, :3].assign(skipped=1 - CLICK), "behaviour to reward")
    assert (log.behaviours.primary, log.behaviours.negative) == ("kept", ("skipped",))
    assert log.rows.feedback[:, 0].tolist() == CLICK.tolist()


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("is_autoplay", np.where(COMMON, "Y", "N")),
        ("no_click", 1 - CLICK),
        ("clicked_before", COMMON),
        ("arm", 2 * COMMON - 1),
        ("item_likes", CLICK * (np.arange(ROWS) % 5)),
    ],
)
def test_an_unknown_binary_column_is_a_doubt(by_the_guess, name, values):
    assert_rewards_clicks(by_the_guess(LOG.assign(**{name: values}), f"behaviours: {name}"))


def test_a_position_is_no_behaviour():
    assert_rewards_clicks(read_log(LOG.assign(position=COMMON)))


@settings(max_examples=8)
@given(st.from_regex(r"[a-z]{1,6}_(click|like|x)", fullmatch=True).filter(lambda n: n[0] in "abcz"))
def test_a_column_with_an_unknown_name_is_never_read_unasked(name):
    with pytest.raises(InputError, match=name):
        read_log(LOG.assign(**{name: COMMON}))


@pytest.mark.parametrize(
    "values",
    [
        2 * CLICK - 1,
        CLICK * (1 + np.arange(ROWS) % 5),
        CLICK + 1,
        np.where(CLICK, "clicked", "ignored"),
        np.where(CLICK, "2024-03-13 10:00", ""),
        np.where(CLICK, "1", ""),
    ],
    ids=["signs", "counts", "codes", "words", "times", "gaps"],
)
def test_a_click_that_is_no_label_is_never_dropped(by_the_guess, values):
    assert_rewards_clicks(by_the_guess(LOG.assign(click=values), "row \\d+ .*: click is"))


@pytest.mark.parametrize("form", ["{:.0E}", "{:.18e}"])
def test_a_label_may_have_an_exponent(form):
    assert_rewards_clicks(read_log(LOG.assign(click=[form.format(label) for label in CLICK])))


def test_other_numbers_beside_a_click_are_no_doubt():
    numbers = {"click_count": 3 * CLICK, "y": range(ROWS), "play_time_ms": CLICK * range(ROWS)}
    assert_rewards_clicks(read_log(LOG.assign(**numbers)))


def test_a_reward_that_the_names_do_not_choose_is_a_doubt():
    with pytest.raises(InputError, match="which of label, click, purchase is the reward"):
        read_log(LOG.assign(label=COMMON))
    with pytest.raises(InputError, match=r"(?s)is the reward.*primary='click'"):
        read_log(LOG.assign(muffled=COMMON), described={"behaviours": ["click", "muffled"]})


def test_fit_refuses_a_frame_with_keywords_that_read_it():
    table = LOG.assign(is_autoplay=COMMON)
    with pytest.raises(InputError, match="is_autoplay") as refusal:
        kuaisim.fit(table)
    assert str(pickle.loads(pickle.dumps(refusal.value))) == str(refusal.value)
    assert str(refusal.value).endswith("\n\nbehaviours=['click', 'purchase'],\nprimary='click',\n")


def test_a_guess_keeps_what_a_description_states(tmp_path):
    pack(tmp_path / "a.zip", {"a.csv": LOG.assign(is_autoplay=COMMON).to_csv(index=False)})
    (tmp_path / "log.yaml").write_text("log: a.zip\nidle_minutes: 30\nfilter: user_id > 100")
    with pytest.raises(InputError) as refusal:
        read_log(tmp_path / "log.yaml")
    assert yaml.safe_load(str(refusal.value).rpartition("\n\n")[2]) == {
        "log": str(tmp_path / "a.zip"),
        "filter": "user_id > 100",
        "behaviours": ["click", "purchase"],
        "primary": "click",
        "idle_minutes": 30,
    }


def test_a_label_beside_a_column_of_events_is_a_behaviour():
    table = LOG.iloc[:, :3].assign(event_type=np.where(COMMON, "view", "play"), label=CLICK)
    assert read_log(table).behaviours.names == ("label",)
    with pytest.raises(InputError, match="are events, whose kind is in event_type"):
        read_log(table.rename(columns={"label": "is_new"}))


def test_events_are_suggested_by_their_meaning(by_the_guess):
    kinds = {"impression": LOG, "scroll": LOG, "skip": LOG[CLICK == 0], "click": LOG[CLICK == 1]}
    events = pd.concat([rows.iloc[:, :3].assign(event=kind) for kind, rows in kinds.items()])
    log = by_the_guess(events, "are events")
    assert_rewards_clicks(log, ("click", "skip"))
    assert log.behaviours.negative == ("skip",)


@pytest.mark.parametrize("placeholder", [-1, 0, 999_999, "unknown", "None"])
def test_a_placeholder_is_not_one_user(by_the_guess, placeholder):
    is_known = np.arange(ROWS) % 100 < 55
    table = LOG.assign(user_id=LOG["user_id"].astype(object).where(is_known, placeholder))
    log = by_the_guess(table, "looks like a placeholder", quoting=1)
    assert (len(log.rows.user_ids), log.rows.dropped) == (20, {"no user": (~is_known).sum()})
    real = {"placeholder_ids": {"user_id": []}}
    assert len(read_log(table.astype({"user_id": str}), described=real).rows.user_ids) == 21


def test_a_usual_placeholder_is_a_missing_user_and_an_item_may_have_one(by_the_guess):
    table = LOG.assign(user_id=LOG["user_id"].mask(LOG.index < 3, -1))
    assert read_log(table, described={"drop_missing_users": True}).rows.dropped == {"no user": 3}
    table = LOG.assign(item_id=LOG["item_id"].mask(LOG.index < 3, -1))
    assert by_the_guess(table, "item_id is '-1'").rows.dropped == {"no item": 3}


def test_signed_hashes_are_no_placeholders():
    users = (LOG["user_id"] - 110).mask(LOG.index < 40, -7)
    assert len(read_log(LOG.assign(user_id=users)).rows.user_ids) == 20


def test_day_numbers_are_not_seconds(by_the_guess):
    days = 1 + np.arange(ROWS) // 12
    log = by_the_guess(LOG.assign(timestamp=days), "before 1980")
    assert log.rows.table["day"].tolist() == days.tolist()
    hours = read_log(LOG.assign(timestamp=24 * days), described={"time_format": "hours"})
    assert hours.rows.table["day"].tolist() == days.tolist()


def test_a_spreadsheets_day_numbers_are_offered_as_dates(by_the_guess):
    log = by_the_guess(LOG.assign(timestamp=45_364 + np.arange(ROWS) / 24), "spreadsheet")
    assert log.rows.table.equals(read_log(LOG).rows.table)


def test_an_ambiguous_date_is_offered_in_its_likeliest_order(by_the_guess):
    dates = pd.date_range("2024-03-01", periods=ROWS, freq="h").strftime("%m/%d/%Y")
    log = by_the_guess(LOG.assign(timestamp=dates), "two orders")
    assert prepare(log).date_range() == ("2024-03-01", "2024-03-10")


SECONDS = LOG["timestamp"].astype("datetime64[s]").astype(int)
IDS = {"a": LOG["user_id"], "b": LOG["item_id"]}


@pytest.mark.parametrize(
    ("columns", "header", "shape"),
    [
        (
            {"user_id": IDS["a"], "session_id": 7, "click_article_id": IDS["b"]}
            | {"click_timestamp": 1000 * SECONDS},
            True,
            "positives",
        ),
        ({"userID": IDS["a"], "artistID": IDS["b"], "weight": range(ROWS)}, True, "positives"),
        (IDS | {"rating": 1 + 4 * CLICK, "time": SECONDS}, False, "impressions"),
        (IDS | {"time": LOG["timestamp"], "click": CLICK, "other": 0}, False, "impressions"),
        (
            {"Kunde": IDS["a"], "Ware": IDS["b"], "Zeit": LOG["timestamp"], "Klick": CLICK},
            True,
            "impressions",
        ),
        (LOG, True, "impressions"),
    ],
    ids=["globo", "lastfm", "movielens", "headerless", "german", "plain"],
)
def test_inspect_prints_a_description_of_any_log(cli, tmp_path, columns, header, shape):
    pd.DataFrame(columns).to_csv(tmp_path / "log.tsv", sep="\t", index=False, header=header)
    code, out, _ = cli("inspect", "log.tsv", "--json")
    assert code == 0
    (tmp_path / "log.yaml").write_text(json.loads(out)["description"])
    log = read_log(tmp_path / "log.yaml")
    assert (log.shape, len(log.rows)) == (shape, ROWS)
    assert (log.rows.user_ids[0], log.rows.item_ids[0]) == (100, 500)
    assert ("time" in log.rows.table) == ("weight" not in columns)
    assert shape == "positives" or log.rows.feedback[:, 0].tolist() == CLICK.tolist()


@pytest.mark.parametrize("line", ["u{},i{}", "{} {}", "{}::{}::3"])
def test_a_first_row_of_values_is_not_lost_as_a_header(cli, tmp_path, line):
    (tmp_path / "log.dat").write_text("\n".join(map(line.format, *IDS.values())))
    read = json.loads(cli("inspect", "log.dat", "--json")[1])["read"]
    assert read == {"rows": ROWS, "users": 20, "items": 15}


def test_a_folder_of_unlike_tables_is_offered_its_largest(tmp_path):
    LOG.to_csv(tmp_path / "rows.csv", index=False)
    (tmp_path / "jokes.csv").write_text("item_id,text\n500,a")
    with pytest.raises(InputError, match=r"(?s)not parts of one log.*\n\nlog: .*rows.csv"):
        read_log(tmp_path)


@pytest.mark.parametrize("name", ["Customer Ref", "visitor_uuid", "Account No."])
def test_an_id_may_be_called_a_reference_or_the_like(by_the_guess, name):
    log = by_the_guess(LOG.rename(columns={"user_id": name}).assign(platform="web"), "no column")
    assert not log.anonymous
    assert "These columns of the log are not used: platform." in log.notes


def test_a_column_that_may_hold_the_users_is_named(by_the_guess):
    by_the_guess(LOG.rename(columns={"user_id": "patron"}), "If one of patron holds the users")


def test_a_folders_other_tables_are_named(tmp_path):
    LOG.to_csv(tmp_path / "shown.csv", index=False)
    LOG[["item_id"]].drop_duplicates().to_csv(tmp_path / "catalog.csv", index=False)
    with pytest.raises(InputError, match=r"Only shown\.csv is read, and not catalog\.csv"):
        read_log(tmp_path)
