"""LensKit's item-based nearest neighbours, as a ranker. Is it better than the built-in EASE?

python examples/lenskit_knn.py sims/kuairand
"""

import sys

from lenskit import recommend, topn_pipeline
from lenskit.data import ItemList, from_interactions_df
from lenskit.knn import ItemKNNScorer

import kuaisim


def train(simulator):
    """Fit a pipeline to the primary responses in the training rows, and return its ranker."""
    rows = simulator.training_rows()
    rows = rows[rows[simulator.catalogue.behaviours.primary] == 1]
    pipeline = topn_pipeline(ItemKNNScorer(feedback="implicit"))
    pipeline.train(from_interactions_df(rows[["user_id", "item_id"]].drop_duplicates()))

    def knn(requests):
        # Left to itself, LensKit would drop every item that the user has in the training rows.
        candidates = requests.candidates or [requests.item_ids] * len(requests.user_ids)
        return [
            recommend(pipeline, user, requests.slate_size, ItemList(item_ids=allowed)).ids()
            for user, allowed in zip(requests.user_ids.tolist(), candidates, strict=True)
        ]

    return knn


if __name__ == "__main__":
    simulator = kuaisim.load_simulator(sys.argv[1])
    comparison = kuaisim.compare("ease", train(simulator), simulator, "listwise", users=256)
    print(comparison.verdict, *comparison.reasons, sep="\n")
