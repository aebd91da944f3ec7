"""A custom algorithm: REINFORCE, which learns from whole sessions.

From the repository's root:  kuaisim run examples/reinforce.yaml
"""

import torch
from torch import nn
from torch.nn.functional import normalize

from kuaisim.extend import STATE, Algorithm, Decision, NetworkSettings, make_encoder


class Settings(NetworkSettings):
    """Each field is a key under the algorithm in the experiment file, and a parameter in MLflow."""

    lr: float = 1e-3
    noise: float = 0.2


class Reinforce(Algorithm):
    action_kind = "hyper"
    learns_from = "sessions"
    tasks = ("session",)
    settings_type = Settings

    def __init__(self, settings, problem):
        super().__init__(settings, problem)
        self.encoder = make_encoder(settings, problem)
        self.actor, self.baseline = nn.Linear(STATE, problem.action_width), nn.Linear(STATE, 1)

    def make_optimizers(self):
        return {"all": torch.optim.Adam(self.parameters(), self.settings.lr)}

    def act(self, observation, exploration=None):
        draw = normalize(self.actor(self.encoder(observation)))
        if exploration is not None:
            draw += self.settings.noise * torch.randn(draw.shape, generator=exploration.generator)
        return Decision(draw.clamp(-1, 1), extras={"draw": draw})

    def update(self, batch):
        returns = batch.sums_ahead(batch.reward, batch.discount)  # Sums stop at a session's end.
        state = self.encoder(batch.observation)
        advantage = returns - self.baseline(state)[:, 0]
        distance = (batch.extras["draw"] - normalize(self.actor(state))).square().sum(1)
        log_prob = -distance / (2 * self.settings.noise**2)
        loss = (advantage.square() - advantage.detach() * log_prob).mean()

        self.optimizers["all"].zero_grad()
        loss.backward()
        self.optimizers["all"].step()
        return {"session_return": returns[batch.first].mean().item()}
