"""Recall, speed and memory with a million items. Use a quiet machine.

    python benchmarks/million_items.py FOLDER

If FOLDER has no simulator, one is fitted to a synthetic log, which takes a few minutes and 7 GB.
"""

import sys
import time
from pathlib import Path

import torch

import kuaisim
from kuaisim.algorithms.registry import ALGORITHMS
from kuaisim.algorithms.training.trainer import make_trainer
from kuaisim.data.synthetic import SyntheticLog
from kuaisim.ranking.index import ItemIndex
from kuaisim.ranking.item_lists import within
from kuaisim.ranking.topk import TopKRanker

LOG = SyntheticLog(users=20_000, items=1_070_000, rows_per_session=22, platform="random")


def recall(exact, found):
    return f"recall@6 {within(exact, found).float().mean():.3f}"


def main(folder):
    if not (folder / "simulator").exists():
        LOG.write(folder / "log")
        fitted = kuaisim.fit(folder / "log", min_interactions=1)
        fitted.save(folder / "simulator")
    torch.set_num_threads(1)
    simulator = kuaisim.load_simulator(folder / "simulator")
    catalogue = simulator.catalogue
    observation = kuaisim.make("session", simulator).reset()
    index = ItemIndex(catalogue)
    exact = TopKRanker(catalogue.item_vectors)
    queries = torch.randn(len(observation), 32, generator=torch.Generator().manual_seed(1))
    print(
        "random queries:", recall(*(ranker(queries, observation, 6) for ranker in (exact, index)))
    )
    for name in ("ddpg", "a2c"):
        kind = ALGORITHMS[name]
        settings = kind.settings_for("session", {})
        trainer = make_trainer(kind, settings, simulator, "session")
        algorithm = trainer.algorithm
        start = time.process_time()
        trainer.train(30_000 // (settings.users * settings.steps_per_sync))
        rate = trainer.user_steps / (time.process_time() - start)
        with torch.no_grad():
            action = algorithm.act(observation).action
            if name == "ddpg":
                slates = [ranker(action, observation, 6) for ranker in (exact, index)]
            else:
                queries = algorithm.scorer.queries(algorithm.encoder(observation))
                slates = [TopKRanker(algorithm.scorer.items())(queries, observation, 6), action]
        print(f"{name}: {rate:,.0f} user-steps a CPU-second, trained {recall(*slates)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
