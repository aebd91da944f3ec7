"""Logistic regression. scikit-learn is imported late, since a worker that trains never needs it."""

from typing import Any

from torch import Tensor

from kuaisim.core.seeding import one_thread


def logistic_regression(table: Tensor, labels: Tensor, solver: str = "lbfgs") -> Any:
    from sklearn.linear_model import LogisticRegression

    with one_thread():  # Again, for the BLAS that the import has just loaded.
        return LogisticRegression(solver=solver).fit(table.numpy(), labels.numpy())
