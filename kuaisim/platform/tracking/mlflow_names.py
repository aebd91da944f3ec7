"""Metric and parameter names that MLflow accepts. One invalid name would fail a whole batch."""

import re
from collections import Counter
from collections.abc import Collection

from kuaisim.core.seeding import digest

_MAX_LENGTH = 230
"""MLflow allows 250 characters. The rest is for `final/`, `_high` and a digest."""


def accepted_names(names: Collection[str]) -> dict[str, str]:
    """Map each name to a distinct one that MLflow accepts: `ndcg@10` becomes `ndcg_at_10`."""
    cleaned = {name: _cleaned(name) for name in names}
    uses = Counter(cleaned.values())
    return {
        name: clean if clean == name or uses[clean] == 1 else f"{clean}_{digest(name)[:6]}"
        for name, clean in cleaned.items()
    }


def _cleaned(name: str) -> str:
    """MLflow also reads a name as a path, which must be relative and in normal form."""
    text = re.sub(r"[^/\w.\- :]", "_", name.replace("@", "_at_"))[:_MAX_LENGTH]
    return "/".join(re.sub(r"^\.?$|^\.\.", "_", part) for part in text.split("/"))
