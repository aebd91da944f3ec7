"""A policy as an MLflow model, which `mlflow.pyfunc.load_model` opens."""

import json
from platform import python_version
from typing import Any

import pandas as pd
import yaml

from kuaisim.core.errors import InputError
from kuaisim.data.files.sources import plain_names
from kuaisim.evaluation.policy import Policy, load_policy
from kuaisim.platform.tracking.model_environment import ENVIRONMENTS, environment_files

_PARAMS = [{"name": "k", "type": "long", "default": 0, "shape": None}]


def model_files() -> dict[str, bytes]:
    """What makes a policy's folder an MLflow model. It names this module, which cannot move."""
    flavour = {"loader_module": __name__, "python_version": python_version(), "env": ENVIRONMENTS}
    model = {
        "flavors": {"python_function": flavour},
        "signature": {"inputs": None, "outputs": None, "params": json.dumps(_PARAMS)},
    }
    return {"MLmodel": yaml.safe_dump(model).encode(), **environment_files()}


class PolicyModel:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def get_raw_model(self) -> Policy:
        return self._policy

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> pd.DataFrame:
        """Return `user_id`, `rank` and `item_id`, with `params["k"]` rows or a slate for each user.

        The input has `user_id`. With `item_id` and behaviour columns, its rows are the users'
        histories, oldest first, and a user with no history has one row with no item.
        """
        rows = pd.DataFrame(model_input)
        rows = rows.set_axis(plain_names(rows.columns, ["user_id", "item_id"]), axis=1)
        if "user_id" not in rows:
            raise InputError("the input must be a table with the column user_id.")
        users = rows["user_id"].drop_duplicates().tolist()
        history = rows.dropna(subset="item_id") if "item_id" in rows else None
        lists = self._policy.recommend(users, history, k=(params or {}).get("k") or None)
        ranked = (
            (user, rank, item)
            for user, items in zip(users, lists, strict=True)
            for rank, item in enumerate(items, 1)
        )
        return pd.DataFrame(ranked, columns=["user_id", "rank", "item_id"])


def _load_pyfunc(path: str) -> PolicyModel:
    return PolicyModel(load_policy(path))
