"""A process that stays alive while a user's modules, and the files that they read, are edited."""

import importlib
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from kuaisim import InputError
from kuaisim.core.plugins.interactive import name_of
from kuaisim.core.plugins.loading import load
from kuaisim.core.plugins.sources import plugins_to_send, running_digest, source_digest
from kuaisim.core.plugins.user_modules import pinned

pytestmark = pytest.mark.filterwarnings("ignore:kuaisim runs .* again")

PLUGIN = "from mine_helper import COST\ndef cost(): return COST + 10\n"


def write(**modules):
    """Every version gets the same time, as when a script makes two edits within a second."""
    for name, text in modules.items():
        file = Path(name.replace("__", "/", 1) + ".py")
        file.parent.mkdir(exist_ok=True)
        file.write_text(text)
        os.utime(file, (1e9, 1e9))
    importlib.invalidate_caches()


def cost(module="mine"):
    return load(f"{module}:cost", "function", callable)()


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    write(mine=PLUGIN, mine_helper="COST = 1")
    yield
    for name in [name for name in sys.modules if name.startswith("mine")]:
        del sys.modules[name]


@pytest.mark.parametrize("is_used_before", [False, True])
@pytest.mark.parametrize(
    "reloaded", [[], ["mine"], ["mine_helper"], ["mine", "mine_helper"], ["mine_helper", "mine"]]
)
def test_the_latest_source_runs_whatever_the_user_has_reloaded(reloaded, is_used_before):
    module = importlib.import_module("mine")
    if is_used_before:
        assert cost() == 11
    write(mine=PLUGIN.replace("10", "20"), mine_helper="COST = 2")
    for name in reloaded:
        importlib.reload(sys.modules[name])
    assert cost() == module.cost() == importlib.reload(module).cost() == 22


def test_a_module_that_nothing_has_outdated_keeps_its_state():
    write(mine_helper="COST = 1; CALLS = []")
    assert cost() == 11
    sys.modules["mine_helper"].COST = 7
    sys.modules["mine_helper"].CALLS.append(1)
    write(mine=PLUGIN.replace("10", "20"))
    assert (cost(), sys.modules["mine_helper"].CALLS) == (27, [1])


def test_each_plugin_follows_a_shared_helper_and_runs_again_only_once():
    write(mine_too=PLUGIN)
    assert (cost(), cost("mine_too")) == (11, 11)
    write(mine_helper="COST = 2")
    assert (cost(), cost("mine_too")) == (12, 12)
    function = sys.modules["mine"].cost
    assert load("mine:cost", "function", callable) is function


def test_modules_that_import_each_other_run_again_in_a_working_order():
    write(
        mine_package____init__="from .a import cost",
        mine_package__a="from .b import base\nEXTRA = 1\ndef cost(): return base()",
        mine_package__b="def base():\n    from .a import EXTRA\n    return EXTRA + 10",
    )
    assert cost("mine_package") == 11
    write(mine_package__a="from .b import base\nEXTRA = 2\ndef cost(): return base()")
    assert cost("mine_package") == 12
    function = sys.modules["mine_package"].cost
    assert load("mine_package:cost", "function", callable) is function


def test_a_broken_edit_is_refused_until_it_is_corrected():
    assert cost() == 11
    for broken in ("COST = (", "PRICE = 1"):  # The old COST must not survive the second.
        write(mine_helper=broken)
        for _ in range(2):
            with pytest.raises(InputError, match="cannot import mine"):
                cost()
    write(mine_helper="COST = 1")
    assert cost() == 11


def test_a_module_runs_again_when_a_file_that_it_read_has_changed():
    write(mine_helper="import numpy\nCOST = int(numpy.loadtxt('cost.txt'))")
    for number in (1, 20):
        Path("cost.txt").write_text(str(number))
        assert cost() == number + 10
    assert list(plugins_to_send("mine:cost").files_read()) == ["cost.txt"]


def test_a_file_that_a_plugin_only_writes_is_not_its_data():
    write(mine="def cost():\n    with open('log.txt', 'a+') as log: return log.write('a')")
    assert cost() == cost() == 1
    assert plugins_to_send("mine:cost").files_read() == {}


def test_a_command_keeps_one_version_even_of_a_module_that_it_imports_late():
    write(mine="def cost():\n    from mine_helper import COST\n    return COST")
    with pinned():
        before = running_digest("mine:cost")
        write(mine_helper="COST = 2")
        assert (cost(), running_digest("mine:cost")) == (1, before)
    assert cost() == 2
    assert running_digest("mine:cost") != before


def test_a_class_from_before_an_edit_keeps_its_name():
    write(mine="class Mine: cost = 1")
    old = importlib.import_module("mine").Mine
    write(mine="class Mine: cost = 2")
    assert [load(name_of(old), "class", bool).cost for _ in range(2)] == [2, 2]


@pytest.mark.parametrize("name", ["mine:cost", "__main__:uses_helper"])
def test_a_worker_refuses_source_that_was_edited_after_the_plan(name, monkeypatch):
    scope = {"__name__": "__main__"}
    exec("import mine_helper\ndef uses_helper(): return mine_helper.COST", scope)
    monkeypatch.setattr(sys.modules["__main__"], "uses_helper", scope["uses_helper"], raising=False)
    sent = pickle.dumps(plugins_to_send(name))
    write(mine_helper="COST = 2")
    with pytest.raises(InputError, match="is not what the command began with"):
        pickle.loads(sent).install()


def test_a_digest_for_a_report_runs_no_code():
    assert cost() == 11
    before = source_digest("mine:cost")
    write(mine_helper="raise SystemExit")
    assert source_digest("mine:cost") != before


def test_what_the_user_assigned_survives_every_edit_until_they_reload():
    write(mine="COST = 1\ndef cost(): return COST + EXTRA")
    module = importlib.import_module("mine")
    module.COST, module.EXTRA = 100, 20
    write(mine="COST = 1\nraise ValueError")
    with pytest.raises(InputError, match="cannot import mine"):
        cost()
    for number in (1, 2):
        write(mine=f"COST = 1\ndef cost(): return COST + EXTRA + {number}")
        with pytest.warns(UserWarning, match="runs mine again.* assigned to COST, EXTRA"):
            assert cost() == 120 + number
    importlib.reload(module)
    write(mine="COST = 5\ndef cost(): return COST + EXTRA")
    assert cost() == 25


def test_a_modules_own_cache_follows_its_data_and_survives_a_touch():
    write(
        mine="CACHE, CALLS = None, []\ndef cost():\n    global CACHE\n    CALLS.append(1)\n"
        "    CACHE = CACHE or int(open('cost.txt').read())\n    return CACHE, len(CALLS)"
    )
    found = []
    for seconds, text in enumerate("112"):
        Path("cost.txt").write_text(text)
        os.utime("cost.txt", (seconds, seconds))
        found.append(cost())
    assert found == [(1, 1), (1, 2), (2, 1)]


@pytest.mark.parametrize(("path", "added"), [("a/0.pq", "0"), ("a", "0"), ("a", "1")])
def test_a_module_follows_the_parquet_that_it_read(path, added):
    write(mine_helper=f"import pandas\nPATH = {path!r}\nCOST = pandas.read_parquet(PATH).x.sum()")
    Path("a").mkdir()
    pd.DataFrame({"x": [0]}).to_parquet("a/0.pq")
    assert cost() == 10
    pd.DataFrame({"x": [5]}).to_parquet(f"a/{added}.pq")
    assert cost() == 15
    assert list(plugins_to_send("mine:cost").files_read()) == [path]


def test_a_helper_from_import_module_is_part_of_the_plugin():
    write(mine="import importlib\ndef cost(): return importlib.import_module('mine_helper').COST")
    before = cost(), source_digest("mine:cost")
    write(mine_helper="COST = 2")
    assert (before[0], cost()) == (1, 2)
    assert source_digest("mine:cost") != before[1]


def test_a_module_that_uses_its_own_plugin_runs_once_for_each_version():
    using = (
        "from kuaisim.core.plugins.loading import load\n"
        "with open('runs', 'a') as log: log.write('x')\n"
        "FOUND = load('mine:cost', 'function', callable)()"
    )
    write(mine=PLUGIN + using)
    module = importlib.import_module("mine")
    assert (module.FOUND, cost(), Path("runs").read_text()) == (11, 11, "x")
    write(mine_helper="COST = 2")
    assert (cost(), module.FOUND, Path("runs").read_text()) == (12, 12, "xx")


EARLY = """
import importlib, sys
from pathlib import Path
Path("cost.txt").write_text("1")
Path("mine_helper.py").write_text("COST = int(open('cost.txt').read()); LOG = open('log', 'w')")
import mine, mine_helper
mine.COST = 100
{before}
from kuaisim.core.plugins.loading import InputError, load
print("precious", file=mine_helper.LOG, flush=True)
{after}
try:
    load("mine:cost", "function", callable)
except InputError as error:
    print(mine.cost(), Path("log").read_text())
    exec(str(error).split("`")[1])
print(load("mine:cost", "function", callable)(), Path("log").read_text())
"""
SOURCE_EDIT = "Path('mine_helper.py').write_text('COST = 2')"


@pytest.mark.parametrize(
    ("before", "after", "printed"),
    [
        ("", "Path('mine.py').touch()", "110 precious"),
        (SOURCE_EDIT, "", "110 precious 12 precious"),
        ("", SOURCE_EDIT, "110 precious 12 precious"),
        ("", "Path('cost.txt').write_text('2')", "110 precious 12"),
    ],
)
def test_a_module_from_before_kuaisim_is_left_alone_and_refused_once_outdated(
    before, after, printed, monkeypatch
):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    script = EARLY.format(before=before, after=after)
    assert (
        subprocess.check_output([sys.executable, "-c", script], text=True).split()
        == printed.split()
    )
