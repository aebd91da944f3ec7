"""Choosing a sweep's next settings, and which trials to stop. Neither needs any saved state."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from types import SimpleNamespace
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from ray.tune.schedulers import ASHAScheduler, TrialScheduler

from kuaisim.core.errors import InputError
from kuaisim.core.seeding import derive_seed
from kuaisim.platform.config.experiment import Sweep
from kuaisim.platform.config.search_spaces import Key, Space, Values, grid_points

_DEFAULT_TRIALS = 20
_STARTUP_TRIALS = 5
"""Optuna's model takes over from random draws after this many scores."""
_MAX_DRAWS = 30
"""If this many draws in a row were all tried before, the space counts as exhausted."""
_REDUCTION_FACTOR = 2


class Sampler:
    """Proposes a label's settings. It cycles through `grid` spaces and draws from the others."""

    def __init__(self, spaces: Mapping[Key, Space], settings: Sweep, label: str) -> None:
        self._kind = settings.search
        self._seed = derive_seed(settings.seed, "search", label)
        is_grid = settings.search == "grid"
        for key, space in spaces.items():
            if is_grid and space.options is None:
                raise InputError(
                    f"{'.'.join(key)}: a grid search cannot cover {space.kind}. "
                    "List its values as {grid: [...]}, or choose another sweep.search."
                )
        listed = {key: space for key, space in spaces.items() if is_grid or space.kind == "grid"}
        self._drawn = {key: space for key, space in spaces.items() if key not in listed}
        self._grid = grid_points(listed)
        self.grid_size = len(self._grid)
        self.limit = settings.trials or max(_DEFAULT_TRIALS, self.grid_size)

    def propose(self, tried: Sequence[tuple[Values, float | None]]) -> Values | None:
        """Propose new values, given each earlier trial's values and score. Higher is better."""
        known = [values for values, _ in tried]
        if len(known) >= self.limit:
            return None
        point = self._grid[len(known) % self.grid_size]
        proposals = (point | draw for draw in islice(self._draws(tried), _MAX_DRAWS))
        return next((values for values in proposals if values not in known), None)

    def _draws(self, tried: Sequence[tuple[Values, float | None]]) -> Iterator[Values]:
        """Yield Optuna's proposal, if it is the search, and then random draws without end."""
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        seed = derive_seed(self._seed, len(tried)) % 2**32
        names = {key: repr(key) for key in self._drawn}
        distributions = {names[key]: _distribution(space) for key, space in self._drawn.items()}

        def draw(study: optuna.Study) -> Values:
            params = study.ask(distributions).params
            return {
                key: _from_optuna(space, params[names[key]]) for key, space in self._drawn.items()
            }

        if self._kind == "optuna":
            sampler = optuna.samplers.TPESampler(n_startup_trials=_STARTUP_TRIALS, seed=seed)
            study = optuna.create_study(direction="maximize", sampler=sampler)
            for values, score in tried:
                if score is not None:
                    params = {
                        names[key]: _to_optuna(space, values[key])
                        for key, space in self._drawn.items()
                    }
                    study.add_trial(
                        optuna.create_trial(params=params, distributions=distributions, value=score)
                    )
            yield draw(study)
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
        while True:
            yield draw(study)


class AshaStopper:
    """Tune's ASHA, for one label. Tune cannot restore it, so stored curves are replayed to it."""

    def __init__(self, user_steps: int, every: int) -> None:
        """The worse half stops at an eighth of the budget, a quarter and a half."""
        self._asha = ASHAScheduler(
            time_attr="user_steps",
            metric="score",
            mode="max",
            max_t=user_steps,
            grace_period=min(user_steps, max(every, user_steps // _REDUCTION_FACTOR**3)),
            reduction_factor=_REDUCTION_FACTOR,
        )

    def keeps(self, trial_id: str, user_steps: int, score: float) -> bool:
        """Record a trial's score, and return whether it may continue. Higher is better."""
        # The scheduler ignores Tune's controller, and reads only the id of a trial.
        controller: Any = None
        trial: Any = SimpleNamespace(trial_id=trial_id)
        self._asha.on_trial_add(controller, trial)
        result = {"user_steps": user_steps, "score": score}
        return self._asha.on_trial_result(controller, trial, result) == TrialScheduler.CONTINUE


def _distribution(space: Space) -> BaseDistribution:
    if space.kind == "choice":  # Optuna gets the index, since an option may be a mapping.
        return CategoricalDistribution(range(len(space.given)))
    low, high = space.given
    if space.kind == "integer":
        return IntDistribution(low, high)
    return FloatDistribution(low, high, log=space.kind == "log_uniform")


def _from_optuna(space: Space, param: Any) -> Any:
    if space.kind == "choice":
        return space.given[param]
    if space.kind == "integer":
        return param
    low, high = space.given
    scale = min(high - low, param) if space.kind == "log_uniform" else high - low
    digits = 2 - math.floor(math.log10(scale))
    rounded = round(param, digits)  # The value is then short enough to read and to type.
    return float(min(max(rounded, low), high))


def _to_optuna(space: Space, value: Any) -> Any:
    return space.given.index(value) if space.kind == "choice" else value
