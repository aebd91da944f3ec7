"""The summary that `kuaisim inspect` prints: what was read, dropped and kept."""

from typing import Any

import pandas as pd

from kuaisim.data.custom.description import description_text
from kuaisim.data.dataset import Dataset, RawLog, Rows, date_of
from kuaisim.data.guessing.draft import DescriptionNeeded
from kuaisim.data.prepare import passing_filter


def summarise(
    log: RawLog, dataset: Dataset, needed: DescriptionNeeded | None = None
) -> dict[str, Any]:
    """Return the summary as JSON values.

    If the log was refused as it was given, and then read by the description that the refusal
    suggested, `needed` is that refusal.
    """
    keys = needed.keys if needed else log.guessed_keys
    description = description_text(keys) if keys else None
    kept = {
        "rows": len(dataset.rows),
        "users": len(dataset.user_ids),
        "items": len(dataset.item_ids),
    }
    gaps = dataset.visits()["gap"].dropna().astype(int)
    sessions = pd.DataFrame({0: dataset.rows.users.numpy(), 1: dataset.session_keys.numpy()})
    first_day, last_day = dataset.date_range() or (None, None)
    return {
        "name": log.name,
        "files": list(log.files),
        "shape": log.shape,
        "description": description,
        "suggested_description": description if needed else None,
        "doubts": needed.reason.splitlines() if needed else [],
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
        "empty_days": [[date_of(first), date_of(last)] for first, last in dataset.empty_days],
        "partial": dataset.partial,
        "primary": dataset.behaviours.primary,
        "negative": list(dataset.behaviours.negative),
        "rates": _rates(dataset),
        "amounts": _amounts(dataset),
        "return_gaps": gaps.value_counts(normalize=True).sort_index().rename(str).to_dict(),
        "mean_return_gap": float(gaps.mean()) if len(gaps) else None,
        "contexts": _contexts(dataset),
        "commonest_context": dataset.contexts.commonest,
        "unbiased": _unbiased(log, dataset),
        "randomised": dataset.randomised,
        "random_rates": dataset.random_rates,
        "notes": list(dataset.notes),
    }


def _unbiased(log: RawLog, dataset: Dataset) -> dict[str, Any] | None:
    if log.unbiased is None or dataset.unbiased is None:
        return None
    rows = len(dataset.unbiased.rows)
    passing = int(passing_filter(log.unbiased, dataset).all(1).sum())
    dropped = _dropped(log.unbiased, passing)
    if rows < passing:
        dropped["other contexts"] = passing - rows
    return {
        "read": log.unbiased.read["rows"],
        "dropped_rows": dropped,
        "rows": rows,
        "rates": _rates(dataset.unbiased) if rows else None,
    }


def _rates(dataset: Dataset) -> dict[str, float]:
    rates = dataset.rows.feedback.numpy().mean(0).tolist()
    return dict(zip(dataset.behaviours.names, rates, strict=True))


def _amounts(dataset: Dataset) -> dict[str, dict[str, float]]:
    columns = () if dataset.rows.amounts is None else dataset.rows.amounts.double().T
    return {
        name: {
            "mean": float(column.mean()),
            "median": float(column.median()),
            "max": float(column.max()),
        }
        for name, column in zip(dataset.amounts, columns, strict=True)
    }


def _contexts(dataset: Dataset) -> dict[str, dict[str, dict[str, float]]]:
    """Return the rows and the primary rate of each value of each context column, by size."""
    codes = dataset.rows.contexts
    if codes is None:
        return {}
    primary = pd.Series(dataset.rows.feedback[:, dataset.behaviours.primary_index].numpy())
    columns = {}
    for column, (name, values) in enumerate(dataset.contexts.values.items()):
        # A column's codes rise in the order of its values, and every value has a row.
        groups = primary.groupby(codes[:, column].numpy())
        found = zip(values, groups.size().tolist(), groups.mean().tolist(), strict=True)
        columns[name] = {
            value: {"rows": rows, "rate": rate}
            for value, rows, rate in sorted(found, key=lambda entry: -entry[1])
        }
    return columns


def _dropped(rows: Rows, kept: int) -> dict[str, int]:
    filtered = {"under --min-interactions": len(rows) - kept} if kept < len(rows) else {}
    return rows.dropped | filtered
