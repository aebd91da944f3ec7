"""Plug-ins that are defined in a notebook, whose cells run in `__main__`."""

import sys
from types import ModuleType

import pytest

from kuaisim import InputError
from kuaisim.core.plugins.interactive import name_of
from kuaisim.core.plugins.loading import load
from kuaisim.core.plugins.sources import plugins_to_send, source_digest

CELL = """
import torch
from kuaisim.extend import Scenario

SCALE, TABLE, UNUSED = 2, torch.ones(3), 0

def helper(values):
    return [SCALE * value for value in values]

class Mine(Scenario):
    class Options(Scenario.Options):
        lift: float = 0.5

    def leave_shift(self, state):
        return helper(TABLE)[0] + 1
"""


@pytest.fixture
def notebook(monkeypatch):
    def start(cell):
        main = ModuleType("__main__")
        monkeypatch.setitem(sys.modules, "__main__", main)
        exec(cell, vars(main))
        return main

    return start


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        ("+ 1", "+ 2", True),
        ("= 2,", "= 3,", True),
        ("ones", "zeros", True),
        ("SCALE * value", "SCALE + value", True),
        ("0.5", "0.25", True),
        (", 0\n", ", 1\n", False),
        ("class Mine", "\n\n# A comment.\nclass Mine", False),
    ],
)
def test_the_digest_follows_the_code_and_the_values_that_it_uses(notebook, old, new, changes):
    before = source_digest(name_of(notebook(CELL).Mine))
    after = source_digest(name_of(notebook(CELL.replace(old, new)).Mine))
    assert (before != after) == changes


@pytest.mark.parametrize(
    "cell",
    [
        "import functools\n@functools.cache\ndef f(): return 11",
        "import functools\ndef g(x): return x + 11\nf = functools.partial(g, 2)",
        "class H:\n    def w(self): return 11\nh = H()\ndef f(): return h.w()",
        "class H:\n    def w(self): return 11\nf = H().w",
    ],
)
def test_the_digest_follows_a_helper_of_any_kind(notebook, cell):
    def digest(number):
        main = notebook(cell.replace("11", number) + "\ndef plugin(): return f()")
        return source_digest(name_of(main.plugin))

    assert digest("11") == digest("11") != digest("12")


@pytest.mark.parametrize(
    ("code", "edited"),
    [
        ("def plugin():\n    import helpers.costs", "costs"),
        ("def plugin():\n    from helpers import costs", "costs"),
        ("import helpers.costs\ndef plugin(): return helpers.costs.COST", "costs"),
        ("import helpers.costs\ndef plugin(): return helpers.COST", "__init__"),
    ],
)
def test_the_digest_follows_every_form_of_import(notebook, tmp_path, monkeypatch, code, edited):
    package = tmp_path / "helpers"
    package.mkdir()
    for name in ("__init__", "costs"):
        (package / f"{name}.py").write_text("COST = 1")
    (tmp_path / "in_a_file.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    names = [name_of(notebook(code).plugin), "in_a_file:plugin"]
    before = {*map(source_digest, names)}
    (package / f"{edited}.py").write_text("COST = 2")
    after = {*map(source_digest, names)}
    for name in ("helpers", "helpers.costs"):
        sys.modules.pop(name, None)
    assert not before & after


def test_a_worker_gets_the_latest_version_and_its_digest(notebook):
    versions = []
    for scale in (2, 5):
        name = name_of(notebook(CELL.replace("= 2,", f"= {scale},")).Mine)
        versions.append((plugins_to_send({"env": name}), source_digest(name), scale + 1))
    notebook("")
    for sent, digest, expected in versions:
        sent.install()
        assert load(name, "class", bool)().leave_shift({}) == expected
        assert source_digest(name) == digest


def test_classes_from_one_factory_have_different_names(notebook):
    main = notebook(
        "def make(n):\n    class Mine:\n        def get(self): return n\n    return Mine"
    )
    names = [name_of(main.make(number)) for number in (1, 2)]
    assert [load(name, "class", bool)().get() for name in names] == [1, 2]


def test_a_global_that_cannot_be_sent_gets_a_message(notebook):
    main = notebook("import threading\nLOCK = threading.Lock()\ndef uses(): return LOCK")
    with pytest.raises(InputError, match="uses a global value that cannot be sent"):
        source_digest(name_of(main.uses))


def test_a_library_outside_the_venv_is_not_part_of_a_plugins_source(tmp_path, monkeypatch):
    library = tmp_path / "other/site-packages/a_library.py"
    library.parent.mkdir(parents=True)
    (tmp_path / "uses_a_library.py").write_text("import a_library")
    for folder in (tmp_path, library.parent):
        monkeypatch.syspath_prepend(folder)
    digests = set()
    for text in ("version = 1", "version = 2"):
        library.write_text(text)
        digests.add(source_digest("uses_a_library:Plugin"))
    assert len(digests) == 1
