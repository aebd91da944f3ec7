"""Small solvers. scikit-learn is imported late, because a training worker never needs it."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from kuaisim.core.seeding import one_thread


def logistic_regression(table: Tensor, labels: Tensor, solver: str = "lbfgs") -> Any:
    from sklearn.linear_model import LogisticRegression

    with one_thread():  # The import may have loaded another BLAS, which needs the limit too.
        return LogisticRegression(solver=solver).fit(table.numpy(), labels.numpy())


def minimise(parameters: Iterable[Tensor], loss: Callable[[], Tensor], tolerance: float) -> None:
    """Minimise a full-batch loss with L-BFGS, updating the parameters in place."""
    optimizer = torch.optim.LBFGS(
        parameters, max_iter=100, tolerance_change=tolerance, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        value = loss()
        value.backward()
        return value.detach()

    optimizer.step(closure)


def batches_per_epoch(rows: int, users: int, items: int) -> int:
    """Return 64, or more if a batch would have over 4,096 rows. A batch holds whole users.

    A step also costs in proportion to the catalogue, so a large one gets larger batches.
    """
    return min(max(64, rows // max(4096, items // 4)), users)
