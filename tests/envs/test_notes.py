"""The warnings for settings that put an assumption outside its range."""

import pytest

import kuaisim
from kuaisim.data.synthetic import SyntheticLog
from kuaisim.reporting.fidelity.evidence import Evidence
from kuaisim.reporting.fidelity.weaknesses import weaknesses

pytestmark = pytest.mark.filterwarnings("error::kuaisim.core.errors.ResultWarning")


@pytest.mark.parametrize(
    ("task", "weights", "message"),
    [
        ("session", {"is_click": 10}, "users stay much longer"),
        ("session", {"is_click": 0.01}, "leaving hardly depends"),
        ("session", {"is_click": -10}, "leaving hardly depends"),
        ("retention", {"is_click": 10}, "effect on returning is exaggerated"),
        ("retention", {"is_click": 0.01}, "returning hardly depends"),
    ],
)
def test_reward_weights_of_another_scale_get_a_warning(simulator, task, weights, message):
    with pytest.warns(UserWarning, match=message):
        kuaisim.make(task, simulator, users=1, reward_weights=weights)
    with pytest.warns(UserWarning, match=message) as caught:
        result = kuaisim.evaluate("random", simulator, task, users=2, reward_weights=weights)
    assert (result.notes, caught[0].filename) == ([str(caught[0].message)], __file__)


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("session", {}),
        ("session", {"reward_weights": {"is_click": 1, "is_like": 2, "is_hate": -1}}),
        ("session", {"reward_weights": {"is_click": 10}, "leave": "examples.leave_rule:Boredom"}),
        ("retention", {"reward_weights": {"is_click": 10}, "lambda_": 0.1}),
        ("listwise", {"reward_weights": {"is_click": 10}}),
    ],
)
def test_a_scale_that_no_built_in_rule_misreads_gets_none(simulator, task, settings):
    assert kuaisim.evaluate("random", simulator, task, users=2, **settings).notes == []


def test_a_catalogue_that_the_history_covers_gets_a_warning(tmp_path):
    SyntheticLog(users=100, items=30).write(tmp_path)
    small = kuaisim.fit(tmp_path, settings={"epochs": 1})
    with pytest.warns(UserWarning, match="only 30 items.*env.repeats=allowed"):
        kuaisim.make("session", small, users=1)
    assert kuaisim.evaluate("random", small, "session", users=2, repeats="allowed").notes == []
    with pytest.warns(UserWarning, match="only 30 items"):
        assert any("only 30 items" in weakness for weakness in weaknesses(Evidence.of(small)))


def test_a_run_says_it_once(lab):
    (note,) = lab.run("env.reward_weights={is_click: 10}", "seeds=[0,1]")["notes"]
    assert lab.err.count(note) == lab.err.count("users stay much longer") == 1
