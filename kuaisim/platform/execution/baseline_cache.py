"""The scores of the built-in baselines, which every experiment on a simulator needs."""

import io
import json
import platform
from collections.abc import Callable
from warnings import warn

import numpy as np
import pandas as pd
import torch

from kuaisim.core.errors import ResultWarning
from kuaisim.core.native.library import path_name
from kuaisim.core.plugins.loading import is_plugin
from kuaisim.evaluation.evaluate import Evaluation
from kuaisim.platform.execution.trial_spec import TrialSpec, revisions_of
from kuaisim.platform.storage.cache import CacheEntry
from kuaisim.platform.storage.provenance import code_version, is_edited_since_import
from kuaisim.policies.resolve import is_built_in
from kuaisim.simulator.simulator import Simulator


def can_keep(policy: str, spec: TrialSpec, simulator: Simulator) -> bool:
    """Return whether only the code that `code_version` names takes part.

    The user's code may read anything, so a score that it had a part in is never kept.
    """
    is_learners = [key == "algorithm" or key.startswith("settings.") for key in spec.plugin_sources]
    is_ours = is_built_in(policy) and all(is_learners) and not is_plugin(simulator.model_name)
    return is_ours and not is_edited_since_import()


def cached(
    baseline: str, spec: TrialSpec, evaluate: Callable[[], Evaluation], rerun: bool
) -> Evaluation:
    """Return the baseline's evaluation under the trial's conditions, and keep it if it is new."""
    entry = CacheEntry("baselines", _key(baseline, spec))
    content = None if rerun else entry.read()
    if content is None:
        found = evaluate()
        about = {name: value for name, value in vars(found).items() if name != "per_user"}
        entry.write(json.dumps(about).encode() + b"\n" + found.per_user.to_parquet())
        return found
    text, _, table = content.partition(b"\n")
    found = Evaluation(per_user=pd.read_parquet(io.BytesIO(table)), **json.loads(text))
    for note in found.notes:  # `evaluate` would have warned of these.
        warn(note, ResultWarning, stacklevel=2)
    return found


def _key(baseline: str, spec: TrialSpec) -> object:
    """Any edit to kuaisim gives another key. So does another kind of CPU, which may round apart."""
    return {
        "baseline": baseline,
        "simulator": spec.simulator_checksum,
        "scored_in": spec.scored_in,
        "task": spec.task,
        "env": spec.identity["env"],
        "evaluation": spec.evaluation_options,
        "revisions": revisions_of(baseline, spec.task),
        "code": [code_version(), torch.__version__, np.__version__, pd.__version__],
        "cpu": [platform.machine(), torch.backends.cpu.get_cpu_capability(), path_name()],
        "precision": [str(torch.get_default_dtype()), torch.is_autocast_enabled("cpu")],
    }
