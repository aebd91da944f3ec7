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
from kuaisim.data.dataset import RawLog
from kuaisim.data.prepare import core, prepare
from kuaisim.data.split import split_by_days
from kuaisim.data.summary import summarise

ROWS = st.lists(st.tuples(*[st.integers(0, 4)] * 4, st.booleans()), min_size=1, max_size=40)


def raw(rows):
    table = pd.DataFrame(rows, columns=["user_id", "item_id", "time", "day", "click"])
    behaviours = Behaviours(names=("click",), primary="click")
    return RawLog("tiny", (), behaviours, table, 0, pd.DataFrame(), pd.DataFrame())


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
    assert core(columns[0], columns[1], least).tolist() == list(left)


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
    data = prepare(raw([(0, 0, day, 2 * day, True) for day in range(days)]), 1)
    split = split_by_days(data)
    assert split.sizes() == {"train": days - 2 * held_out, "valid": held_out, "test": held_out}
    assert data.days[split.train].max() < data.days[split.valid].min()
    assert data.days[split.valid].max() < data.days[split.test].min()


def test_two_days_cannot_be_split(dataset):
    with pytest.raises(InputError, match="3 days or more"):
        split_by_days(replace(dataset, days=dataset.days % 2))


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
