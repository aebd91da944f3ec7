"""Prints the host waits of training on a device. Run by test_devices.py."""

import json
import sys
from contextlib import contextmanager

import pandas as pd
import torch

import kuaisim
from kuaisim.algorithms.registry import ALGORITHMS
from kuaisim.algorithms.training.trainer import Trainer
from kuaisim.core.devices import resolve_device
from kuaisim.envs.scenarios.registry import SCENARIOS
from kuaisim.extras.speed.device_check import cuda_waits
from kuaisim.simulator.models.registry import FITTED
from kuaisim.simulator.simulator import Simulator
from kuaisim.simulator.stored_form import bundle_of
from tests.helpers import ONLINE_BASELINES, untrained


class WithRAdam(ALGORITHMS["a2c"]):
    """Torch's RAdam counts its steps on the default device, as its Adam did in version 2.11."""

    def make_optimizers(self):
        return {"all": torch.optim.RAdam(self.parameters())}


def trainer_on(device, simulator, there, name, task, env, **settings):
    kind = {**ALGORITHMS, "radam": WithRAdam}[name]
    small = {"users": 4, "batch_size": 8, "steps_per_sync": 2, **settings}
    small |= {"warmup": 0, "updates_per_step": 0.5} if kind.learns_from == "replay" else {}
    small |= {"minibatches": 1} if "minibatches" in kind.settings_type.model_fields else {}
    algorithm = untrained(kind, simulator, task, env=env, **small).for_learning(0, device=device)
    stepped = kuaisim.make(
        task, there, users=4, action=algorithm.problem.action, device=device, **env
    )
    return Trainer(algorithm, stepped, seed=0)


def unfitted(kind, simulator):
    """Return the same users under another response model, with its initial weights."""
    model = kind(simulator.catalogue, kind.settings_type(), "calibrated")
    bundle = bundle_of(kind.name, simulator.catalogue, simulator.histories, model, None, None)
    return Simulator(bundle)


@contextmanager
def emulated_waits():
    from tests.second_device import UNORDERED, WAITS

    WAITS.clear()
    yield WAITS
    # A scenario's sums are of counts, which are exact in any order.
    assert not [where for where in UNORDERED if "/scenarios/" not in where], UNORDERED


def main(folder, device_name):
    torch.set_num_threads(1)
    simulator = kuaisim.load_simulator(folder)
    is_emulated = device_name == "emulated"
    if is_emulated:
        from tests.second_device import Factories
    others = {
        name: unfitted(kind, simulator) for name, kind in FITTED.items() if name != "posterior"
    }
    if is_emulated:
        Factories().__enter__()
    device = resolve_device(device_name)
    there, found = simulator.to(device), {}
    scenarios = {"scenario": list(SCENARIOS.built_in), "leave": "probabilistic"}
    cases = [(*it, {}) for it in ONLINE_BASELINES] + [("ppo", "retention", scenarios)]
    cases += [(name, "session", {"retrieval": "indexed"}) for name in ("a2c", "ddpg", "slateq")]
    cases += [("radam", "session", {})]
    listed = {"candidates": pd.DataFrame({"item_id": simulator.item_ids[:70]})}
    cases += [(name, "listwise", listed) for name in ("listcvae", "prm")]
    cases += [(name, "session", listed) for name in ("a2c", "slot_ppo")]
    trainers = {
        " ".join([name, task, *env]): trainer_on(device, simulator, there, name, task, env)
        for name, task, env in cases
    }
    ddpg = "ddpg", "session", {}
    trainers["transformer encoder"] = trainer_on(
        device, simulator, there, *ddpg, encoder="transformer"
    )
    for name, other in others.items():
        trainers[f"{name} users"] = trainer_on(device, other, other.to(device), *ddpg)
    for label, trainer in trainers.items():
        trainer.train(1)
        with emulated_waits() if is_emulated else cuda_waits() as waits:
            reports = trainer.train(2)
        found[label] = {"waits": sorted({*waits}), "learned": bool(reports)}
        trainer.restore(trainer.snapshot())
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
