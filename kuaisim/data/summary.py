"""What was read, dropped and kept."""

from typing import Any

from kuaisim.data.dataset import Dataset, RawLog


def summarise(log: RawLog, dataset: Dataset) -> dict[str, Any]:
    """The document that `kuaisim inspect` prints."""
    read = {
        "rows": len(log.rows),
        "users": log.rows["user_id"].nunique(),
        "items": log.rows["item_id"].nunique(),
    }
    kept = {
        "rows": len(dataset.rows),
        "users": len(dataset.user_ids),
        "items": len(dataset.item_ids),
    }
    sessions = dataset.sessions()
    gaps = sessions["gap"].dropna().astype(int)
    rates = dataset.rows.feedback.double().mean(0).tolist()
    first_day, last_day = dataset.date_range()
    return {
        "name": log.name,
        "files": list(log.files),
        "read": read,
        "dropped": {key: read[key] - kept[key] for key in read},
        **kept,
        "duplicate_rows": log.duplicates,
        "without_features": {
            "users": int((~dataset.user_ids.isin(log.user_features.index)).sum()),
            "items": int((~dataset.item_ids.isin(log.item_features.index)).sum()),
        },
        "sessions": len(sessions),
        "first_day": first_day,
        "last_day": last_day,
        "primary": dataset.behaviours.primary,
        "rates": dict(zip(dataset.behaviours.names, rates, strict=True)),
        "return_gaps": gaps.value_counts(normalize=True).sort_index().rename(str).to_dict(),
        "mean_return_gap": float(gaps.mean()) if len(gaps) else None,
    }
