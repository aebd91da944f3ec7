"""A policy as an MLflow model, which `mlflow.pyfunc.load_model` opens.

The model's files include a wheel of the running kuaisim, which its environment installs. A plain
requirement would install whatever has the name kuaisim in the package index.
"""

import base64
import hashlib
import io
import json
import re
from functools import cache
from importlib.metadata import requires, version
from pathlib import Path
from platform import python_version
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

import pandas as pd
import yaml

import kuaisim
from kuaisim.core.errors import InputError
from kuaisim.core.native.library import library
from kuaisim.data.files.sources import plain_names
from kuaisim.policies.saved import SavedPolicy, load_policy

ENVIRONMENTS = {"virtualenv": "python_env.yaml", "conda": "conda.yaml"}
_PARAMS = [{"name": "k", "type": "long", "default": 0, "shape": None}]
"""The parameters of `predict`, in the form of MLflow's signatures."""


def model_files() -> dict[str, bytes]:
    """What makes a policy's folder an MLflow model. It names this module, which cannot move."""
    flavour = {"loader_module": __name__, "python_version": python_version(), "env": ENVIRONMENTS}
    model = {
        "flavors": {"python_function": flavour},
        "signature": {"inputs": None, "outputs": None, "params": json.dumps(_PARAMS)},
    }
    return {"MLmodel": yaml.safe_dump(model).encode(), **environment_files()}


class PolicyModel:
    def __init__(self, policy: SavedPolicy) -> None:
        self._policy = policy

    def get_raw_model(self) -> SavedPolicy:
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
    """MLflow calls the function of this name to load the model."""
    return PolicyModel(load_policy(path))


@cache
def environment_files() -> dict[str, bytes]:
    wheel_name, wheel = _wheel()
    requirements = [*_libraries(), f"./{wheel_name}"]
    python = python_version()
    virtualenv = {"python": python, "build_dependencies": ["pip"]}
    virtualenv["dependencies"] = ["-r requirements.txt"]
    conda = {"name": "policy", "channels": ["conda-forge"]}
    packages = [f"python={python}", "pip", {"pip": requirements}]
    return {
        wheel_name: wheel,
        "requirements.txt": "\n".join([*requirements, ""]).encode(),
        ENVIRONMENTS["virtualenv"]: yaml.safe_dump(virtualenv).encode(),
        ENVIRONMENTS["conda"]: yaml.safe_dump(conda | {"dependencies": packages}).encode(),
    }


def _libraries() -> list[str]:
    """What kuaisim requires, at the installed versions. A policy needs no Ray."""
    required = (line for line in requires("kuaisim") or () if ";" not in line)
    names = (re.split(r"[^\w.-]", line)[0] for line in required)
    # A suffix such as +cpu names a build that the usual index lacks.
    return [f"{name}=={version(name).partition('+')[0]}" for name in names if name != "ray"]


def _wheel() -> tuple[str, bytes]:
    """Pack the running code. Its version has a digest, since MLflow caches environments by name."""
    library()  # After an edit to the kernels, this builds them.
    package = Path(kuaisim.__file__).parent
    files = {
        path.relative_to(package.parent).as_posix(): path.read_bytes()
        for path in sorted(package.rglob("*"))
        if path.suffix in (".py", ".html", ".c", ".h", ".so") and path.is_file()
    }
    number = f"{kuaisim.__version__}+s{hashlib.sha256(b''.join(files.values())).hexdigest()[:12]}"
    info = f"kuaisim-{number}.dist-info"
    files[f"{info}/METADATA"] = (
        f"Metadata-Version: 2.1\nName: kuaisim\nVersion: {number}\n".encode()
    )
    files[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    record = [f"{name},sha256={_hash(content)},{len(content)}" for name, content in files.items()]
    files[f"{info}/RECORD"] = "\n".join([*record, f"{info}/RECORD,,\n"]).encode()
    buffer = io.BytesIO()
    with ZipFile(buffer, "w") as wheel:
        for name, content in files.items():
            wheel.writestr(ZipInfo(name), content, ZIP_DEFLATED)
    return f"kuaisim-{number}-py3-none-any.whl", buffer.getvalue()


def _hash(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
