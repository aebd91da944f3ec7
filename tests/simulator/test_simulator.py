import pickle

import pandas as pd

import kuaisim
from kuaisim.core.paths import Location
from kuaisim.simulator.simulator import drop_stored_form


def test_a_simulator_without_its_stored_form_is_sent_by_name_and_saves_whole(simulator, tmp_path):
    simulator.save(tmp_path / "copy")
    loaded = kuaisim.load_simulator(tmp_path / "copy")
    drop_stored_form(loaded, Location.of(tmp_path / "copy"))

    sent = pickle.dumps(loaded)
    assert len(sent) < len(pickle.dumps(simulator)) / 100
    assert pickle.loads(sent).checksum == simulator.checksum
    loaded.save(tmp_path / "again")
    assert kuaisim.load_simulator(tmp_path / "again").checksum == simulator.checksum


def test_the_training_and_test_rows_are_the_whole_log_with_its_times(simulator_folder, dataset):
    simulator = kuaisim.load_simulator(simulator_folder)
    training, test = simulator.training_rows(), simulator.test_rows()
    assert (
        list(training) == list(test) == ["user_id", "item_id", *simulator.behaviours, "timestamp"]
    )
    assert training["timestamp"].max() < test["timestamp"].min()
    rows = pd.concat([training, test]).sort_values(["user_id", "timestamp"], kind="stable")
    assert rows["item_id"].tolist() == dataset.item_ids[dataset.rows.items].tolist()
    assert rows["timestamp"].dt.as_unit("ms").astype("int64").tolist() == dataset.times.tolist()
    assert simulator.log.dataset.past_lengths().equal(dataset.past_lengths())
