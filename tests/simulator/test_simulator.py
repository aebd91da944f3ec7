import pickle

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
