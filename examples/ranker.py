"""An external ranker, in the log's own ids. Is it better than showing what is popular?

kuaisim compare popular examples.ranker:second_chance --simulator sims/kuairand
"""

from kuaisim.extend import Requests


def second_chance(requests: Requests) -> list[list[object]]:
    """Show again what each user clicked, newest first, and fill up from the catalogue.

    By default a repeat gets no feedback, and kuaisim skips it. With `repeats=allowed` it is shown
    and pays, so the lift depends on that assumption, and `compare` says so.
    """
    history = requests.history
    clicked = history[history["is_click"] == 1].groupby(level=0)["item_id"].agg(list)
    filler = list(requests.item_ids[: requests.slate_size])
    return [
        list(dict.fromkeys([*reversed(clicked.get(row, [])), *filler]))
        for row in range(len(requests.user_ids))
    ]
