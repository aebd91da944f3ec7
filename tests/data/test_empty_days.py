import pandas as pd
import pytest

from kuaisim.cli.data import inspection
from kuaisim.data.load import LoadSettings
from kuaisim.data.summary import summarise


def load(days_by_user, keys=None, **settings):
    rows = [
        (user, 0, f"2024-03-{day:02} 23:50", day % 2)
        for user, days in enumerate(days_by_user)
        for day in days
    ]
    log = pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp", "click"])
    return LoadSettings(**{"min_interactions": 1, **settings}).load(log, keys)


def test_empty_days_are_named_and_gaps_across_them_are_unknown():
    log, dataset = load([[1, 3, 7, 8, 10], [2, 3]])
    visits = dataset.visits()
    assert visits["gap"].fillna(0).tolist() == [2, 0, 1, 0, 0, 1, 0]
    assert visits["days_left"].tolist() == [2, 0, 1, 0, 0, 1, 0]
    summary = summarise(log, dataset)
    assert summary["empty_days"] == [["2024-03-04", "2024-03-06"], ["2024-03-09", "2024-03-09"]]
    assert summary["return_gaps"] == {"1": 2 / 3, "2": 1 / 3}
    assert summary["mean_return_gap"] == 4 / 3
    assert "on 4 day(s): 2024-03-04 to 2024-03-06, 2024-03-09." in str([*inspection(summary)])


def test_a_day_whose_rows_the_filter_drops_is_not_empty():
    _, dataset = load([[1, 3, 4], [2], [9]], min_interactions=2)
    assert dataset.empty_days == ()
    assert dataset.visits()["gap"].dropna().tolist() == [2, 1]
    assert not any("Nothing was logged" in note for note in dataset.notes)


@pytest.mark.parametrize("zone", ["UTC", "Asia/Kathmandu", "America/St_Johns"])
def test_a_day_whose_rows_are_cut_is_not_empty(zone):
    log, dataset = load([[1, 2, 6], [1, 3, 6], [1, 4, 6]], {"time_zone": zone}, max_users=1)
    assert summarise(log, dataset)["empty_days"] == [["2024-03-05", "2024-03-05"]]
