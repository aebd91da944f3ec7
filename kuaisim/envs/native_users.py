"""The posterior model's users as the kernels in users.c take them. `Cohort` has the definition."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from kuaisim.core.native.calls import NONE, array, call, empty
from kuaisim.data.behaviours import MAX_BEHAVIOURS
from kuaisim.simulator.correction import CorrectedResponses, Responses
from kuaisim.simulator.models.link import JointBehaviours
from kuaisim.simulator.models.posterior.model import PosteriorModel
from kuaisim.simulator.observation import WIDTH
from kuaisim.simulator.response import MAX_SHIFT
from kuaisim.simulator.simulator import Simulator


class NativeUsers:
    """Holds the tables of one world and one context, for slates of one size."""

    def __init__(
        self, responses: Responses, similarity: Tensor, rho: float, slate_size: int, earlier: int
    ) -> None:
        model, link = responses.model, responses.model.link
        assert isinstance(model, PosteriorModel)
        assert isinstance(link, JointBehaviours)
        posterior, (items, loadings) = model.posterior, model.score_tables()
        (users, traits), n_items, behaviours = (
            posterior.user_means.shape,
            len(items),
            len(link.bias),
        )
        levels, slopes = link.bias.repeat(2, 1), torch.zeros(2, behaviours)
        covariates: Sequence[Tensor] = NONE, NONE, NONE
        factors = exempt = 0
        if isinstance(responses, CorrectedResponses):
            levels = levels + torch.stack([responses.levels, responses.exempt_levels])
            slopes, factors = responses.slopes.T, responses.user_factors.shape[1]
            exempt = sum(1 << column for column in responses.exempt_columns)
            covariates = (
                _floats(responses.user_factors, users, factors),
                _floats(responses.item_factors, n_items, factors),
                _floats(responses.popularity, n_items),
            )
        offsets = pad(link.offsets, (0, 0, 0, behaviours - link.causes))
        rows = [link.scale[None], levels, slopes, torch.full((1, behaviours), rho), offsets]
        exclusions = sorted(link.exclusions, key=lambda exclusion: exclusion.later)
        similarity = pad(similarity, (0, -similarity.shape[1] % 8))
        tastes = max(0, min(traits, items.shape[1] - behaviours))
        self.tables = (
            _floats(posterior.user_means, users, traits),
            _floats(posterior.user_stds, users, traits),
            _floats(items, n_items, tastes + behaviours),
            _padded_rows(loadings, traits, behaviours),
            _padded_rows(torch.cat(rows), 6 + behaviours, behaviours),
            torch.tensor(exclusions, dtype=torch.int64),
            *covariates,
            _floats(similarity, n_items, similarity.shape[1]),
        )
        """The struct `Model`."""
        widths = traits, tastes, behaviours, len(exclusions), factors, similarity.shape[1]
        self.shape = (users, n_items, *widths, exempt, slate_size, earlier)
        """The struct `Shape`."""
        self.n_users, self.traits, self.behaviours = users, traits, behaviours
        self.slate_size, self.earlier = slate_size, earlier

    @classmethod
    def of(
        cls, simulator: Simulator, responses: Responses, rho: float, slate_size: int, earlier: int
    ) -> Self | None:
        """Return None unless the kernels know this model. A subclass may respond in any way."""
        is_known = type(responses.model) is PosteriorModel and simulator.preset == "calibrated"
        if not (is_known and simulator.similarity.is_cpu):
            return None
        return cls(responses, simulator.similarity, rho, slate_size, earlier)

    def draw(self, users: Tensor, keys: Tensor) -> Tensor:
        """Return the (B, T) traits of these users in the episodes that have these keys."""
        rows = len(users)
        traits = empty(torch.float32, rows, self.traits)
        given = array(users, torch.int64, rows), array(keys, torch.int64, rows)
        call("draw_users", (*self.tables, *given, traits), *self.shape, rows)
        return traits

    def show(
        self,
        observation: Tensor,
        traits: Tensor,
        keys: Tensor,
        earlier: Tensor,
        slates: Tensor,
        responds: Tensor | None,
        shifts: Sequence[Tensor],
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the feedback, which items could get any, the next observation and `earlier`."""
        rows, size = len(observation), self.slate_size
        feedback = empty(torch.float32, rows, size, self.behaviours)
        total = NONE
        if shifts:
            first, *others = (shift.clamp(-MAX_SHIFT, MAX_SHIFT) for shift in shifts)
            total = _floats(sum(others, first).expand_as(feedback), *feedback.shape)
        responds = torch.ones_like(slates, dtype=torch.bool) if responds is None else responds
        noticed = array(responds, torch.bool, rows, size).clone()
        earlier = array(earlier, torch.int32, rows, self.earlier).clone()
        after = empty(torch.int32, rows, WIDTH)
        given = (
            array(observation, torch.int32, rows, WIDTH),
            array(traits, torch.float32, rows, self.traits),
            array(keys, torch.int64, rows),
            array(slates, torch.int64, rows, size),
        )
        arrays = (*self.tables, *given, total, noticed, earlier, after, feedback)
        call("show", arrays, *self.shape, rows)
        return feedback, noticed, after, earlier


def _floats(table: Tensor, *shape: int) -> Tensor:
    return array(table.detach(), torch.float32, *shape)


def _padded_rows(table: Tensor, rows: int, behaviours: int) -> Tensor:
    padded = pad(_floats(table, rows, behaviours), (0, max(0, MAX_BEHAVIOURS - behaviours)))
    return _floats(padded, rows, MAX_BEHAVIOURS)
