"""The reference pages are current, every public name is documented, and the examples run."""

import re
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import kuaisim
from kuaisim import extend

DOCS = Path(__file__).parents[1] / "docs"
sys.path.append(str(DOCS))
generate = import_module("generate")
python_api = import_module("generator.python_api")
docstrings = import_module("generator.docstrings")

SHOWN = python_api.shown()
PUBLIC = {
    name: value
    for name, (value, _) in SHOWN.items()
    if name in [*kuaisim.__all__, *extend.__all__] and not python_api.is_constant(value)
}
EXAMPLES = {
    name: "\n".join(re.findall(r"```python\n(.*?)```", docstrings.of(value).example, re.DOTALL))
    for name, value in (PUBLIC | python_api.RETURNED).items()
    if docstrings.of(value).example
}
ON_RAY = [
    name for name, code in EXAMPLES.items() if re.search(r"kuaisim\.(run|sweep|report)\(", code)
]


@pytest.mark.parametrize("page", generate.PAGES)
def test_the_page_is_what_the_code_gives(page):
    committed = (DOCS / "reference" / page).read_text(encoding="utf-8")
    assert committed == generate.text_of(page), "Run `python docs/generate.py`."


def test_the_notebook_is_the_tutorial():
    committed = generate.NOTEBOOK.read_text(encoding="utf-8")
    assert committed == generate.notebook_text(), "Run `python docs/generate.py`."


@pytest.mark.parametrize("page", generate.PAGES)
def test_every_key_argument_and_constant_has_a_description(page):
    pattern = r"^\| (?:Key|Argument|Name) \|.*\n(?:\|.*\n)+"
    rows = "".join(re.findall(pattern, generate.text_of(page), re.MULTILINE)).splitlines()
    assert rows or page in ("commands.md", "published-rows.md")
    assert [row for row in rows if row.endswith("|  |")] == []


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_its_arguments_and_an_example(name):
    value, members = SHOWN[name]
    docstring = docstrings.of(value)
    described = [argument.lstrip("*") for argument in docstring.arguments]
    assert described == [parameter.name for parameter in python_api.parameters(value)]
    assert docstring.text
    assert EXAMPLES[name]
    assert [member for member in members if not docstrings.of_member(value, member).text] == []


def test_a_member_that_its_class_lacks_stops_the_page(monkeypatch):
    monkeypatch.setitem(python_api.MEMBERS, "Simulator", "name removed")
    with pytest.raises(ValueError, match="Simulator has no member removed"):
        generate.text_of("python.md")


def test_every_constant_is_listed():
    page = generate.text_of("extend.md")
    for name in {*extend.__all__} - {*PUBLIC}:
        assert re.search(rf"^\| [^|]*`{name}`", page, re.MULTILINE), name


@pytest.fixture
def run_example(simulator, log_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    simulator.save("sims/kuairand")
    Path("KuaiRand-Pure").symlink_to(log_folder)

    def run(name):
        defined = {"__name__": "__main__", "kuaisim": kuaisim, "torch": torch}
        exec(compile(EXAMPLES[name], f"<{name}>", "exec"), defined)
        return SimpleNamespace(**defined)

    return run


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name not in ON_RAY])
def test_the_example_runs(name, run_example):
    run_example(name)


def test_the_functions_that_examples_only_define_work(run_example, simulator):
    width = len(simulator.catalogue.item_attribute("tag").values)

    class Parts(extend.Scenario):
        class Options(extend.Scenario.Options):
            cost: float = 0.1

        step, planner = run_example("Interaction").step, run_example("Plan").planner

        def start(self, users):
            return {"clicks": torch.zeros(len(users), width)}

    kuaisim.evaluate("planner", simulator, "listwise", users=4, scenario=Parts)

    layers = SimpleNamespace(actor=torch.tanh, encoder=torch.sin)
    exploration = extend.Exploration(torch.Generator(), torch.ones(4, dtype=torch.bool))
    assert run_example("Exploration").act(layers, torch.ones(4, 2), exploration).action.max() <= 1

    fields = ("observation", "next_observation", "reward", "discount")
    batch = SimpleNamespace(**dict.fromkeys(fields, torch.ones(4)))
    assert run_example("Batch").critic_loss(torch.relu, batch) == 1

    training, known = run_example("Training").training, torch.tensor([[True, False, False]])
    asked = (torch.arange(1), torch.arange(3), training.tags, ~known, known, known)
    dialogues = extend.Dialogues(0, *asked, torch.Generator())
    assert run_example("Dialogues").commonest_open_tag(dialogues) == 1
    assert run_example("Method").MostLiked(training).scores(dialogues).tolist() == [1, 0, 2]


@pytest.mark.integration
def test_the_examples_that_start_ray_run(run_example, shared_ray):
    for name in sorted(ON_RAY, key=lambda name: name == "report"):  # It reads a finished run.
        run_example(name)
