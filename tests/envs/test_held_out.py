"""`env.held_out_users`: users that evaluation meets and training does not."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kuaisim
from kuaisim.algorithms.ddpg import DDPG
from kuaisim.policies.saved import SavedPolicy
from kuaisim.simulator.observation import USER
from tests.helpers import untrained


def trained_on(simulator, seed, **env):
    """Every user that an env meets, as it replaces those who leave."""
    size = {"users": len(simulator.user_ids), "slate_size": 1, "requests": 1}
    env = kuaisim.make("listwise", simulator, seed=seed, **size, **env)
    observations = [env.reset(), env.step(torch.zeros(env.users, 1).long()).observation]
    return {*simulator.user_ids[torch.cat(observations)[:, USER]]}


def evaluated_on(simulator, seed, **env):
    size = {"users": len(simulator.user_ids), "slate_size": 1, "requests": 1}
    return {
        *kuaisim.evaluate(
            "popular", simulator, "listwise", seed=seed, **size, **env
        ).per_user.user_id
    }


def test_by_default_both_draw_on_every_user(simulator):
    assert trained_on(simulator, 0) == evaluated_on(simulator, 0) == {*simulator.user_ids}


@given(share=st.floats(0.01, 0.9), seeds=st.tuples(st.integers(0, 99), st.integers(0, 99)))
def test_held_out_users_are_exactly_those_that_training_never_meets(simulator, share, seeds):
    training = trained_on(simulator, seeds[0], held_out_users=share)
    held_out = evaluated_on(simulator, seeds[1], held_out_users=share)
    assert held_out == {*simulator.user_ids} - training
    assert len(held_out) == round(share * len(simulator.user_ids))


def test_rllibs_env_keeps_to_the_training_users(simulator):
    from kuaisim.envs.adapters.rllib import CohortEnv

    config = {"simulator": simulator, "held_out_users": 0.5, "observation": "ids"}
    observations, _ = CohortEnv("session", config).reset(seed=1)
    met = {simulator.user_ids[observation[USER]] for observation in observations.values()}
    assert not met & evaluated_on(simulator, 0, held_out_users=0.5)


def test_a_policy_that_was_trained_on_those_users_gets_a_warning(simulator):
    ddpg = untrained(DDPG, simulator, "session")
    origin = {"task": "session", "env": {"held_out_users": 0.2}, "evaluation": {"users": 8}}
    policy = SavedPolicy.assemble("ddpg", ddpg, ddpg.state_dict(), origin)
    default = kuaisim.evaluate(policy, simulator, "session")
    assert (default.notes, default.conditions["env"]["held_out_users"]) == ([], 0.2)
    assert {*default.per_user.user_id} < evaluated_on(simulator, 0, held_out_users=0.2)
    with pytest.warns(UserWarning, match="training could meet users"):
        kuaisim.evaluate(policy, simulator, "session", held_out_users=0.3)


def test_a_share_that_holds_out_nobody_is_refused(simulator):
    with pytest.raises(kuaisim.InputError, match="holds out 0 of the simulator's"):
        kuaisim.make("session", simulator, held_out_users=1e-5)
