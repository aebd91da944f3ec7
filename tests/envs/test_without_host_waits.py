"""The step whose shapes never change, as a GPU and the compiler take it."""

import pytest
import torch

import kuaisim
from kuaisim.core.host_waits import host_waits
from kuaisim.envs.scenarios.registry import SCENARIOS
from tests.helpers import generator, random_actions

EVERYTHING = {"scenario": list(SCENARIOS.built_in), "leave": "probabilistic"}


@pytest.mark.filterwarnings("ignore::kuaisim.core.errors.ResultWarning")
@pytest.mark.parametrize(
    ("task", "settings"),
    [("listwise", {}), ("session", EVERYTHING), ("retention", {}), ("retention", EVERYTHING)],
)
def test_it_gives_the_same_steps(simulator, task, settings):
    plain, masked = (kuaisim.make(task, simulator, users=16, **settings) for _ in range(2))
    plain.reset(), masked.reset()
    randomness, ended = generator(), 0
    for _ in range(40):
        step = plain.step(actions := random_actions(plain, randomness))
        with host_waits(False):
            torch.testing.assert_close(vars(masked.step(actions)), vars(step))
        ended += step.terminated.sum()
    assert ended


@pytest.mark.compiler
def test_a_compiled_env_follows_the_plain_one_and_compiles_once(simulator):
    plain, fast = (kuaisim.make("session", simulator, users=16, compile=it) for it in (False, True))
    randomness = generator()
    with torch._dynamo.config.patch(error_on_recompile=True):
        for seed in (0, 1):
            plain.reset(seed), fast.reset(seed)
            for _ in range(25):
                actions = random_actions(plain, randomness)
                torch.testing.assert_close(vars(fast.step(actions)), vars(plain.step(actions)))
    with pytest.raises(kuaisim.InputError, match="outside"):
        fast.step(actions - simulator.n_items)


@pytest.mark.parametrize("settings", [{"autoreset": False}, {"candidates": {"last_days": 3}}])
def test_changing_shapes_are_not_compiled(simulator, settings):
    with pytest.raises(kuaisim.InputError, match="shapes that never change"):
        kuaisim.make("session", simulator, compile=True, **settings)
