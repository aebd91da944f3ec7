"""What a step of a batched env returns."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


@dataclass(frozen=True)
class Step:
    """The result of one request. For a user who had already left, all but observations are zero.

    Example:
        ```python
        env = kuaisim.make("listwise", "sims/kuairand", users=2)
        env.reset()
        step = env.step([[0, 1, 2, 3, 4, 5], [6, 7, 8, 9, 10, 11]])
        print(step.feedback[..., env.simulator.behaviours.index("is_click")])
        ```
    """

    observation: Tensor
    """(B, WIDTH) the observation to act on next. After an autoreset, it is the new user's."""
    reward: Tensor
    """(B,) the task's reward."""
    terminated: Tensor
    """(B,) true where the episode has ended by the task's rules."""
    truncated: Tensor
    """(B,) true where the episode was cut off at 100 requests."""
    final_observation: Tensor
    """(B, WIDTH) the observation after this slate, before any autoreset."""
    active: Tensor
    """(B,) true for the users who take part in the next step."""
    slate: Tensor
    """(B, K) item indices."""
    feedback: Tensor
    """(B, K, F) float zeros and ones."""
    immediate_reward: Tensor
    """(B,) the L-reward: the mean of the items' rewards."""
    session_end: Tensor
    """(B,) true where the user has ended a session."""
    return_day: Tensor
    """(B,) days until the next session. It is zero unless a retention task's session just ended."""
    amounts: Tensor
    """(B, K, A) the simulator's amounts. A is 0 unless the env's `draws_amounts` is true."""


class Outcome(NamedTuple):
    """The part of a step that the task decides. Each field has shape (B,)."""

    reward: Tensor
    session_end: Tensor
    terminated: Tensor
    return_day: Tensor
