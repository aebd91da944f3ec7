"""The summary that `kuaisim inspect` prints: what was read, dropped and kept."""

from typing import Any

import pandas as pd

from kuaisim.data.dataset import Dataset, RawLog, Rows


def summarise(log: RawLog, dataset: Dataset) -> dict[str, Any]:
    kept = {
        "rows": len(dataset.rows),
        "users": len(dataset.user_ids),
        "items": len(dataset.item_ids),
    }
    gaps = dataset.visits()["gap"].dropna().astype(int)
    sessions = pd.DataFrame({0: dataset.rows.users.numpy(), 1: dataset.session_keys.numpy()})
    rates = dataset.rows.feedback.numpy().mean(0).tolist()
    first_day, last_day = dataset.date_range() or (None, None)
    unbiased = None
    if log.unbiased is not None and dataset.unbiased is not None:
        rows = len(dataset.unbiased.rows)
        dropped = _dropped(log.unbiased, rows)
        unbiased = {"read": log.unbiased.read["rows"], "dropped_rows": dropped, "rows": rows}
    return {
        "name": log.name,
        "files": list(log.files),
        "read": log.rows.read,
        "dropped": {key: log.rows.read[key] - kept[key] for key in kept},
        "dropped_rows": _dropped(log.rows, kept["rows"]),
        **kept,
        "duplicate_rows": log.rows.duplicates,
        "without_features": {
            "users": int((~dataset.user_ids.isin(log.user_features.index)).sum()),
            "items": int((~dataset.item_ids.isin(log.item_features.index)).sum()),
        },
        "sessions": int((~sessions.duplicated()).sum()) if dataset.timed else None,
        "session_rule": log.session_rule if dataset.timed else None,
        "first_day": first_day,
        "last_day": last_day,
        "primary": dataset.behaviours.primary,
        "negative": list(dataset.behaviours.negative),
        "rates": dict(zip(dataset.behaviours.names, rates, strict=True)),
        "return_gaps": gaps.value_counts(normalize=True).sort_index().rename(str).to_dict(),
        "mean_return_gap": float(gaps.mean()) if len(gaps) else None,
        "unbiased": unbiased,
        "notes": list(dataset.notes),
    }


def _dropped(rows: Rows, kept: int) -> dict[str, int]:
    filtered = {"under --min-interactions": len(rows) - kept} if kept < len(rows) else {}
    return rows.dropped | filtered
