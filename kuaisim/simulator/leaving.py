"""The model of when users end a session, which is fitted to a log that has whole sessions.

After each request, the logit of leaving is a bias for that request's number in the session, plus a
slope times the share of the request's items that got the primary behaviour.
"""

from dataclasses import dataclass

import pandas as pd
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from kuaisim.data.dataset import Dataset, Split
from kuaisim.simulator.solvers import minimise

ROWS_PER_REQUEST = 6
"""In a log without requests, this many of a session's rows count as one, as in a default slate."""
_FIRST_REQUESTS = (0, 1, 2, 3, 4, 6, 9, 14, 24)
"""The requests from each of these numbers up to the next share a bias."""
_MIN_SESSIONS = 100
_MIN_UNANSWERED = 0.01
"""The slope is fitted only if at least this share of the requests got no response."""
_STEP_STD = 0.5
"""The prior standard deviation of the difference between one bias and the next."""


@dataclass(frozen=True)
class SessionDepths:
    """How many `sessions` have each number of `requests`."""

    requests: list[int]
    sessions: list[int]


@dataclass(frozen=True)
class LeaveModel:
    """What an env uses with `leave=fitted`."""

    sessions: int
    """The number of sessions that it was fitted on."""
    first_requests: list[int]
    biases: list[float]
    """The bias of the requests from each of `first_requests` up to the next."""
    slope: float | None
    logged_requests: bool
    """False if the log has no requests, so that its rows were grouped by `ROWS_PER_REQUEST`."""
    held_out: SessionDepths
    """The test rows' sessions, which simulated ones are compared with."""


def fit_leaving(dataset: Dataset, split: Split) -> LeaveModel | None:
    """Return None if the log cannot show when users leave."""
    if not dataset.whole_sessions or dataset.positives_only:
        return None
    requests = _requests(dataset, split)
    lengths = requests.loc[requests["test"] & requests["last"], "number"].add(1)
    depths = lengths.value_counts().sort_index()
    known = requests[~requests["test"]]
    if known["last"].sum() < _MIN_SESSIONS:
        return None
    firsts = torch.tensor(_FIRST_REQUESTS)
    bins = torch.bucketize(torch.tensor(known["number"].to_numpy()), firsts, right=True) - 1
    shares = torch.tensor(known["share"].to_numpy(float))
    left = torch.tensor(known["last"].to_numpy(float))
    # If only requests with a response were logged, the share shows merely how long a list was.
    has_slope = bool((shares == 0).double().mean() >= _MIN_UNANSWERED)
    biases = left.mean().logit(1e-3).repeat(len(firsts)).requires_grad_()
    slope = left.new_zeros(()).requires_grad_()
    centred = shares - shares.mean() if has_slope else torch.zeros_like(shares)

    def loss() -> torch.Tensor:
        logits = biases[bins] + slope * centred
        prior = (biases.diff() / _STEP_STD).square().sum() + slope.square()
        return binary_cross_entropy_with_logits(logits, left, reduction="sum") + prior / 2

    minimise([biases, slope], loss, tolerance=1e-4)
    return LeaveModel(
        sessions=int(known["last"].sum()),
        first_requests=list(_FIRST_REQUESTS),
        biases=(biases - slope * shares.mean()).tolist(),
        slope=slope.item() if has_slope else None,
        logged_requests=dataset.request_keys is not None,
        held_out=SessionDepths(depths.index.tolist(), depths.tolist()),
    )


def _requests(dataset: Dataset, split: Split) -> pd.DataFrame:
    """Return a row for each request: its `number`, `share`, and whether it is `last` or `test`."""
    columns = {
        "user": dataset.rows.users,
        "session": dataset.session_keys,
        "share": dataset.rows.feedback[:, dataset.behaviours.primary_index].float(),
        "test": split.test,
    }
    rows = pd.DataFrame({name: column.numpy() for name, column in columns.items()})
    session = ["user", "session"]
    if dataset.request_keys is None:
        rows["request"] = rows.groupby(session).cumcount() // ROWS_PER_REQUEST
    else:
        rows["request"] = dataset.request_keys.numpy()
    groups = rows.groupby([*session, "request"], sort=False)
    requests = groups.agg(share=("share", "mean"), test=("test", "max"))
    by_session = requests.groupby(session, sort=False)
    return requests.assign(
        number=by_session.cumcount(),
        last=by_session.cumcount(ascending=False) == 0,
        test=by_session["test"].transform("max"),
    )
