"""Helpers for comparing the native library with PyTorch, which is the definition."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch

import kuaisim
from kuaisim.core.native.library import library, using
from kuaisim.simulator.correction import Correction
from kuaisim.simulator.models.link import Exclusion
from kuaisim.simulator.models.posterior.model import PosteriorModel, PosteriorSettings
from kuaisim.simulator.observation import FEEDBACK, HISTORY, ITEMS, PADDING, REQUEST, WIDTH
from kuaisim.simulator.simulator import Simulator
from kuaisim.simulator.stored_form import bundle_of
from tests.helpers import generator

needs_library = pytest.mark.skipif(library() is None, reason="PyTorch is doing the kernels' work")


def both(function, *arguments):
    """Return a function's results with the library and with PyTorch."""
    native = function(*arguments)
    with using(None):
        return native, function(*arguments)


def random_observations(rows, n_items, randomness, earlier=0, behaviours=1):
    """The histories have any length, and may repeat an item."""

    def padded_items(width):
        items = torch.randint(n_items, (rows, width), generator=randomness)
        empty = torch.randint(width + 1, (rows, 1), generator=randomness)
        return items.masked_fill(torch.arange(width) < empty, PADDING)

    observation = torch.randint(12, (rows, WIDTH + earlier), generator=randomness).int()
    observation[:, REQUEST] = torch.randint(60, (rows,), generator=randomness) ** 2 // 60
    observation[:, ITEMS], observation[:, WIDTH:] = padded_items(HISTORY), padded_items(earlier)
    codes = torch.randint(2**behaviours, (rows, HISTORY), generator=randomness)
    observation[:, FEEDBACK] = codes * (observation[:, ITEMS] != PADDING)
    return observation


@cache
def small_fit(behaviours, n_items):
    rng, names = np.random.default_rng(0), [f"does_{number}" for number in range(behaviours)]
    rows = pd.DataFrame(rng.random((2400, behaviours)) < 0.4, columns=names).astype(int)
    rows["user_id"], rows["item_id"] = np.arange(2400) % 30, rng.integers(n_items, size=2400)
    items = pd.DataFrame({"item_id": range(n_items), "tag": np.arange(n_items) % 5})
    users = pd.DataFrame({"user_id": range(30), "group": np.arange(30) % 3})
    rows["timestamp"] = pd.date_range("2024-01-01", periods=len(rows), freq="5min")
    tables = {"item_features": items.astype({"tag": str}), "user_features": users}
    described = {"behaviours": names, "primary": names[behaviours // 2], **tables}
    return kuaisim.fit(rows, min_interactions=1, settings={"epochs": 1}, **described)


def random_simulator(behaviours, n_items, tastes, seed):
    """Every term of its posterior and of its correction is large, so that each decides draws."""
    fitted, randomness = small_fit(behaviours, n_items), generator(seed)
    catalogue, traits = fitted.catalogue, tastes + behaviours

    def normal(*shape):
        return torch.randn(shape, generator=randomness)

    users, items = (catalogue.n_users, traits), (catalogue.n_items, traits)
    posterior = fitted.model.posterior._replace(
        user_means=normal(*users),
        user_stds=normal(*users).abs(),
        item_means=normal(*items),
        item_stds=normal(*items).abs() / 4,
        loadings=normal(traits, behaviours) / traits**0.5,
        terms=torch.arange(traits),
        term_errors=torch.full((traits,), 0.1),
    )
    model = PosteriorModel(catalogue, PosteriorSettings(), "calibrated")
    link = {
        name: normal(*part.shape) for name, part in model.link.state_dict(prefix="link.").items()
    }
    model.load_state_dict(posterior._asdict() | link)
    if behaviours > 2:
        last = behaviours - 1
        model.link.exclusions = [
            Exclusion(last - 1, True, last, False),
            Exclusion(0, False, 1, True),
        ]
    exempt = normal(behaviours) > 0.5
    correction = Correction(normal(3, behaviours), exempt, normal(3, 3, behaviours) / 4)
    parts = {"exposure": fitted.exposure, "correction": correction}
    model.requires_grad_(False).eval()
    simulator = Simulator(bundle_of("random", catalogue, fitted.histories, model, None, **parts))
    simulator.match_factors = normal(users[0], tastes + 1) / 2, normal(items[0], tastes + 1) / 2
    return simulator
