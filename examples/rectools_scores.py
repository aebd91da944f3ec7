"""Train a model of RecTools on what `export_rows.py` wrote, and write a table of scores.

It imports no kuaisim, so it runs in a virtual environment of its own:

.venv-rectools/bin/python examples/rectools_scores.py rows.csv scores.csv
kuaisim compare ease scores.csv --simulator sims/kuairand
"""

import sys

import pandas as pd
from rectools.dataset import Dataset
from rectools.models import PureSVDModel

LISTED_ITEMS = 500
"""How many items each user gets a score for. Raise it as far as the size of the file allows."""

if __name__ == "__main__":
    # Ids are read as text, so that one such as 007 or NA comes back as it was.
    rows = pd.read_csv(sys.argv[1], usecols=["user_id", "item_id"], dtype=str, na_filter=False)
    # RecTools requires a time, which this model does not use.
    dataset = Dataset.construct(rows.drop_duplicates().assign(weight=1.0, datetime="2000-01-01"))
    model = PureSVDModel(factors=8).fit(dataset)
    scores = model.recommend(rows["user_id"].unique(), dataset, LISTED_ITEMS, filter_viewed=False)
    scores[["user_id", "item_id", "score"]].to_csv(sys.argv[2], index=False)
