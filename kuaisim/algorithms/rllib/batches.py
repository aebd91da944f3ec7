"""Converts columns to and from the container that RLlib sends between its parts."""

import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from kuaisim.algorithms.common.batch import Columns


def to_rllib(columns: Columns) -> MultiAgentBatch:
    """The columns become NumPy arrays, which Ray moves without pickling."""
    rows = SampleBatch({name: column.numpy() for name, column in columns.items()})
    return MultiAgentBatch({DEFAULT_MODULE_ID: rows}, env_steps=len(rows))


def from_rllib(batch: MultiAgentBatch) -> Columns:
    """The columns are copied, since arrays in Ray's object store are read-only."""
    rows = batch.policy_batches[DEFAULT_MODULE_ID]
    return {name: torch.tensor(column) for name, column in rows.items()}
