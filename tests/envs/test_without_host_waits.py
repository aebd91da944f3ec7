"""The step whose shapes never change, as a GPU and the compiler take it."""

from functools import partial

import pytest
import torch

import kuaisim
from kuaisim.core.devices import synchronising
from kuaisim.envs import base, compiled_step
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
        actions = random_actions(plain, randomness)
        step = plain.step(actions)
        with synchronising(False):
            torch.testing.assert_close(vars(masked.step(actions)), vars(step))
        ended += step.terminated.sum()
    assert ended


def compiled_here(env, monkeypatch, **options):
    """Compile the step that a GPU would, which a CPU otherwise never does."""
    with monkeypatch.context() as patch:
        patch.setattr(compiled_step, "compiled", partial(torch.compile, dynamic=False, **options))
        patch.setattr(base, "CPU", None)
        env.compile()
    env._native = None
    return env


def test_compile_changes_nothing_on_a_cpu(simulator, monkeypatch):
    monkeypatch.delattr(torch, "compile")
    plain, asked = (
        kuaisim.make("session", simulator, users=16, compile=flag) for flag in (False, True)
    )
    plain.reset(), asked.reset()
    actions = random_actions(plain, generator())
    torch.testing.assert_close(vars(asked.step(actions)), vars(plain.step(actions)))


@pytest.mark.compiler
def test_a_compiled_env_follows_the_plain_one_and_compiles_once(simulator, monkeypatch):
    plain = kuaisim.make("session", simulator, users=16)
    fast = compiled_here(kuaisim.make("session", simulator, users=16), monkeypatch, fullgraph=True)
    randomness = generator()
    with torch._dynamo.config.patch(error_on_recompile=True):
        for seed in (0, 1):
            plain.reset(seed), fast.reset(seed)
            for _ in range(25):
                actions = random_actions(plain, randomness)
                torch.testing.assert_close(vars(fast.step(actions)), vars(plain.step(actions)))
    with pytest.raises(kuaisim.InputError, match="outside"):
        fast.step(actions - simulator.n_items)


@pytest.mark.compiler
@pytest.mark.filterwarnings("ignore::kuaisim.core.errors.ResultWarning")
@pytest.mark.parametrize(("task", "settings"), [("session", {}), ("retention", EVERYTHING)])
def test_a_cuda_graph_would_copy_only_the_state_and_the_action(
    simulator, task, settings, monkeypatch
):
    """Torch copies each input of a graph that lacks this mark, which it reads from the same key."""
    is_static = {}

    def record_inputs(graph, examples):
        for node in graph.graph.find_nodes(op="placeholder"):
            mark = node.meta["tensor_dict"].get("_dynamo_static_input_type")
            is_static[node._dynamo_source.name] = bool(mark)
        return graph

    env = kuaisim.make(task, simulator, users=4, **settings)
    compiled_here(env, monkeypatch, backend=record_inputs, fullgraph=True)
    env.reset()
    env.step(random_actions(env, generator()))
    arguments = {name for name in is_static if name.startswith(("L['state']", "L['action']"))}
    assert {name for name, static in is_static.items() if not static} == arguments
    assert any("first_observations" in name for name in is_static)


@pytest.mark.parametrize("settings", [{"autoreset": False}, {"candidates": {"last_days": 3}}])
def test_changing_shapes_are_not_compiled(simulator, settings):
    with pytest.raises(kuaisim.InputError, match="shapes that never change"):
        kuaisim.make("session", simulator, compile=True, **settings)
