"""Names for metrics and parameters that MLflow accepts. One that it refuses fails a whole call."""

import re
from collections import Counter
from collections.abc import Collection

from kuaisim.core.seeding import digest

_LONGEST = 230
"""MLflow allows 250 characters. The rest is for `final/`, `_high` and a digest."""


def accepted_names(names: Collection[str]) -> dict[str, str]:
    """Each name, with a distinct one for MLflow: `ndcg@10` becomes `ndcg_at_10`."""
    cleaned = {name: _cleaned(name) for name in names}
    uses = Counter(cleaned.values())
    return {
        name: clean if clean == name or uses[clean] == 1 else f"{clean}_{digest(name)[:6]}"
        for name, clean in cleaned.items()
    }


def _cleaned(name: str) -> str:
    """MLflow also reads a name as a path, which must be relative and in normal form."""
    text = re.sub(r"[^/\w.\- :]", "_", name.replace("@", "_at_"))[:_LONGEST]
    return "/".join(re.sub(r"^\.?$|^\.\.", "_", part) for part in text.split("/"))
