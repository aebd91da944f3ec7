"""Markdown that both GitHub and MkDocs render in the same way."""

import html
import re
from collections.abc import Iterable, Sequence


def prose(text: str) -> str:
    """Escape what would be read as HTML or as emphasis, outside code spans."""
    parts = re.split(r"(`[^`]*`)", text)
    parts[::2] = [part.replace("<", "&lt;").replace("*", r"\*") for part in parts[::2]]
    return "".join(parts)


def listed(names: Iterable[str], last: str = "and") -> str:
    *others, final = (f"`{name}`" for name in names)
    return f"{', '.join(others)} {last} {final}" if others else final


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table, or an empty string if there are no rows."""
    lines = [f"| {' | '.join(map(_table_entry, row))} |" for row in rows]
    head = [f"| {' | '.join(headers)} |", "|---" * len(headers) + "|"]
    return "\n".join(head + lines) if lines else ""


def _table_entry(text: str) -> str:
    """Put text on one line, and escape each `|`, which would otherwise end the column."""

    def escapable(span: re.Match[str]) -> str:
        # An entity is shown literally between backticks, but is decoded inside <code>.
        return f"<code>{html.escape(span[1])}</code>" if "|" in span[1] else span[0]

    line = prose(" ".join(text.split()))
    return re.sub(r"`([^`]*)`", escapable, line).replace("|", "&#124;")
