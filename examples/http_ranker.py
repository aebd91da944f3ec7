"""A ranking service behind HTTP, as a ranker. Is it better than the built-in EASE?

python examples/http_ranker.py sims/kuairand URL

The service gets {"user_ids": [...], "count": 6, "candidates": [[...], ...] or null}, and answers
{"items": [[...], ...]}, with a list for each user, best first.
"""

import sys

import urllib3

import kuaisim


def endpoint(url, batch_size=256, timeout=10.0):
    """Return a ranker that posts this many users at once, and waits this many seconds at most."""
    pool = urllib3.PoolManager(timeout=timeout, retries=False)

    def service(requests):
        lists = []
        for first in range(0, len(requests.user_ids), batch_size):
            batch = slice(first, first + batch_size)
            users, candidates = requests.user_ids[batch].tolist(), None
            if requests.candidates is not None:
                candidates = [allowed.tolist() for allowed in requests.candidates[batch]]
            body = {"user_ids": users, "count": requests.slate_size, "candidates": candidates}
            response = pool.request("POST", url, json=body)
            if response.status != 200:
                raise RuntimeError(f"the service answered with the status {response.status}.")
            lists += response.json()["items"]
        return lists

    return service


if __name__ == "__main__":
    comparison = kuaisim.compare("ease", endpoint(sys.argv[2]), sys.argv[1], "listwise", users=256)
    print(comparison.verdict, *comparison.reasons, sep="\n")
