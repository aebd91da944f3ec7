"""Jester's Excel files and its long form give the same rows."""

import numpy as np
import pandas as pd
import pytest

from kuaisim.core.errors import InputError
from kuaisim.data.load import read_log
from tests.data.official import pack
from tests.helpers import as_frame

_MAIN = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
_LINKS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
_LIST = "http://schemas.openxmlformats.org/package/2006/relationships"


def workbook(rows, folder):
    """Return the bytes of the least that makes an Excel file."""

    def link(kind, target):
        entry = f'<Relationship Id="r" Type="{_LINKS}/{kind}" Target="{target}"/>'
        return f'<Relationships xmlns="{_LIST}">{entry}</Relationships>'

    cells = ("".join(f"<c><v>{value}</v></c>" for value in row) for row in rows)
    body = "<sheetData>" + "".join(f"<row>{row}</row>" for row in cells) + "</sheetData>"
    sheets = '<sheets><sheet name="a" sheetId="1" r:id="r"/></sheets>'
    files = {
        "_rels/.rels": link("officeDocument", "xl/workbook.xml"),
        "xl/workbook.xml": f'<workbook xmlns="{_MAIN}" xmlns:r="{_LINKS}">{sheets}</workbook>',
        "xl/_rels/workbook.xml.rels": link("worksheet", "worksheets/a.xml"),
        "xl/worksheets/a.xml": f'<worksheet xmlns="{_MAIN}">{body}</worksheet>',
    }
    return pack(folder / "workbook.zip", files).read_bytes()


@pytest.fixture
def sheet():
    ratings = np.random.default_rng(0).choice([-10, 3.99, 4, 10, 99], (6, 100))
    return np.column_stack([(ratings != 99).sum(1), ratings])


def test_both_forms_give_each_rating_once_and_a_like_from_4(sheet, tmp_path):
    people, jokes = (sheet[:, 1:] != 99).nonzero()
    long = pd.DataFrame({"user_id": people + 1, "item_id": jokes + 1})
    long["rating"] = sheet[:, 1:][people, jokes]
    (tmp_path / "long").mkdir()
    long.to_csv(tmp_path / "long/ratings.csv", index=False)
    (tmp_path / "long/jokes.csv").write_text("item_id,text\n")
    archive = pack(tmp_path / "jester.zip", {"jester-data-1.xlsx": workbook(sheet, tmp_path)})
    expected = sorted(zip(long["user_id"], long["item_id"], long["rating"] >= 4, strict=True))
    for path in (archive, tmp_path / "long"):
        rows = as_frame(read_log(path))[["user_id", "item_id", "like"]]
        assert sorted(rows.itertuples(index=False, name=None)) == expected


def test_people_are_numbered_through_the_three_files(sheet, tmp_path):
    for number in (1, 3):
        (tmp_path / f"jester-data-{number}.xlsx").write_bytes(workbook(sheet[:2], tmp_path))
    assert read_log(tmp_path).rows.user_ids.tolist() == [1, 2, 48_484, 48_485]


def test_a_damaged_sheet_is_refused(sheet, tmp_path):
    file = tmp_path / "jester-data-1.xlsx"
    for content, message in (
        (b"<html>", "cannot be read as an Excel file"),
        (workbook(sheet[:, 1:], tmp_path), "101 full columns"),
        (workbook(2 * sheet, tmp_path), "from -10 to 10"),
    ):
        file.write_bytes(content)
        with pytest.raises(InputError, match=message):
            read_log(tmp_path)
