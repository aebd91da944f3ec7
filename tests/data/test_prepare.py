from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kuaisim import InputError
from kuaisim.data.attributes import MAX_VALUES, Attributes
from kuaisim.data.behaviours import Behaviours, pack, unpack
from kuaisim.data.dataset import RawLog, Rows, split_rows
from kuaisim.data.prepare import k_core, prepare
from kuaisim.data.summary import summarise

ROWS = st.lists(st.tuples(*[st.integers(0, 4)] * 4, st.booleans()), max_size=40).map(
    lambda rows: [*rows, (0, 0, 0, 0, True), (0, 0, 0, 0, False)]
)


def raw(rows):
    table = pd.DataFrame(rows, columns=["user", "item", "time", "day", "click"])
    ids, behaviours = pd.RangeIndex(5), Behaviours(names=("click",), primary="click")
    read = {"rows": len(rows), "users": table["user"].nunique(), "items": table["item"].nunique()}
    found = Rows(ids, ids, table, table[["click"]].to_numpy(bool), read, {}, 0)
    return RawLog("tiny", (), behaviours, found, pd.DataFrame(), pd.DataFrame(), "a day")


@given(ROWS, st.integers(1, 4))
def test_the_filter_agrees_with_dropping_one_row_at_a_time(rows, least):
    left = dict(enumerate(rows))
    while True:
        users, items = (Counter(row[column] for row in left.values()) for column in (0, 1))
        thin = [i for i, row in left.items() if min(users[row[0]], items[row[1]]) < least]
        if not thin:
            break
        del left[thin[0]]
    columns = np.array(rows).T
    assert k_core(columns[0], columns[1], least).tolist() == list(left)


@given(ROWS, st.randoms(use_true_random=False))
def test_the_order_of_the_file_changes_nothing(rows, random):
    first, second = prepare(raw(rows), 1), prepare(raw(random.sample(rows, len(rows))), 1)
    for name in ("users", "items", "feedback"):
        assert torch.equal(getattr(first.rows, name), getattr(second.rows, name))
    assert torch.equal(first.days, second.days)


@given(ROWS)
def test_a_rows_past_is_its_users_strictly_earlier_rows(rows):
    data = prepare(raw(rows), 1)
    users, times = data.rows.users, data.times
    expected = ((users[:, None] == users) & (times[:, None] > times)).sum(1)
    assert torch.equal(data.past_lengths(), expected)


def test_a_filter_that_leaves_nothing_names_one_that_works():
    log = raw([(user, item, 0, 0, True) for user in range(3) for item in range(4)])
    with pytest.raises(InputError, match=r"no rows of tiny.*--min-interactions 3 or lower"):
        prepare(log, 10**9)


def test_the_summary_accounts_for_every_row():
    rows = [(0, 0, 0, 1, True), (0, 0, 1, 1, False), (0, 0, 2, 4, False), (0, 0, 3, 5, False)]
    log = raw([*rows, (1, 0, 0, 1, True)])
    summary = summarise(log, prepare(log, 2))
    assert (summary["rows"], summary["sessions"], summary["rates"]) == (4, 3, {"click": 0.25})
    assert summary["dropped"] == {"rows": 1, "users": 1, "items": 0}
    assert summary["return_gaps"] == {"1": 0.5, "3": 0.5}


@pytest.mark.parametrize(("days", "held_out"), [(3, 1), (9, 1), (10, 2), (14, 2), (30, 5)])
def test_the_last_days_are_held_out(days, held_out):
    data = prepare(raw([(0, 0, day, 2 * day, day == 0) for day in range(days)]), 1)
    split = split_rows(data)
    assert split.sizes() == {"train": days - 2 * held_out, "valid": held_out, "test": held_out}
    assert data.days[split.train].max() < data.days[split.valid].min()
    assert data.days[split.valid].max() < data.days[split.test].min()


@given(ROWS, st.sampled_from(["last_rows", "last_share"]))
def test_each_users_last_rows_are_held_out(rows, rule):
    data = prepare(raw(rows + [(0, 0, 5 + time, 0, True) for time in range(20)]), 1, rule)
    split = split_rows(data)
    for user, count in enumerate(data.rows.lengths.tolist()):
        held = min(5, count // 3) if rule == "last_rows" else int(0.15 * count + 0.5)
        is_own = data.rows.users == user
        parts = (split.valid + 2 * split.test)[is_own]
        by_time = [part for _, part in sorted(zip(data.times[is_own], parts.tolist(), strict=True))]
        assert by_time == [0] * (count - 2 * held) + [1] * held + [2] * held


def visits(days, items, users=200, **fields):
    """Each user has 20 rows. `days` and `items` are functions of the user and the row's number."""
    user, number = np.divmod(np.arange(20 * users), 20)
    day = days(user, number)
    table = pd.DataFrame({"user": user, "item": items(user, number), "time": day, "day": day})
    ids = pd.RangeIndex(users), pd.RangeIndex(table["item"].max() + 1)
    rows = Rows(*ids, table, number[:, None] % 2 == 0, {}, {}, 0)
    return replace(raw([]), rows=rows, **fields)


def every_day(user, number):
    return number


def one_day(user, number):
    return user % 20


def lasting(user, number):
    return (user + number) % 30


def of_that_day(user, number):
    return 20 * one_day(user, number) + number


@pytest.mark.parametrize(
    ("log", "split", "note"),
    [
        (visits(every_day, lasting), "days", None),
        (visits(every_day, every_day), "days", None),
        (visits(one_day, lasting), "last_share", "only 0% of the test days' rows are of users"),
        (visits(one_day, lasting, anonymous=True), "days", None),
        (visits(one_day, of_that_day), "days", "The items go stale"),
        (visits(lambda user, number: number // 10, lasting), "last_share", "only 2 day(s)"),
    ],
)
def test_the_default_split_is_by_days_unless_another_shows_more_taste(log, split, note):
    data = prepare(log)
    assert data.split == split
    assert [note in text for text in data.notes] == ([True] if note else [])
    assert (prepare(log, split="days").split, prepare(log, split="days").notes) == ("days", ())


def test_users_with_one_row_each_are_split_by_days():
    assert prepare(raw([(day, 0, day, day, day == 0) for day in range(5)]), 1).split == "days"


@pytest.mark.parametrize("rule", ["last_rows", "last_share"])
def test_any_item_of_a_basket_may_be_held_out(rule):
    data = prepare(visits(one_day, every_day), split=rule)
    counts = data.rows.items[split_rows(data).test].bincount(minlength=20)
    assert counts.min() > counts.float().mean() / 2


def test_a_catalogue_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr("kuaisim.data.prepare.MAX_ITEMS", 2)
    with pytest.raises(InputError, match=r"3 items after the filter.*--max-items"):
        prepare(raw([(0, item, 0, 0, item == 0) for item in range(3)]), 1)


def test_two_days_cannot_be_split(dataset):
    with pytest.raises(InputError, match="3 days or more"):
        split_rows(replace(dataset, days=dataset.days % 2))


def test_attributes_hold_lists_and_gaps():
    table = pd.DataFrame({"kind": ["a", None, "b"], "tag": [["x", "y"], ["y"], []], "none": None})
    attributes = Attributes.encode(table)
    assert attributes.names == ("kind=a", "kind=b", "tag=y", "tag=x")
    assert attributes.one_hot().tolist() == [[1, 0, 1, 1], [0, 0, 1, 0], [0, 1, 0, 0]]


def test_a_column_keeps_its_commonest_values():
    names = Attributes.encode(pd.DataFrame({"c": [*range(1000), 999]})).names
    assert (len(names), names[0]) == (MAX_VALUES, "c=999")


def test_feedback_survives_packing():
    codes = torch.arange(2**16)
    assert torch.equal(pack(unpack(codes, 16)), codes.int())
    assert unpack(torch.tensor(6), 3).tolist() == [0, 1, 1]
