"""A report as JSON rows, Markdown, CSV and LaTeX. Each escapes the names that a user chose."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from itertools import count
from typing import Any

from kuaisim.reporting.aggregate import aggregates
from kuaisim.reporting.grouping import Report
from kuaisim.reporting.tables import Table, in_words

_NAMES = ("board", "task", "preset", "label", "algorithm")
_COLUMN_POINTS = 230
"""The width of a column in a two-column article."""


def rows(report: Report) -> list[dict[str, Any]]:
    """Make the rows of `--json`. Each repeats the result of its task's tier at the top level."""
    return [
        {"board": leaderboard.name, "task": leaderboard.task, "preset": leaderboard.preset}
        | row.as_json()
        | row.tiers[row.own_tier].as_json()
        | {"conditions": leaderboard.conditions, "current": row.label not in leaderboard.earlier}
        for leaderboard in report.leaderboards
        for row in leaderboard.rows
    ]


def aggregate_rows(report: Report) -> list[dict[str, Any]]:
    return [asdict(row) for _, table in aggregates(report.leaderboards) for row in table]


def flat_rows(report: Report) -> list[dict[str, Any]]:
    """Make a flat dict for each row, with every metric and its interval as numbers."""
    flattened = []
    for row in rows(report):
        flat = {key: row[key] for key in (*_NAMES, "seeds", "rank", "gap_closed", "real")}
        flat |= flat_estimates({"vs_leader": row["vs_leader"], **row["metrics"]})
        flat["offline"] = row["offline"]
        if report.options.baseline is not None:
            flat["baseline"] = row["baseline"]
            flat |= flat_estimates({"vs_baseline": row["vs_baseline"]})
            flat |= {"p_value": row["p_value"], "p_holm": row["p_holm"]}
        flattened.append(flat)
    return flattened


def flat_estimates(estimates: Mapping[str, Any]) -> dict[str, float | None]:
    """Turn each estimate into three numbers: `name`, `name_low` and `name_high`."""
    return {
        name + suffix: estimate[end] if estimate else None
        for name, estimate in estimates.items()
        for end, suffix in (("mean", ""), ("low", "_low"), ("high", "_high"))
    }


def as_csv(flat: Iterable[Mapping[str, Any]]) -> str:
    lines = [
        {key: _csv_text(value) if isinstance(value, str) else value for key, value in line.items()}
        for line in flat
    ]
    columns = dict.fromkeys(key for line in lines for key in line)
    stream = io.StringIO()
    writer = csv.DictWriter(stream, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(lines)
    return stream.getvalue()


def _csv_text(text: str) -> str:
    """Put a quote before a name that starts like a formula, or a spreadsheet would run it."""
    text = " ".join(text.split())
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text


def markdown(parts: Iterable[Table | str]) -> str:
    def text(value: str) -> str:
        # An underscore inside a word is not markup.
        return re.sub(r"[][\\`*<>|&~$]|\b_+|_+\b", _backslashed, " ".join(value.split()))

    def table(part: Table) -> str:
        lines = [[text(value) for value in row] for row in (part.headers, *part.rows)]
        lines.insert(1, ["---", *["--:"] * (len(part.headers) - 1)])
        caption = f"**{text(part.caption)}**\n"
        return "\n".join([caption, *(f"| {' | '.join(line)} |" for line in lines)])

    written = (table(part) if isinstance(part, Table) else text(part) for part in parts)
    return "\n\n".join(written) + "\n"


def _backslashed(match: re.Match[str]) -> str:
    return "".join(f"\\{character}" for character in match[0])


_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
_GREEK_NAMES = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
)
_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # LaTeX would read these as options of the line break before them.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
    | {letter: f"$\\{name}$" for letter, name in zip(_GREEK, _GREEK_NAMES.split(), strict=True)}
)


def document(content: Sequence[Table | str], label: str) -> str:
    """The first table gets `label`, and the later ones get `label-2`, `label-3` and so on."""
    labels = (label if number == 1 else f"{label}-{number}" for number in count(1))
    written = (
        _table(part, next(labels)) if isinstance(part, Table) else f"% {' '.join(part.split())}"
        for part in content
    )
    is_wide = any(isinstance(part, Table) and part.is_wide for part in content)
    packages = "booktabs,graphicx" if is_wide else "booktabs"
    return "\n\n".join([rf"% Needs \usepackage{{{packages}}}.", *written]) + "\n"


def _table(table: Table, label: str) -> str:
    lines = [[_text(header) for header in table.headers]]
    for row, (name, *values) in enumerate(table.rows):
        numbers = (
            _number(value, (row, place) in table.best) for place, value in enumerate(values, 1)
        )
        lines.append([_text(name), *numbers])
    head, *body = (" & ".join(line) + r" \\" for line in lines)
    aside = f", leaving out {in_words(table.set_aside)}" if table.set_aside else ""
    bold = f"The best values are in bold{aside}." if table.best else ""
    caption = _text(f"{table.caption}. {table.note} {bold}")
    columns = "l" + "r" * (len(table.headers) - 1)
    kind = "table*" if table.is_wide or _points(table) > _COLUMN_POINTS else "table"
    opening = [rf"\begin{{{kind}}}", r"\centering", rf"\caption{{{caption}}}"]
    inside = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", head, r"\midrule", *body]
    inside += [r"\bottomrule", r"\end{tabular}"]
    if table.is_wide:
        inside = [r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%", *inside, "}"]
    return "\n".join([*opening, rf"\label{{{label}}}", *inside, rf"\end{{{kind}}}"])


def _points(table: Table) -> int:
    """Estimate its width in 10-point type: 5 points for a character, and 12 around a column."""
    columns = zip(table.headers, *table.rows, strict=True)
    return sum(5 * max(map(len, column)) + 12 for column in columns)


def _number(value: str, is_best: bool) -> str:
    text = re.sub(r"^-(?=\d)", "$-$", _text(value))
    return rf"\textbf{{{text}}}" if is_best else text


def _text(value: str) -> str:
    return " ".join(value.split()).translate(_ESCAPES)
