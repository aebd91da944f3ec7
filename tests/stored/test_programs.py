"""Plug-ins and logs that release 0.1.0 accepted, and that meet a later name or check."""

from typing import ClassVar, Literal

import numpy as np
import pandas as pd
import pytest
import torch

import kuaisim
from kuaisim.data.readers.registry import read_log
from kuaisim.extend import Algorithm, Decision, LeaveRule, NetworkSettings
from kuaisim.platform.config.experiment import Experiment
from kuaisim.platform.execution.checks import _try_networks
from kuaisim.policies.trained import Policy
from tests.helpers import untrained


class AfterThree(LeaveRule):
    def start(self, users):
        return torch.zeros(len(users))

    def step(self, state, l_reward, feedback, luck):
        return state + 1, state + 1 >= self.depth()


class SetupAfterInit(AfterThree):
    def __init__(self, simulator, settings):
        super().__init__(simulator, settings)
        self.base = 2
        self.setup()

    def setup(self):
        self.limit = self.base + 1

    def depth(self):
        return self.limit


class SetupWithArgument(AfterThree):
    def setup(self, limit):
        return limit

    def depth(self):
        return self.setup(3)


class OptionsAsData(AfterThree):
    options: ClassVar = {"depth": 3}

    def depth(self):
        return self.options["depth"]


class PlainOptions(AfterThree):
    class Options:
        depth = 3

    def depth(self):
        return self.Options.depth


@pytest.mark.parametrize("rule", [SetupAfterInit, SetupWithArgument, OptionsAsData, PlainOptions])
def test_a_rule_may_use_the_names_that_were_reserved_later(simulator, rule):
    name = f"{__name__}:{rule.__name__}"
    result = kuaisim.evaluate("random", simulator, "session", users=4, leave=name)
    assert result.metrics["session/depth"]["mean"] == 3


class OwnEncoders(NetworkSettings):
    encoder: Literal["pooled", "transformer", "lstm"] = "lstm"


class OwnNames(Algorithm):
    action_kind, learns_from, settings_type = "slate", "steps", OwnEncoders

    def __init__(self, settings, problem):
        super().__init__(settings, problem)
        self.item_scores = torch.nn.Parameter(-torch.arange(float(problem.catalogue.n_items)))

    def make_optimizers(self):
        return {}

    def act(self, observation, exploration=None):
        return Decision(self.item_scores.topk(6).indices.expand(len(observation), -1))

    def update(self, batch):
        return {}


def test_an_algorithm_may_call_its_weights_item_scores(truth):
    algorithm, origin = untrained(OwnNames, truth, "session"), {"env": {}}
    policy = Policy.assemble(f"{__name__}:OwnNames", algorithm, algorithm.state_dict(), origin)
    assert policy.recommend("u") == truth.item_ids[:6].tolist()
    assert policy.item_scores(kuaisim.make("session", truth, users=2).reset()) is None


@pytest.mark.parametrize("encoder", ["lstm", "transformer"])
def test_an_algorithm_may_name_encoders_of_its_own(truth, encoder):
    mine = {"algorithm": f"{__name__}:OwnNames", "encoder": encoder}
    values = {"name": "e", "simulator": "s", "task": "session", "algorithms": {"mine": mine}}
    experiment = Experiment.parse(values)
    _try_networks(truth, experiment, "mine")
    assert experiment.entries["mine"].settings.encoder == encoder


def test_events_without_an_order_are_read_as_impressions_with_a_note():
    rows = [("u", "a", "view"), ("u", "a", "purchase"), ("u", "b", "view")]
    table = pd.DataFrame(rows, columns=["user_id", "item_id", "event"])
    described = {"behaviours": {"buy": "event == purchase"}, "columns": {"timestamp": None}}
    log = read_log(table, described=described)
    assert (log.shape, len(log.rows)) == ("impressions", 3)
    assert any("The rows may be events" in note for note in log.notes)


def test_a_label_beside_a_column_of_events_is_a_behaviour():
    random = np.random.default_rng(0)
    table = pd.DataFrame({"user_id": np.arange(200) % 10, "item_id": np.arange(200) // 10})
    table = table.assign(
        event_type=random.choice(["view", "play"], 200), label=random.integers(2, size=200)
    )
    table["timestamp"] = pd.date_range("2024-03-01", periods=200, freq="min")
    assert read_log(table).behaviours.names == ("label",)
    with pytest.raises(kuaisim.InputError, match="are events, whose kind is in event_type"):
        read_log(table.rename(columns={"label": "is_new"}))
