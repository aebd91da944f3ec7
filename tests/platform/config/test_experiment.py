from pathlib import Path

import pytest

from kuaisim import InputError
from kuaisim.platform.config.experiment import env_overrides, load_experiment
from kuaisim.platform.execution.trial_spec import plan
from tests.helpers import ONLINE_BASELINES, named

TEXT = """\
name: trial
simulator: sims/a
task: session
algorithms:
  best_rate:
  ddpg: {actor_lr: 3e-4}
  myopic: {algorithm: ddpg, gamma: 0}
user_steps: 250_000
"""


@pytest.fixture
def load(tmp_path):
    def load(*overrides, text=TEXT):
        (tmp_path / "e.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_experiment(tmp_path / "e.yaml", overrides)

    return load


def ids(experiment, checksum="abc"):
    return [spec.id for _, spec, _ in plan(experiment, named(checksum))]


def test_labels_defaults_and_the_grid(load):
    trials = plan(load("seeds=[4,5]"), named("abc"))
    assert [(label, spec.algorithm, spec.seed) for label, spec, _ in trials[3:]] == [
        ("ddpg", "ddpg", 5),
        ("myopic", "ddpg", 4),
        ("myopic", "ddpg", 5),
    ]
    last = trials[-1][1]
    assert (last.settings["gamma"], last.settings["users"], last.env["slate_size"]) == (0, 512, 6)
    assert last.evaluation_steps == [0, 100_000, 200_000, 250_000]


@pytest.mark.parametrize("task", ["listwise", "session", "retention"])
def test_the_shipped_files_hold_every_baseline(task):
    experiment = load_experiment(Path(__file__).parents[3] / "experiments" / f"{task}.yaml")
    assert experiment.name == experiment.task == task
    learners = {name for name, its_task in ONLINE_BASELINES if its_task == task}
    if task == "session":  # There cf stands for the listwise learners.
        learners -= {"listcvae", "prm", "gfn4rec"}
    assert learners < set(experiment.entries)


@pytest.mark.parametrize("name", ["cf", "listcvae", "prm", "gfn4rec", "bc", "sasrec", "tiger"])
def test_a_myopic_learner_keeps_its_settings_on_the_session_task_and_refuses_a_discount(load, name):
    def settings(task, given="{}"):
        return load(f"task={task}", f"algorithms={{{name}: {given}}}").entries[name].settings

    assert settings("session") == settings("listwise", "{gamma: 0}")
    with pytest.raises(InputError, match=rf"algorithms\.{name}\.gamma: .* would change nothing"):
        settings("session", "{gamma: 0.9}")


@pytest.mark.parametrize(
    ("task", "algorithms", "message"),
    [
        ("listwise", "{ddpg: }", "it is for session. These do fit: cf, listcvae, prm, .*random"),
        ("session", "{rlur: }", "These do fit: cf, .*ddpg, td3, a2c, .*ppo, sac, .*random"),
        ("retention", "{cf: }", "it is for listwise and session. These do fit: td3"),
        ("retention", "{best_rate: }", "for listwise and session. .*: td3, cem, rlur, .*ppo, sac"),
        ("retention", "{cem: {reward: {is_like: 1}}}", "would change nothing"),
    ],
)
def test_an_algorithm_on_the_wrong_task_is_refused(load, task, algorithms, message):
    with pytest.raises(InputError, match=message):
        load(f"task={task}", f"algorithms={algorithms}")


def test_overrides_replace_what_is_at_their_key(load):
    experiment = load(
        "algorithms={ddpg: null}", "algorithms.ddpg.tau=1e-3", "env.rho=0", "data=logs"
    )
    assert list(experiment.entries) == ["ddpg"]
    assert (experiment.entries["ddpg"].settings.tau, experiment.env["rho"]) == (1e-3, 0)
    assert (experiment.simulator, experiment.data) == (None, "logs")
    assert env_overrides("session", ["env.rho=0"]) == {"rho": 0}


def test_an_override_adds_an_option_to_a_plugin_that_is_given_by_name(load):
    short = load("env.scenario=boredom", "env.scenario.strength=0.5")
    assert ids(short) == ids(load("env.scenario={name: boredom, strength: 0.5}"))
    assert ids(short) != ids(load("env.scenario=boredom"))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        TEXT.encode("utf-16"),
        "---\n# A comment\n" + TEXT + "evaluation:\nenv:\n",
        TEXT.replace("250_000", "2.5e5"),
        TEXT.replace("250_000", "'250000'"),
    ],
)
def test_a_file_as_people_save_it_reads_the_same(load, text):
    assert ids(load(text=text)) == ids(load())


@pytest.mark.parametrize(
    "name", ["${oc.env:HOME}", "007", "1.10", "no", "2024-01-02", "[a] 'b'", "a\u200db"]
)
def test_names_and_paths_stay_as_typed(load, name):
    assert load(f"name={name}").name == name
    assert load(f"simulator={name}").simulator == name
    experiment = load(text=TEXT.replace("trial", f'"{name}"').replace("myopic", f'"{name}"'))
    assert experiment.name == list(experiment.entries)[-1] == name


@pytest.mark.parametrize(
    "change",
    [
        "seeds=[1]",
        "env.rho=0.1",
        "user_steps=9",
        "evaluation.seed=1",
        "algorithms.myopic.tau=0.5",
        "resources.env_runners=2",
    ],
)
def test_what_decides_a_result_changes_the_trial(load, change):
    assert ids(load(change))[-1] != ids(load())[-1]
    assert ids(load(), "another simulator")[-1] != ids(load())[-1]


@pytest.mark.parametrize(
    "change",
    [
        "name=x",
        "simulator=moved",
        "storage=x",
        "env.rho=0.2",
        "env.initial_temper=20",
        "algorithms.myopic.updates_per_step=1",
        "resources.env_runners=1",
    ],
)
def test_nothing_else_does(load, change):
    assert ids(load(change)) == ids(load())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed=1", "e.yaml: unknown key 'seed'. Did you mean 'seeds'"),
        ("env.roh=1", "env: unknown key 'roh'. Did you mean 'rho'"),
        ("evaluation.user=1", "evaluation: unknown key 'user'"),
        ("algorithms.ddpg.actor_rl=1", "algorithms.ddpg: unknown key 'actor_rl'.*'actor_lr'"),
        ("algorithms.best_rate.gamma=1", "algorithms.best_rate: unknown key 'gamma'"),
        ("algorithms.dpdg={}", "unknown algorithm 'dpdg'. Did you mean 'ddpg'"),
        ("algorithms.ddpg.gamma=.nan", "algorithms.ddpg.gamma: .*finite"),
        ("algorithms=[ddpg]", "algorithms: expected `key: value` pairs"),
        ("task=sesion", "Did you mean 'session'"),
        ("seeds=[1,1]", "repeats a seed"),
        ("user_steps=1,000", "user_steps: .*integer"),
        ("evaluation.every=1", "at least 250"),
        ("resources.gpus_per_learner=1.5", "a fraction of one GPU or a whole number"),
        ("resources={learners: 2, gpus_per_learner: 0.5}", "cannot share a GPU"),
        ("name=../up", "cannot name a folder"),
        ("simulator=null", "either `simulator`"),
        ("seeds", "is not an override"),
        ("seeds=[0,", "cannot be used"),
    ],
)
def test_bad_values_name_the_key_and_the_cure(load, override, message):
    with pytest.raises(InputError, match=message):
        load(override)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT + "task: session\n", "line 9: .*duplicate key"),
        (TEXT.replace("  ddpg", "\tddpg"), "not valid YAML: line 6.*such as a tab"),
        ("- a\n", "`key: value` lines"),
        (TEXT.replace("trial", "007"), "name: .*reads as 7. Put it in quotes"),
        ("", "name: this key is required"),
        (TEXT.replace(" trial", ""), "name: this key has no value"),
        ("#" * 2_000_000, "over 1 MB"),
    ],
    ids=range(7),
)
def test_bad_files_name_the_line(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text=text)


def test_a_grid_runs_every_cell_on_every_seed(load):
    grids = ("env.rho={grid: [0, 0.5]}", "algorithms.myopic.tau={grid: [0.1, 0.2, 0.3]}")
    trials = plan(load("seeds=[0,1]", *grids), named("abc"))
    assert len({trial.spec.id for trial in trials}) == 2 * 2 * (1 + 1 + 3)
    label, spec, env_cell = trials[-1]
    assert (label, env_cell) == ("myopic env.rho=0.5 tau=0.3", {"env.rho": 0.5})
    assert spec.id == ids(load("seeds=[1]", "env.rho=0.5", "algorithms.myopic.tau=0.3"))[-1]


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ("{loguniform: [0.1, 1]}", "ddpg.tau: unknown search space .* mean 'log_uniform'"),
        ("{log_uniform: [0, 1]}", "two positive numbers"),
        ("{uniform: [0.5, 0.1]}", "the lower first"),
        ("{integer: [0.5, 1]}", "two whole numbers"),
        ("{grid: []}", "a list of 1 to 1000"),
        ("{choice: 3}", "a list of 1 to 1000"),
        ("{grid: [0.1, 0.1]}", "repeats a value"),
        ("{uniform: [0.1, 2]}", "ddpg.tau: .*less than or equal to 1"),
        ("{choice: [0.1, fast, 0.2]}", "ddpg.tau: .*not 'fast'"),
        ("[0.1, 0.2]", r"ddpg.tau: .*\{grid: "),
    ],
)
def test_a_bad_search_space_is_refused_before_any_trial(load, space, message):
    with pytest.raises(InputError, match=message):
        load(f"algorithms.ddpg.tau={space}")


def test_a_whole_setting_cannot_be_drawn_from_a_continuous_space(load):
    with pytest.raises(InputError, match=r"ddpg.users: .*integer"):
        load("algorithms.ddpg.users={uniform: [64, 128]}")


def test_a_grid_past_the_limit_is_refused(load):
    grid = {"grid": list(range(1, 41))}
    with pytest.raises(InputError, match="users, warmup has over 1000 points"):
        ids(load(f"algorithms.ddpg.users={grid}", f"algorithms.ddpg.warmup={grid}"))
    with pytest.raises(InputError, match="limit is 10,000"):
        ids(load(f"algorithms.ddpg.users={grid}", f"seeds={list(range(300))}"))


@pytest.mark.parametrize("task", ["listwise", "session", "retention"])
def test_a_sweep_is_shipped_for_each_task(task):
    experiment = load_experiment(Path(__file__).parents[3] / "experiments" / f"{task}-sweep.yaml")
    assert experiment.task == task
    assert all(experiment.spaces(label) for label in experiment.algorithms)


def test_a_plugin_and_its_option_can_be_two_overrides_of_a_command():
    both = env_overrides("session", ["env.leave=probabilistic", "env.leave.bias=-3"])
    assert both == env_overrides("session", ["leave={name: probabilistic, bias: -3}"])
