"""Helpers that several test files use."""

import json
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pandas as pd
import torch

from kuaisim.algorithms.common.softmax import ItemSoftmax
from kuaisim.algorithms.registry import ALGORITHMS
from kuaisim.algorithms.settings import OfflineSettings
from kuaisim.algorithms.training.trainer import Trainer
from kuaisim.core.seeding import one_thread
from kuaisim.data.dataset import split_rows
from kuaisim.envs.registry import TASKS, make
from kuaisim.simulator.fit import FitConfig, catalogue_of, fit_responses
from kuaisim.simulator.observation import ITEMS
from kuaisim.simulator.returns import fit_returns
from kuaisim.simulator.simulator import Simulator
from kuaisim.simulator.stored_form import bundle_of


def random_slates(env, generator):
    shape = (env.users, env.settings.slate_size)
    return torch.randint(env.simulator.n_items, shape, generator=generator)


def random_actions(env, generator):
    if env.actions.kind == "slate":
        return random_slates(env, generator)
    return 2 * torch.rand(env.users, *env.actions.space.shape, generator=generator) - 1


def generator(seed=0):
    return torch.Generator().manual_seed(seed)


def assert_reward_agrees(simulator, reward_weights=None, **settings):
    """Compare `reward` with an env's means, for slates with repeats and similar items."""
    count, draws, settings = 12, 2500, {"rho": 0.6} | settings
    users = simulator.user_ids[:count]
    slates = torch.randint(simulator.n_items, (count, 6), generator=generator())
    slates[:, 1] = (simulator.similarity[slates[:, 0]] @ simulator.similarity.T).topk(2)[1][:, 1]
    slates[::2, 4] = slates[::2, 2]
    slates[::3, 3] = make("listwise", simulator, users=users).reset()[::3, ITEMS.stop - 1]
    played = users.repeat(draws)
    env = make("listwise", simulator, users=played, reward_weights=reward_weights, **settings)
    env.reset()
    drawn = env.step(slates.repeat_interleave(draws, 0)).reward.view(count, draws)
    expected = simulator.reward(users, simulator.item_ids[slates], None, reward_weights, **settings)
    errors = (drawn.mean(1) - torch.tensor(expected)) / (drawn.std(1) / draws**0.5 + 1e-6)
    assert errors.abs().max() < 4, errors
    assert errors.mean().abs() < 3.5 / count**0.5, errors


def random_mask(simulator, seed):
    """Return (U, N) booleans in which 40 users have from 6 candidates to the whole catalogue."""
    randomness, n_items = generator(seed), simulator.n_items
    mask = torch.zeros(simulator.catalogue.n_users, n_items, dtype=torch.bool)
    counts = (6 * (n_items / 6) ** torch.linspace(0, 1, 40)).round()[:, None]
    users = torch.randperm(len(mask), generator=randomness)[:40]
    mask[users] = torch.rand(40, n_items, generator=randomness).argsort() < counts
    return mask


def candidate_table(simulator, mask):
    users, items = mask.nonzero().T.numpy()
    ids = {"user_id": simulator.user_ids[users], "item_id": simulator.item_ids[items]}
    return pd.DataFrame(ids)


def untrained(kind, simulator, task, seed=0, env=None, **settings):
    settings = kind.settings_for(task, settings)
    return kind.build(
        settings, kind.problem_for(settings, simulator.catalogue, task, env or {}), seed
    )


def train_without_ray(kind, env, user_steps, seed=0, **settings):
    given = env.settings.model_dump()
    algorithm = untrained(kind, env.simulator, env.name, seed, given, users=env.users, **settings)
    trainer = Trainer(algorithm.for_learning(seed), env, seed)
    trainer.train(user_steps // (env.users * algorithm.settings.steps_per_sync))
    return algorithm


def exact_log_prob(a2c, observation, slates):
    """Return A2C's log-probabilities of any slates, with the exact normaliser."""
    state = a2c.encoder(observation)
    softmax = ItemSoftmax(a2c.scorer, observation, a2c.problem, {})
    rest = softmax.log_normaliser(a2c.scorer.queries(state), slates)
    return a2c.log_prob(state, observation, slates, rest, negatives=slates)


def altered(simulator, histories=None, **catalogue):
    """Copy a simulator, with these parts of its catalogue replaced."""
    catalogue = replace(simulator.catalogue, **catalogue)
    histories = simulator.histories if histories is None else histories
    return Simulator(bundle_of("altered", catalogue, histories, simulator.model, simulator.returns))


def named(checksum):
    """Return a stand-in for a simulator, with only the attributes that planning reads."""
    return SimpleNamespace(checksum=checksum, preset="calibrated", n_items=100, source_notes=list)


@one_thread()
def unreported(dataset, **config):
    """Fit a simulator without its fidelity report, which would take longer than the fit."""
    split = split_rows(dataset)
    catalogue = catalogue_of(dataset, split)
    model = fit_responses(dataset, split, catalogue, None, FitConfig(**config)).model
    returns, _ = fit_returns(dataset, catalogue, seed=0)
    return Simulator(bundle_of(dataset.name, catalogue, dataset.rows, model, returns))


def as_frame(log):
    """Return a RawLog's rows as a DataFrame, with the log's ids."""
    rows = log.rows
    ids = {
        "user_id": rows.user_ids[rows.table["user"]],
        "item_id": rows.item_ids[rows.table["item"]],
    }
    labels = dict(zip(log.behaviours.names, rows.feedback.T, strict=True))
    return rows.table.drop(columns=["user", "item"]).assign(**ids, **labels)


def command(*arguments):
    return [sys.executable, "-m", "kuaisim", *map(str, arguments)]


def kuaisim_json(*arguments, **options):
    """Run the command in a subprocess. Its standard output must be one JSON document."""
    done = subprocess.run(command(*arguments, "--json"), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def scramble_test_days(dataset):
    test = split_rows(dataset).test.nonzero()[:, 0]
    feedback = dataset.rows.feedback.clone()
    feedback[test] = feedback[test[torch.randperm(len(test), generator=generator())]]
    return replace(dataset, rows=replace(dataset.rows, feedback=feedback))


BASELINES = [(name, task) for task in TASKS for name, kind in ALGORITHMS.items() if kind.fits(task)]
OFFLINE = [
    name for name, kind in ALGORITHMS.items() if issubclass(kind.settings_type, OfflineSettings)
]
ONLINE_BASELINES = [it for it in BASELINES if it[0] not in OFFLINE]
