"""Markdown that both GitHub and MkDocs render in the same way."""

import html
import re
from collections.abc import Iterable, Sequence


def prose(text: str) -> str:
    """Escape what would be read as HTML or as emphasis, outside code spans."""
    parts = re.split(r"(`[^`]*`)", text)
    parts[::2] = [it.replace("<", "&lt;").replace("*", r"\*") for it in parts[::2]]
    return "".join(parts)


def listed(names: Iterable[str], last: str = "and") -> str:
    *others, final = (f"`{name}`" for name in names)
    return f"{', '.join(others)} {last} {final}" if others else final


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """No rows give no table."""
    lines = [f"| {' | '.join(map(_cell, row))} |" for row in rows]
    head = [f"| {' | '.join(headers)} |", "|---" * len(headers) + "|"]
    return "\n".join(head + lines) if lines else ""


def _cell(text: str) -> str:
    def with_bars(span: re.Match[str]) -> str:
        return f"<code>{html.escape(span[1])}</code>" if "|" in span[1] else span[0]

    return re.sub(r"`([^`]*)`", with_bars, prose(" ".join(text.split()))).replace("|", "&#124;")
