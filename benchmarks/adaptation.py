"""Check that the benchmark's learners beat the playlist, and that they adapt and plan to do so.

    python benchmarks/adaptation.py EXPERIMENT LABEL [KEY=VALUE]...

The experiment lists `playlist`, and finished trials are reused. Each line of output is a paired
difference in the primary metric, with its 95% interval over the users and the seeds.
"""

import sys
import warnings
from dataclasses import replace

import torch

import kuaisim
from kuaisim.cli.progress import TrialProgress
from kuaisim.envs.registry import TASKS
from kuaisim.evaluation.leaderboard import Score, difference
from kuaisim.extend import top_unseen
from kuaisim.platform.config.experiment import load_experiment
from kuaisim.platform.execution.run import run_experiment
from kuaisim.policies.rehearsal import sampled_rewards
from kuaisim.policies.saved import SavedPolicy
from kuaisim.simulator.observation import FEEDBACK, HISTORY, ITEMS, REQUEST


class Misled(SavedPolicy):
    """Sees each user's own items and logged history, but another's feedback in the session."""

    def slates(self, situation):
        batch, asked = situation.batch.clone(), situation.asked
        shown = batch[asked, REQUEST, None] * situation.slate_size
        in_session, own = torch.arange(HISTORY, 0, -1) <= shown, batch[asked, FEEDBACK]
        batch[asked, FEEDBACK] = own.roll(1, 0).where(in_session, own)
        return super().slates(replace(situation, batch=batch))


def topic_rule(env, most):
    """Show more of the topics whose clicks were a surprise, with at `most` so many in a slate."""
    rates = sampled_rewards(env)[2].mean(0)
    catalogue, size = env.simulator.catalogue, env.settings.slate_size
    topics, click = catalogue.item_attribute("tag").first, catalogue.behaviours.primary_index

    def slates(observation):
        items = observation[:, ITEMS].long()
        shown = torch.arange(HISTORY, 0, -1) <= observation[:, REQUEST, None] * size
        surprises = shown * ((observation[:, FEEDBACK] >> click & 1) - rates[items])
        zeros = torch.zeros(len(items), int(topics.max()) + 1)
        counts = zeros.scatter_add(1, topics[items], shown.float())
        interests = 3 * zeros.scatter_add(1, topics[items], surprises) / (counts + 4)
        scores, picks = rates.logit() + interests[:, topics], []
        for _ in range(size):
            picks.append(top_unseen(scores, observation, 1))
            slate = torch.cat(picks, 1)
            is_full = zeros.scatter_add(1, topics[slate], torch.ones(slate.shape)) >= most
            scores = scores.masked_fill(is_full[:, topics], -1e3).scatter(1, slate, -1e6)
        return slate

    return slates


def main(file: str, label: str, *overrides: str) -> None:
    experiment = load_experiment(file, overrides)
    metric = TASKS[experiment.task].primary_metric
    with TrialProgress(metric) as reporter:
        result = run_experiment(experiment, reporter)
    scores = {row.label: row.scores for row in result.leaderboard}
    simulator, scores["shuffled"] = kuaisim.load_simulator(result.simulator), {}
    for run in result.runs:
        if run.label == label:
            policy = kuaisim.load_policy(run.policy)
            policy.__class__ = Misled
            found = kuaisim.evaluate(policy, simulator, experiment.task)
            scores["shuffled"][run.seed] = Score(label, label, found.metrics, found.per_user)
    pairs = [("adaptive", "playlist"), ("adaptive", "myopic_adaptive"), (label, "playlist")]
    pairs += [("shuffled", "playlist"), (label, f"myopic_{label}")]
    if experiment.task == "session":
        settings, scoring = policy.origin["env"], experiment.evaluation
        env = kuaisim.make("session", simulator, **settings)
        settings = settings | {"users": scoring.users, "seed": scoring.seed}
        for most in (env.settings.slate_size, 2, 1):
            name, rule = f"topic rule, at most {most}", topic_rule(env, most)
            found = kuaisim.evaluate(rule, simulator, "session", worlds=scoring.worlds, **settings)
            scores[name] = {0: Score(name, name, found.metrics, found.per_user)}
            pairs.append((name, "playlist"))
    for ours, theirs in pairs:
        if ours in scores and theirs in scores:
            found, _ = difference(scores[ours], scores[theirs], metric)
            print(f"{ours} - {theirs}: {found['mean']:+.3f} ± {found['high'] - found['mean']:.3f}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(*sys.argv[1:])
