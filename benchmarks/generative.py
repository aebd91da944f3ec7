"""Tunes one pre-trained TIGER by GRPO under several rewards, and scores it on real hidden ratings.

    python benchmarks/generative.py search JESTER 100 > search.jsonl
    python benchmarks/generative.py run JESTER 0 1 2 > curves.jsonl
    python benchmarks/generative.py table curves.jsonl docs/explanation/generative.svg

JESTER is a folder with `ratings.csv`. `search` tries each reward's settings on a seed that is not
reported, and `BEST` holds the winners. Hidden ratings are read only by `Jester.scores`.
"""

import json
import sys
import warnings
from itertools import product
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import torch
from known_worlds import jester, rankers
from matplotlib.figure import Figure
from scipy import stats

from kuaisim.algorithms.base import Exploration
from kuaisim.algorithms.grpo import GRPO
from kuaisim.algorithms.start import Start, build_learner
from kuaisim.algorithms.tiger import Tiger
from kuaisim.algorithms.training.trainer import WeightAverage, make_trainer, problem_on
from kuaisim.core.errors import ResultWarning
from kuaisim.core.seeding import generator
from kuaisim.envs.rewards import SlateRewards
from kuaisim.ranking.topk import top_unseen
from kuaisim.simulator.observation import ITEMS, first_observations, observations_before

PRETRAINING_STEPS = 300_000
UPDATES, EVERY, PROMPTS, GROUP, SLATE = 500, 25, 64, 8, 6
EXACT, LIKED, SIMULATED, PESSIMISTIC = "exact match", "any logged like", "simulator", "pessimistic"
GRIDS = {
    SIMULATED: ((1e-3, 3e-3), (0.01, 0.1)),
    EXACT: ((1e-4, 3e-4, 1e-3), (0.003, 0.03, 0.3)),
    LIKED: ((3e-4, 1e-3), (0.01, 0.1)),
}
"""The learning rates and the KL weights to try."""
BEST = {
    EXACT: {"lr": 3e-4, "kl": 0.03},
    LIKED: {"lr": 1e-3, "kl": 0.1},
    SIMULATED: {"lr": 3e-3, "kl": 0.1},
    PESSIMISTIC: {"lr": 3e-3, "kl": 0.1, "pessimism": 1},
}


class Jester:
    """A log, its simulator, a TIGER that was trained on it, and the ratings that it lacks."""

    def __init__(self, folder: Path, seed: int) -> None:
        world = jester(folder, seed)
        self.seed, self.simulator = seed, world.fit(seed=seed)
        simulator, self.log = self.simulator, self.simulator.histories
        as_indexed = np.ix_(simulator.user_ids, simulator.item_ids)
        self.truth = torch.tensor(world.truth[as_indexed])
        self.judges = (~self.truth.isnan()).any(1).nonzero()[:, 0]
        # A judge's 50 logged jokes fill the history, so the unseen jokes are the hidden ones.
        self.observation = first_observations(self.log)[self.judges]
        assert self.truth[self.judges].gather(1, self.observation[:, ITEMS].long()).isnan().all()
        self.rewards = SlateRewards(simulator)
        scores = rankers(world.log, world, seed)
        self.rankers = {
            "playlist": torch.tensor(scores["item rates"][as_indexed]),
            "rates + SVD": torch.tensor(scores["rates + SVD"][as_indexed]),
            "the simulator's best": self.simulated(pessimism=0),
        }
        trainer = make_trainer(
            Tiger, Tiger.settings_for("listwise", {}), simulator, "listwise", seed=seed
        )
        while trainer.user_steps < PRETRAINING_STEPS:
            trainer.train(1)
        self.start = Start("tiger", "slate", trainer.average.weights)

    def simulated(self, pessimism: float) -> torch.Tensor:
        """Return every pair's (U, N) simulated reward, as a joke that is new to the user."""
        blank = self.rewards.first_observations.clone()
        blank[:, ITEMS] = -1
        jokes = torch.arange(self.simulator.n_items).expand(len(blank), -1)
        return torch.stack([self.rewards(blank, one, pessimism) for one in jokes.split(1, 1)], 1)

    def ranked(self, name: str) -> torch.Tensor:
        return top_unseen(self.rankers[name][self.judges], self.observation, SLATE)

    def scores(self, slates: torch.Tensor) -> dict[str, float]:
        real = self.truth[self.judges].gather(1, slates)
        assert not real.isnan().any()
        on_playlist = (slates[..., None] == self.ranked("playlist")[:, None]).any(2)
        return {
            "real": real.mean().item(),
            "simulated": self.rewards(self.observation, slates).mean().item(),
            "coverage": len(slates.unique()) / self.simulator.n_items,
            "on_playlist": on_playlist.float().mean().item(),
        }

    def tune(self, reward: str, pessimism: float = 0, **given: float):
        """Yield the scores as training goes on. Every reward gets the same prompts.

        A prompt is a user's logged rows before one that they liked.
        """
        log, simulator = self.log, self.simulator
        settings = GRPO.settings_for("listwise", {"levels": 3, **given})
        problem = problem_on(simulator, GRPO, settings, "listwise", {})
        grpo = build_learner(GRPO, settings, problem, self.seed, self.start).for_learning(self.seed)
        policy = build_learner(GRPO, settings, problem, self.seed, self.start).for_acting()
        average = WeightAverage(settings.weight_averaging)
        liked_rows = log.feedback[:, 0].nonzero()[:, 0]
        if reward in (EXACT, LIKED):
            table = torch.zeros_like(self.truth, dtype=torch.float32)
            table[log.users[liked_rows], log.items[liked_rows]] = 1
        else:
            table = self.simulated(pessimism)
        prompts = generator(self.seed, "prompts")
        exploration = Exploration(generator(self.seed, "draws"), torch.ones(PROMPTS * GROUP))
        groups = torch.arange(PROMPTS).repeat_interleave(GROUP)
        for update in range(UPDATES + 1):
            average.add(grpo.acting_weights())
            if update % EVERY == 0:
                policy.load_state_dict(average.weights)
                yield {"update": update, **self.scores(policy.act(self.observation).action)}
            rows = liked_rows[torch.randint(len(liked_rows), (PROMPTS,), generator=prompts)]
            observation = observations_before(log, log.users[rows], log.positions[rows])[groups]
            with torch.no_grad():
                drawn = grpo.act(observation, exploration)
            if reward == EXACT:
                rewards = (drawn.action == log.items[rows][groups, None]).float()
            else:
                rewards = table[log.users[rows][groups, None], drawn.action]
            grpo.learn(observation, drawn, grpo.advantages(rewards, groups))


def search(folder: Path, seed: int) -> None:
    """Print each setting's real reward, as the mean of its last four points."""
    world = Jester(folder, seed)

    def tried(reward: str, settings: dict) -> float:
        real = float(np.mean([point["real"] for point in world.tune(reward, **settings)][-4:]))
        print(json.dumps({"reward": reward, **settings, "real": real}), flush=True)
        return real

    for reward, grid in GRIDS.items():
        found = [(tried(reward, {"lr": lr, "kl": kl}), lr, kl) for lr, kl in product(*grid)]
        if reward == SIMULATED:
            _, lr, kl = max(found)
            for pessimism in (1, 3):
                tried(PESSIMISTIC, {"lr": lr, "kl": kl, "pessimism": pessimism})


def run(folder: Path, seed: int) -> None:
    world = Jester(folder, seed)
    for name in world.rankers:
        print(json.dumps({"seed": seed, "policy": name, **world.scores(world.ranked(name))}))
    for reward, settings in BEST.items():
        for point in world.tune(reward, **settings):
            print(json.dumps({"seed": seed, "policy": reward, **point}), flush=True)


def table(points: pd.DataFrame) -> None:
    """Print the means over the seeds, and 95% t intervals of the paired differences."""
    first = points[(points["update"] == 0) & (points["policy"] == EXACT)]
    last = points[points["update"].isna() | (points["update"] == points["update"].max())]
    rows = pd.concat([first.assign(policy="pre-trained"), last]).drop(columns="update")
    print(rows.groupby("policy", sort=False).mean().drop(columns="seed").round(3).to_string())
    real = rows.pivot(index="seed", columns="policy", values="real")
    pairs = [(name, "playlist") for name in rows["policy"].unique() if name != "playlist"]
    pairs += [(SIMULATED, name) for name in (EXACT, LIKED, PESSIMISTIC, "rates + SVD")]
    for ours, theirs in pairs:
        gaps = real[ours] - real[theirs]
        low, high = stats.ttest_1samp(gaps, 0).confidence_interval()
        print(f"{ours} - {theirs}: {gaps.mean():+.3f} [{low:+.3f}, {high:+.3f}]")


def draw(points: pd.DataFrame, path: str) -> None:
    figure = Figure(figsize=(9.6, 3.7), layout="constrained")
    against, over_time, overlap = figure.subplots(1, 3)
    panels = [
        (against, "simulated", "real"),
        (over_time, "update", "real"),
        (overlap, "update", "on_playlist"),
    ]
    colours = {EXACT: "#D55E00", LIKED: "#CC79A7", SIMULATED: "#0072B2", PESSIMISTIC: "#009E73"}
    for reward, colour in colours.items():
        by_update = points[points["policy"] == reward].drop(columns="policy").groupby("update")
        means = by_update.mean().reset_index()
        for axes, x, y in panels:
            label = f"GRPO: {reward}" if axes is against else None
            axes.plot(means[x], means[y], color=colour, linewidth=1.4, label=label)
        against.plot(*means[["simulated", "real"]].iloc[-1], "o", color=colour)
        for axes, _, y in panels[1:]:
            ends = by_update[y].min(), by_update[y].max()
            axes.fill_between(means["update"], *ends, color=colour, alpha=0.12, linewidth=0)
    against.plot(*means[["simulated", "real"]].iloc[0], "ko", label="pre-trained TIGER")
    fixed = points[points["update"].isna()].groupby("policy", sort=False).mean()
    for (name, row), marker, dashes in zip(fixed.iterrows(), "s^*", (":", "--", "-."), strict=True):
        against.plot(row["simulated"], row["real"], marker, color="#555555")
        over_time.axhline(row["real"], color="#555555", linestyle=dashes, linewidth=0.9)
        against.plot([], [], marker, color="#555555", linestyle=dashes, linewidth=0.9, label=name)
    against.axline((0.53, 0.53), slope=1, color="#cccccc", linewidth=0.8, zorder=0)
    over_time.set_ylim(against.get_ylim())
    titles = {
        "simulated": "Simulated like rate",
        "real": "Real like rate",
        "update": "GRPO updates",
        "on_playlist": "Share of jokes also on the playlist",
    }
    for axes, x, y in panels:
        axes.set(xlabel=titles[x], ylabel=titles[y])
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kuaisim"}):
        figure.savefig(path, dpi=150, metadata={"Date": None})


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", ResultWarning)
    command, source, *others = sys.argv[1:]
    if command == "table":
        curves = pd.read_json(source, lines=True)
        table(curves)
        draw(curves, *others)
    else:
        for seed in others:
            {"search": search, "run": run}[command](Path(source), int(seed))
