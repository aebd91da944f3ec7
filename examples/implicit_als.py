"""ALS from the library `implicit`, as a ranker. Is it better than the built-in EASE?

python examples/implicit_als.py sims/kuairand
"""

import sys

import numpy as np
import pandas as pd
from implicit.als import AlternatingLeastSquares
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

import kuaisim


def train(simulator):
    """Fit the model to the primary responses in the training rows, and return its ranker."""
    rows = simulator.training_rows()
    rows = rows[rows[simulator.catalogue.behaviours.primary] == 1]
    users, items = pd.Index(simulator.user_ids), pd.Index(simulator.item_ids)
    pairs = users.get_indexer(rows["user_id"]), items.get_indexer(rows["item_id"])
    counts = csr_matrix((np.ones(len(rows), np.float32), pairs), (len(users), len(items)))
    with threadpool_limits(1, "blas"):  # implicit is slow if BLAS has threads too.
        model = AlternatingLeastSquares(8, regularization=10, num_threads=1, random_state=0)
        model.fit(counts, show_progress=False)

    def best(user, size, candidates):
        allowed = items.get_indexer(candidates) if candidates is not None else None
        if user < 0 or (allowed is not None and not len(allowed)):
            return []
        # kuaisim itself skips what a user has just seen.
        found, _ = model.recommend(
            user, None, min(size, len(items)), filter_already_liked_items=False, items=allowed
        )
        return items.to_numpy()[found]

    def als(requests):
        candidates = requests.candidates or [None] * len(requests.user_ids)
        asked = zip(users.get_indexer(requests.user_ids), candidates, strict=True)
        return [best(user, requests.slate_size, allowed) for user, allowed in asked]

    return als


if __name__ == "__main__":
    simulator = kuaisim.load_simulator(sys.argv[1])
    comparison = kuaisim.compare("ease", train(simulator), simulator, "listwise", users=256)
    print(comparison.verdict, *comparison.reasons, sep="\n")
