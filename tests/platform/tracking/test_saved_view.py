import base64
import json
import zlib

from kuaisim.platform.tracking import saved_view
from kuaisim.platform.tracking.mlflow_reader import LoggedRun

REWARD = "session/total_reward"


def run(algorithm, stage="run", seed="0", **settings):
    params = {"task": "session", "algorithm": algorithm, "seed": seed, "plugin_sources.a": seed}
    params |= {f"settings.{key}": str(value) for key, value in settings.items()}
    return LoggedRun("e", "", {"stage": stage}, params, {REWARD: 1}, "FINISHED")


def plotted(runs):
    packed = saved_view.settings(runs).removeprefix("deflate;")
    charts = json.loads(zlib.decompress(base64.b64decode(packed)))["compareRunCharts"]
    return [(it["xaxis"]["key"], it["yaxis"]["key"]) for it in charts if not it["deleted"]]


def test_the_primary_metric_is_plotted_against_what_varies_within_an_algorithm():
    runs = [
        run("a2c", gamma=0, lr=1),
        run("a2c", gamma=0.9, lr=1),
        run("ddpg", lr=2),
        run("random"),
    ]
    assert plotted(runs) == [("settings.gamma", f"final/{REWARD}")]


def test_a_searchs_trials_are_plotted_at_their_last_scores():
    assert plotted([run("a2c", "search", lr=it) for it in (1, 2)]) == [("settings.lr", REWARD)]


def test_there_is_no_view_if_only_seeds_and_algorithms_differ():
    runs = [run("a2c", lr=1), run("a2c", seed="1", lr=1), run("ddpg", lr=2)]
    assert saved_view.settings(runs) is None
