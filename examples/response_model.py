"""A custom response model: matrix factorisation, whose users never change.

kuaisim fit KuaiRand-Pure --model examples.response_model:Factorisation --out sims/factorisation
"""

import torch
from torch import nn

from kuaisim.extend import FittedSettings, QueryModel


class FactorisationSettings(FittedSettings):
    user_std: float = 0.4
    """The standard deviation of the prior on a user's factors."""


class Factorisation(QueryModel):
    settings_type = FactorisationSettings

    def __init__(self, catalogue, settings, preset):
        super().__init__(catalogue, settings, preset)
        # A query is D factors and a bias. All the behaviours share a user's.
        self.users = nn.Parameter(torch.zeros(catalogue.n_users, 1, settings.width + 1))

    def queries(self, users):
        return self.settings.user_std * self.users[users].expand(-1, self.behaviours, -1)

    def row_queries(self, rows, past_lengths):
        return self.queries(rows.users)

    def start(self, histories):
        return {"queries": self.queries(torch.arange(histories.n_users))}

    def log_prior(self):
        return super().log_prior() - 0.5 * self.users.square().sum()
