"""Signs that a log does not support the simulator that was fitted to it."""

from collections.abc import Mapping
from typing import Any

import torch

from kuaisim.data.dataset import Dataset, Split

_LEAK_AUC, _MIN_POSITIVES, _STALE_SHARE = 0.98, 30, 0.5


def known_item_share(dataset: Dataset, split: Split) -> float | None:
    """Return the share of the test days' primary responses that go to the training days' items."""
    rows = dataset.rows
    items = rows.items[split.test & rows.feedback[:, dataset.behaviours.primary_index]]
    if dataset.split != "days" or not len(items):
        return None
    return float(torch.isin(items, rows.items[split.train].unique()).float().mean())


def stale_item_notes(report: Mapping[str, Any]) -> list[str]:
    if (share := report.get("known_item_share")) is None or share >= _STALE_SHARE:
        return []
    return [
        f"Items go stale fast: those of the training days get only {share:.1%} of the responses on "
        "the test days. The simulator knows the newer items only by their features, and treats old "
        "ones as if they were still new. Set env.candidates={last_days: 2} to show only live items."
    ]


def leak_notes(report: Mapping[str, Any]) -> list[str]:
    """Real responses are never this predictable, unless the log gives them away."""
    return [
        f"{name} is predicted with an AUC of {auc:.4f}, which suggests a leak. Check whether an "
        "impression and its action are separate rows (`rows: events`), whether rows are "
        "duplicated, and whether a feature or a context is recorded after the response."
        for name, auc in report.get("auc", {}).items()
        if auc is not None and auc > _LEAK_AUC and report["positives"][name] >= _MIN_POSITIVES
    ]
