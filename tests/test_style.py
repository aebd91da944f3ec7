"""The two rules of style that ruff has no check for."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]


def faults_in(source):
    """Yield the line and the remedy of each `:=`, and of each variable that is called `it`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.NamedExpr):
            yield node.lineno, "write the assignment on a line of its own, without `:=`"
        is_assigned = isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        if (is_assigned and node.id == "it") or (isinstance(node, ast.arg) and node.arg == "it"):
            yield node.lineno, "name `it` with a noun that says what it holds"


def test_the_check_finds_each_fault_and_ignores_text():
    source = "[it for it in 'a']\nlambda it: 0\n(size := 1)\n'it := 1'  # it\n"
    assert sorted(line for line, _ in faults_in(source)) == [1, 2, 3]


def test_the_source_has_no_walrus_and_no_variable_called_it():
    faults = [
        f"{file.relative_to(ROOT)}:{line}: {remedy}"
        for folder in ("kuaisim", "docs", "examples")
        for file in sorted((ROOT / folder).rglob("*.py"))
        for line, remedy in faults_in(file.read_text(encoding="utf-8"))
    ]
    assert not faults, "\n".join(faults)
