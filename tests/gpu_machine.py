"""Trains with only the updates on a GPU, and prints what failed. Run by test_devices.py.

RLlib is told that the learner's GPU is the emulated device. Nothing else is replaced.
"""

import json
import re
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

import ray
import torch
from ray.rllib.core.learner.torch import torch_learner

import kuaisim
from kuaisim.algorithms.registry import algorithm_named
from kuaisim.algorithms.rllib.learner import REPORTED
from kuaisim.extend import ITEMS, STATE, USER, Algorithm, Decision, Encoder, make_encoder
from kuaisim.platform.config.run_config import Resources
from kuaisim.platform.execution.trainable import build_trainer
from tests.helpers import BASELINES, OFFLINE, candidate_table, random_mask

GUIDE = Path(__file__).parents[1] / "docs" / "how-to" / "own-algorithm.md"


class CatalogueEncoder(Encoder):
    def setup(self):
        self.layer = torch.nn.Linear(32, STATE)

    def forward(self, observation):
        return self.layer(self.problem.catalogue.item_vectors[observation[:, ITEMS]].mean(1))


class UsesEverything(Algorithm):
    """It combines its inputs with each tensor and generator that the guide offers."""

    action_kind, learns_from = "hyper", "steps"

    def __init__(self, settings, problem):
        super().__init__(settings, problem)
        self.encoder = make_encoder(settings, problem)

    def make_optimizers(self):
        return {"all": torch.optim.Adam(self.parameters())}

    def act(self, observation, exploration=None):
        action = self.encoder(observation)[:, :32] + self.problem.catalogue.item_vectors[0]
        if exploration is not None:
            action += torch.randn(action.shape, generator=exploration.generator)
        return Decision(action.clamp(-1, 1))

    def update(self, batch):
        problem = self.problem
        targets = (batch.feedback - problem.catalogue.item_rates[batch.slate]) @ (
            problem.reward_weights
        )
        targets += torch.randn(targets.shape, generator=self.generator) + self.noise(targets)
        if problem.candidates is not None:
            targets *= problem.candidates.allows(batch.observation[:, USER], batch.slate)
        loss = (self.encoder(batch.observation)[:, :1] - targets).square().mean()
        self.optimizers["all"].zero_grad()
        loss.backward()
        self.optimizers["all"].step()
        return {"loss": loss.detach()}


def trainer_for(simulator, name, task, env, given):
    kind, small = algorithm_named(name), {"users": 4, "batch_size": 4, "steps_per_sync": 4}
    fields = kind.settings_type.model_fields
    quick = {"warmup": 0, "updates_per_step": 0.25, "epochs": 1, "minibatches": 1}
    small |= {key: value for key, value in quick.items() if key in fields}
    spec = SimpleNamespace(
        algorithm=name,
        settings=kind.settings_for(task, small | given).model_dump(),
        task=task,
        seed=0,
        execution={},
        data=given.get("data"),
    )
    job = SimpleNamespace(spec=spec, env=env, resources=Resources(), gpus_per_learner=0.5)
    return build_trainer(job, simulator)


def learn_and_resume(trainer, device):
    assert next(trainer.learner_group._learner.algorithm.buffers()).device == device
    assert any(trainer.train().get("learners", {}).get(REPORTED) for _ in range(30))
    trainer.set_state(trainer.get_state())
    trainer.train()


def main(folder, scratch):
    torch.set_num_threads(1)
    simulator = kuaisim.load_simulator(folder)
    for text, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", GUIDE.read_text(), re.S):
        Path(scratch, name).write_text(text)
    sys.path.append(scratch)
    table = Path(scratch, "candidates.csv")
    candidate_table(simulator, random_mask(simulator, 0)).to_csv(table, index=False)
    tasks = dict(reversed(BASELINES))
    cases = [(name, tasks[name], {"data": "log"} if name in OFFLINE else {}) for name in tasks]
    cases += [
        ("reward_ranker:RewardRanker", "session", {"encoder": "tag_encoder:TagCounts"}),
        ("offline_ranker:OfflineRanker", "session", {"data": "log"}),
        ("examples.reinforce:Reinforce", "session", {}),
        (
            f"{__spec__.name}:UsesEverything",
            "session",
            {"encoder": f"{__spec__.name}:CatalogueEncoder"},
        ),
    ]
    ray.init(num_cpus=1, include_dashboard=False, log_to_driver=False)
    from tests.second_device import DEVICE, Factories

    torch_learner.get_device = lambda *_: DEVICE
    Factories().__enter__()
    errors = {}
    for name, task, given in cases:
        for env in ({}, {"candidates": str(table)}):
            label = " ".join([name, *env])
            try:
                learn_and_resume(trainer_for(simulator, name, task, env, given), DEVICE)
                errors[label] = None
            except RuntimeError:
                errors[label] = traceback.format_exc(-4)
    print(json.dumps(errors))


if __name__ == "__main__":
    main(*sys.argv[1:])
