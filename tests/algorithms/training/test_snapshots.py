"""A trainer's snapshot is all that a trial needs in order to continue."""

import pickle

import cloudpickle
import pytest
import torch

from kuaisim.algorithms.registry import ALGORITHMS
from kuaisim.algorithms.training.trainer import make_trainer
from tests.helpers import BASELINES, OFFLINE

SMALL = {"users": 4, "batch_size": 4, "steps_per_sync": 4, "warmup": 0, "updates_per_step": 0.25}
SMALL |= {"epochs": 1, "minibatches": 1}


@pytest.mark.parametrize(("name", "task"), dict(BASELINES).items())
def test_a_new_trainer_continues_from_it_to_the_same_weights(simulator, name, task):
    kind = ALGORITHMS[name]
    given = {key: value for key, value in SMALL.items() if key in kind.settings_type.model_fields}
    settings = kind.settings_for(task, given | ({"data": "log"} if name in OFFLINE else {}))
    unbroken, continued = (make_trainer(kind, settings, simulator, task) for _ in range(2))
    while not unbroken.has_updated:
        unbroken.train(1)
    continued.restore(pickle.loads(cloudpickle.dumps(unbroken.snapshot())))
    updates = unbroken.average.count
    while unbroken.average.count == updates:
        unbroken.train(1)
        continued.train(1)
    weights = [trainer.algorithm.state_dict() for trainer in (unbroken, continued)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
