"""The paths that a stored policy records, as they are now."""

import re
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote

from kuaisim.core.credentials import without_credentials
from kuaisim.core.paths import Location

_CANDIDATES = re.compile(r"/(candidates/[0-9a-f]+/[^/?]+)(\?.*)?$")
_POLICY = re.compile(r"/(trials/\w+|artifacts/\w+/artifacts)/policy$")


def with_present_paths(about: dict[str, Any], folder: Location) -> dict[str, Any]:
    """Return the manifest's `about` for the policy in this folder.

    A trial's policy names its experiment's copy of the candidates by an absolute path. If storage
    has been moved or copied, it gets the copy that came with it. Credentials, which earlier
    releases stored in URIs, are removed.
    """
    about = about | {key: without_credentials(about[key]) for key in ("settings", "origin")}
    env = about["origin"].get("env", {})
    stored = str(env.get("candidates"))
    copy = _CANDIDATES.search(stored)
    experiment, is_in_storage = _POLICY.subn("", str(PurePosixPath(folder.resolve().path)))
    if copy and is_in_storage:
        name = unquote(copy[1]) if "://" in stored else copy[1]
        beside = Location(experiment, folder.uri) / name
        if beside.is_file():
            env["candidates"] = str(beside)
    return about
