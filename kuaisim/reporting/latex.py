"""Writes a report's tables for LaTeX, with booktabs."""

import re
from collections.abc import Iterable
from itertools import count

from kuaisim.reporting.boards import Report
from kuaisim.reporting.leaderboards import parts
from kuaisim.reporting.tables import Table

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


def latex(report: Report) -> str:
    name = "-".join(re.findall(r"\w+", " ".join(report.names), re.ASCII)) or "results"
    return document(parts(report), report.options.latex_label or f"tab:{name}")


def document(content: Iterable[Table | str], label: str) -> str:
    """The first table gets `label`, and the later ones get `label-2`, `label-3` and so on."""
    labels = (label if number == 1 else f"{label}-{number}" for number in count(1))
    written = (
        _table(it, next(labels)) if isinstance(it, Table) else f"% {' '.join(it.split())}"
        for it in content
    )
    return "\n\n".join([r"% Needs \usepackage{booktabs}.", *written]) + "\n"


def _table(table: Table, label: str) -> str:
    lines = [[_text(header) for header in table.headers]]
    for row, (name, *values) in enumerate(table.rows):
        numbers = (_number(it, (row, place) in table.best) for place, it in enumerate(values, 1))
        lines.append([_text(name), *numbers])
    head, *body = (" & ".join(line) + r" \\" for line in lines)
    bold = "The best values are in bold, oracles aside." if table.best else ""
    caption = _text(f"{table.caption}. {table.note} {bold}")
    columns = "l" + "r" * (len(table.headers) - 1)
    opening = [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}", rf"\label{{{label}}}"]
    inside = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", head, r"\midrule", *body]
    return "\n".join([*opening, *inside, r"\bottomrule", r"\end{tabular}", r"\end{table}"])


def _number(value: str, is_best: bool) -> str:
    text = re.sub(r"^-(?=\d)", "$-$", _text(value))
    return rf"\textbf{{{text}}}" if is_best else text


def _text(value: str) -> str:
    return " ".join(value.split()).translate(_ESCAPES)
