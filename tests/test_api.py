"""`kuaisim.run`, `sweep` and `report`, with plug-ins that no worker can import."""

import mlflow
import pandas as pd
import pytest
import torch

import kuaisim
from examples.response_model import Factorisation
from kuaisim.data.synthetic import SyntheticLog
from kuaisim.extend import STATE, Encoder, Features, Metric, Scenario
from kuaisim.platform.storage.layout import Storage
from kuaisim.platform.tracking.mlflow_reader import MlflowReader

REWARD = "session/total_reward"


@pytest.fixture
def small(truth, tmp_path):
    return {
        "name": "small",
        "simulator": truth,
        "storage": tmp_path / "runs",
        "task": "session",
        "user_steps": 4096,
        "evaluation": {"users": 32},
        "algorithms": {"ppo": {}},
    }


def test_a_faulty_plugin_stops_the_run_before_anything_is_stored(small, tmp_path):
    class Narrow(Encoder):
        def setup(self):
            pass

        def forward(self, observation):
            return observation.float()

    class Transposed(Scenario):
        def logit_shifts(self, state, users, items):
            return items.T.float()

    class Undefined(Metric):
        def measure(self, trajectories):
            return torch.nan

    for keys, message in [
        ({"algorithms.ppo.encoder": Narrow}, r"ppo: Narrow.forward must .* \(3, 64\)"),
        ({"env": {"scenario": Transposed}}, "env: Transposed.logit_shifts must"),
        ({"evaluation.metrics": [Undefined]}, "Undefined.measure returned NaN"),
        ({"algorithms": {"slot_ppo": {"attribute": "genre"}}}, "no attribute 'genre'"),
        ({"algorithms": {"planner": {}}}, "planner needs a scenario"),
    ]:
        with pytest.raises(kuaisim.InputError, match=message):
            kuaisim.run(small, **keys)
    assert not (tmp_path / "runs/small").exists()


@pytest.mark.integration
def test_a_notebooks_plugins_are_trained_with_tracked_and_reported(small, shared_ray):
    class Keen(Scenario):
        class Options(Scenario.Options):
            lift: float = 0

        def logit_shifts(self, state, users, items):
            return torch.full(items.shape, self.options.lift)

    class Requests(Metric):
        def measure(self, trajectories):
            return trajectories.shown.sum(0)

    class Linear(Encoder):
        def setup(self):
            self.features = Features(self.problem.catalogue, self.problem.slate_size)
            self.layer = torch.nn.Linear(self.features.width, STATE)

        def forward(self, observation):
            return self.layer(self.features(observation))

    keys = {
        "env": {"scenario": {"keen": {"name": Keen, "lift": {"grid": [0, 2]}}}},
        "algorithms": {"ppo": {"encoder": Linear}},
        "evaluation.metrics": [Requests],
        "resources": {"env_runners": 1},
    }
    runs = kuaisim.run(small, **keys).runs
    assert runs[REWARD][1] > 1.5 * runs[REWARD][0]
    assert runs["metric/requests"].tolist() == runs["session/depth"].tolist()
    assert kuaisim.run(small, **keys).runs["seconds"].equals(runs["seconds"])
    again = kuaisim.evaluate(runs["policy"][1], small["simulator"], "session")
    assert again.metrics["metric/requests"]["mean"] == runs["metric/requests"][1]

    table = kuaisim.report("small", storage=small["storage"])
    assert table["metric/requests"].to_numpy() == pytest.approx(table["session/depth"].to_numpy())
    assert {*table["label"]} > {"ppo", "random", "myopic_oracle"}
    assert sorted({*table["board"]}) == [
        f"synthetic with keen env.scenario.keen.lift={lift}" for lift in (0.0, 2.0)
    ]
    client = MlflowReader.of(Storage(str(small["storage"])), None).client
    assert len(client.get_metric_history(runs["run_id"][0], "metric/requests")) == 2


@pytest.mark.integration
def test_a_sweep_searches_an_encoders_option(small, shared_ray):
    encoder = {"name": "gru", "length": {"choice": [2, 4]}}
    results = kuaisim.sweep(small, algorithms={"ppo": {"encoder": encoder}})
    trials = results.trials
    assert (sorted(trials["encoder.length"]), trials["best"].sum()) == ([2, 4], 1)
    assert kuaisim.run(results.experiment_file).leaderboard.equals(results.leaderboard)


@pytest.mark.integration
def test_the_report_scores_each_label_across_the_scenarios(small, shared_ray, tmp_path):
    env = {"scenario": {"grid": ["boredom", "filter_bubble"]}}
    results = kuaisim.run(small, env=env, seeds=[0, 1])
    board = results.leaderboard.set_index(["env.scenario", "algorithm"]).loc["boredom"]
    differences = board[REWARD] - board[REWARD]["myopic_oracle"]
    assert board["vs_myopic_oracle"].to_numpy() == pytest.approx(differences.to_numpy())
    assert "planner" in repr(results)
    with pytest.warns(UserWarning, match="assumptions, not findings.*boredom, filter_bubble"):
        table = kuaisim.report("small", storage=small["storage"], out=tmp_path / "report.md")
    closed = table.groupby("label")["gap_closed"].mean()
    scores = {row["label"]: row["score"] for row in table.attrs["aggregate"]}
    assert {label: it["mean"] for label, it in scores.items()} == pytest.approx(closed.to_dict())
    assert (closed["random"], closed["planner"]) == (0, 1)
    assert scores["ppo"]["low"] < scores["ppo"]["high"]
    assert "| synthetic with boredom |" in (tmp_path / "report.md").read_text()


@pytest.mark.integration
def test_each_fit_of_a_grid_has_a_board_of_its_own(small, tmp_path):
    SyntheticLog(users=300, items=120).write(tmp_path / "log")
    fit = {"model": Factorisation, "settings": {"epochs": 1, "user_std": {"grid": [0.1, 0.4]}}}
    keys = {"simulator": None, "data": tmp_path / "log", "fit": fit, "algorithms": {"popular": {}}}
    labels = kuaisim.run(small, **keys).runs["label"].tolist()
    assert labels == [f"popular fit.settings.user_std={it}" for it in (0.1, 0.4)]
    table = kuaisim.report("small", storage=small["storage"]).query("label == 'popular'")
    assert sorted(table["board"]) == [label.replace("popular", "log") for label in labels]
    with pytest.raises(kuaisim.InputError, match="a sweep cannot choose among fits"):
        kuaisim.sweep(small, **keys)


@pytest.mark.integration
def test_a_tracked_policy_loads_as_an_mlflow_model(small, shared_ray, truth):
    run = kuaisim.run(small, env={"candidates": {"last_days": 1}}).runs.iloc[0]
    client = MlflowReader.of(Storage(str(small["storage"])), None).client
    model = mlflow.pyfunc.load_model(f"{client.get_run(run['run_id']).info.artifact_uri}/policy")
    user, item = truth.user_ids[0], truth.item_ids[0]
    rows = pd.DataFrame({"user_id": [user, -1], "item_id": [item, None], "is_click": [1, None]})
    found = model.predict(rows, params={"k": 9}).groupby("user_id", sort=False)["item_id"].agg(list)
    assert found.tolist() == kuaisim.load_policy(run["policy"]).recommend([user, -1], rows[:1], k=9)
    assert len(model.predict(rows[["user_id"]])) == 2 * 6
