"""The summary that `kuaisim inspect` prints: what was read, dropped and kept."""

from typing import Any

import pandas as pd

from kuaisim.data.custom.description import description_text
from kuaisim.data.dataset import Dataset, RawLog, Rows
from kuaisim.data.empty_days import date_of
from kuaisim.data.guessing.draft import DescriptionNeeded
from kuaisim.data.prepare import passing_filter


def summarise(
    log: RawLog, dataset: Dataset, needed: DescriptionNeeded | None = None
) -> dict[str, Any]:
    """`needed` is the refusal of the log as it was given, if it was then read by the guess."""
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
    unbiased: dict[str, Any] | None = None
    if log.unbiased is not None and dataset.unbiased is not None:
        rows = len(dataset.unbiased.rows)
        passing = int(passing_filter(log.unbiased, dataset).all(1).sum())
        dropped = _dropped(log.unbiased, passing)
        dropped |= {"other contexts": passing - rows} if rows < passing else {}
        unbiased = {"read": log.unbiased.read["rows"], "dropped_rows": dropped, "rows": rows}
        unbiased["rates"] = _rates(dataset.unbiased) if rows else None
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
        "unbiased": unbiased,
        "randomised": dataset.randomised,
        "random_rates": dataset.random_rates,
        "notes": list(dataset.notes),
    }


def _rates(dataset: Dataset) -> dict[str, float]:
    rates = dataset.rows.feedback.numpy().mean(0).tolist()
    return dict(zip(dataset.behaviours.names, rates, strict=True))


def _amounts(dataset: Dataset) -> dict[str, dict[str, float]]:
    columns = () if dataset.rows.amounts is None else dataset.rows.amounts.double().T
    return {
        name: {"mean": float(it.mean()), "median": float(it.median()), "max": float(it.max())}
        for name, it in zip(dataset.amounts, columns, strict=True)
    }


def _contexts(dataset: Dataset) -> dict[str, dict[str, dict[str, float]]]:
    """Return the rows and the primary rate of each value of each context column, by size."""
    if (codes := dataset.rows.contexts) is None:
        return {}
    primary = pd.Series(dataset.rows.feedback[:, dataset.behaviours.primary_index].numpy())
    columns = {}
    for column, (name, values) in enumerate(dataset.contexts.values.items()):
        # A column's codes rise in the order of its values, and every value has a row.
        groups = primary.groupby(codes[:, column].numpy())
        found = zip(values, groups.size().tolist(), groups.mean().tolist(), strict=True)
        columns[name] = {
            value: {"rows": rows, "rate": rate}
            for value, rows, rate in sorted(found, key=lambda it: -it[1])
        }
    return columns


def _dropped(rows: Rows, kept: int) -> dict[str, int]:
    filtered = {"under --min-interactions": len(rows) - kept} if kept < len(rows) else {}
    return rows.dropped | filtered
