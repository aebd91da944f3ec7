"""The saved simulator may know the whole log. The one that is checked knows no test response."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch

import kuaisim
from kuaisim.data.dataset import split_rows
from kuaisim.simulator.fit import fit_dataset
from kuaisim.simulator.simulator import Simulator
from kuaisim.simulator.stored_form import bundle_of
from tests.helpers import generator


def assert_same_users(first, second):
    def tensors(simulator):
        return [
            simulator.model.state_dict(),
            simulator.start_states,
            simulator.histories.tensors(),
            simulator.exposure.state_dict(),
            vars(simulator.amount_model),
        ]

    torch.testing.assert_close(tensors(first), tensors(second), atol=0, rtol=0)


def test_other_test_responses_change_the_saved_amounts_and_nothing_before_them(
    personalised_dataset,
):
    dataset = personalised_dataset.select(personalised_dataset.rows.users < 400)
    rows, test = dataset.rows, split_rows(dataset).test
    amounts = torch.rand(len(rows), 1, generator=generator())
    changed = replace(
        rows, feedback=rows.feedback & ~test[:, None], amounts=amounts * (1 + 9 * test[:, None])
    )
    plain, other = (
        fit_dataset(replace(dataset, rows=given, amounts=("seconds",)))
        for given in (replace(rows, amounts=amounts), changed)
    )
    assert plain.exposure.sharpness > 0
    assert_same_users(plain.before_test(), other.before_test())
    assert other.amount_model.items[:, 0, 0].mean() > 2 * plain.amount_model.items[:, 0, 0].mean()
    assert other.fit_report["amounts"]["seconds"]["simulated"]["mean"] == pytest.approx(
        0.5, rel=0.1
    )


def test_the_checked_model_is_stored_and_takes_the_saved_ones_place(simulator, tmp_path):
    checked = copy.deepcopy(simulator.model)
    checked.item_means += 1
    checked.link.exclusions = []
    fitted = simulator.catalogue, simulator.histories, simulator.model, None, simulator.report
    Simulator(bundle_of("two", *fitted, log=simulator.log, checked_model=checked)).save(tmp_path)
    loaded = kuaisim.load_simulator(tmp_path)
    earlier = pickle.loads(pickle.dumps(loaded.before_test()))

    for found, model in ((loaded, simulator.model), (earlier, checked)):
        torch.testing.assert_close(found.model.state_dict(), model.state_dict(), atol=0, rtol=0)
        assert found.model.link.exclusions == model.link.exclusions
    assert earlier.training_rows().equals(simulator.training_rows())
    assert earlier.test_rows().empty
    assert earlier.now < simulator.test_rows()["timestamp"].min() < loaded.now
