"""What several test files use."""

import json
import subprocess
import sys
from dataclasses import replace

import torch

from kuaisim.algorithms.base import Problem
from kuaisim.algorithms.batch import Batch, split
from kuaisim.algorithms.collector import Collector
from kuaisim.algorithms.memory import memory_for
from kuaisim.data.split import split_by_days


def random_slates(env, generator):
    shape = (env.users, env.settings.slate_size)
    return torch.randint(env.simulator.n_items, shape, generator=generator)


def generator(seed=0):
    return torch.Generator().manual_seed(seed)


def train_without_ray(kind, env, user_steps, seed=0, **settings):
    settings = kind.settings_type.parse({"users": env.users, **settings})
    problem = Problem(env.simulator.catalogue, env.settings.slate_size)
    algorithm = kind.build(settings, problem, seed).for_learning(seed)
    collector, memory = Collector(env, algorithm, seed), memory_for(kind, settings, seed)
    for _ in range(user_steps // (env.users * settings.steps_per_sync)):
        memory.add(collector.collect(settings.steps_per_sync))
        if lesson := memory.lesson(learners=1):
            for columns in split(lesson.shards[0], lesson.updates):
                algorithm.update(Batch.of(columns))
    return algorithm


def command(*arguments):
    return [sys.executable, "-m", "kuaisim", *map(str, arguments)]


def kuaisim_json(*arguments, **options):
    """Run the real command, whose standard output must be one JSON document."""
    done = subprocess.run(command(*arguments, "--json"), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def scramble_test_days(dataset):
    test = split_by_days(dataset).test.nonzero()[:, 0]
    feedback = dataset.rows.feedback.clone()
    feedback[test] = feedback[test[torch.randperm(len(test), generator=generator())]]
    return replace(dataset, rows=replace(dataset.rows, feedback=feedback))
