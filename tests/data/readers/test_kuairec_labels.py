import os
from pathlib import Path

import pytest

from kuaisim import InputError
from kuaisim.data.readers.kuairec import read_labels
from tests.extras.studies import labels


@pytest.fixture
def folder(tmp_path):
    return labels.write(tmp_path / "tables")


def test_the_official_files_and_label_tables_read_alike(folder, tmp_path):
    small, big, _ = labels.tables()
    read = read_labels(folder)
    assert read.fingerprint == read_labels(labels.write(tmp_path / "o", official=True)).fingerprint
    assert read.positives.flatten().tolist() == (small["watch_ratio"] > 2).tolist()
    assert len(read.training.users) == (big["watch_ratio"] > 2).sum()
    assert read.tags.shape == (labels.VIDEOS, labels.TAGS)


def test_no_label_of_the_small_matrix_reaches_training(folder):
    before = read_labels(folder).fingerprint
    with (folder / "labels/big_positives_sample.csv").open("a") as file:
        file.write("0,0\n3,6\n")
    read = read_labels(folder)
    assert read.fingerprint == before
    assert read.notes[0].startswith("2 training positives are inside")


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("small_positives", "user_id,video_id\n0,3\n0,897", r"row 2.*'897'.*not in small_videos"),
        ("small_positives", "user_id,video_id\n1,3", r"user_id is '1'.*not in user_features"),
        ("small_positives", "user_id,video_id\n", "small_positives.csv has no positives"),
        ("small_positives", "user_id,video_id\n0,x", "must be a whole number"),
        ("small_videos", "video_id\n0\n4", r"'4'.*unknown.*item_categories.csv"),
        ("small_videos", "video_id\n", "small_videos.csv has no rows"),
        ("big_positives_sample", "user_id,video_id\n0,4", r"'4'.*unknown.*item_categories.csv"),
        ("big_positives_sample", "user_id,video_id\n", "sample.csv has no positives"),
        ("big_positives_sample", "user_id,video_id\n0,0", "inside the small matrix"),
        ("big_positives", "user_id,video_id\n", "has both"),
    ],
)
def test_a_bad_table_is_named_with_its_cause(folder, file, text, message):
    (folder / f"labels/{file}.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_labels(folder)


def test_a_table_of_positives_that_also_holds_negatives_is_refused(folder):
    labels.tables()[0].to_csv(folder / "labels/small_positives.csv", index=False)
    with pytest.raises(InputError, match=r"watch_ratio is '2.0'. Every row of this table"):
        read_labels(folder)


def test_a_sample_of_the_small_matrix_is_refused(tmp_path):
    labels.write(tmp_path, official=True)
    labels.tables()[0][::7].to_csv(tmp_path / "data/small_matrix.csv")
    with pytest.raises(InputError, match="not the fully observed matrix"):
        read_labels(tmp_path)


@pytest.mark.real_data
@pytest.mark.skipif(not os.environ.get("KUAISIM_DATA"), reason="KUAISIM_DATA is not set")
def test_the_real_labels():
    read = read_labels(Path(os.environ["KUAISIM_DATA"]) / "KuaiRec")
    assert (*read.positives.shape, read.positives.sum()) == (1411, 3327, 216_147)
    assert read.tags.shape == (3327, 31)
