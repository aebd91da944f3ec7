"""A process that stays alive while a user's modules, and the files that they read, are edited."""

import importlib
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from kuaisim import InputError
from kuaisim.core.live_plugins import name_of
from kuaisim.core.plugin_sources import live_plugins_in, running_digest, source_digest
from kuaisim.core.plugins import load
from kuaisim.core.user_modules import pinned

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
    importlib.import_module("mine").COST = 5
    assert cost() == 15
    sys.modules["mine_helper"].COST = 7
    write(mine=PLUGIN.replace("10", "20"))
    assert cost() == 27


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
    assert list(live_plugins_in("mine:cost").files_read()) == ["cost.txt"]


def test_a_file_that_a_plugin_only_writes_is_not_its_data():
    write(mine="def cost():\n    with open('log.txt', 'a+') as log: return log.write('a')")
    assert cost() == cost() == 1
    assert live_plugins_in("mine:cost").files_read() == {}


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
    sent = pickle.dumps(live_plugins_in(name))
    write(mine_helper="COST = 2")
    with pytest.raises(InputError, match="is not what the command began with"):
        pickle.loads(sent).install()


def test_a_digest_for_a_report_runs_no_code():
    assert cost() == 11
    before = source_digest("mine:cost")
    write(mine_helper="raise SystemExit")
    assert source_digest("mine:cost") != before


def test_a_module_that_was_imported_before_kuaisim_is_brought_up_to_date():
    script = (
        "import mine, pathlib\n"
        "pathlib.Path('mine_helper.py').write_text('COST = 2')\n"
        "from kuaisim.core.plugins import load\n"
        "print(load('mine:cost', 'function', callable)())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "12\n"
