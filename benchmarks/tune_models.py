"""Search each response model's settings on the validation rows, with the same number of trials.

    python benchmarks/tune_models.py DATA [MODEL...]

Prints a JSON line for each trial, the first being the present defaults. No test row is seen.
"""

import json
import sys
import time

import optuna
import torch

from kuaisim.data.dataset import split_rows
from kuaisim.simulator.fit import FitConfig, FitSettings, catalogue_of, fit_responses
from kuaisim.simulator.models.registry import FITTED

TRIALS = 16
SEED = 100
CHOICES = {
    "width": [4, 8, 16, 32],
    "epochs": [4, 6, 10],
    "dropout": [0.0, 0.1, 0.25, 0.4],
    "tokens": [16, 32, 48],
    "interests": [16, 32, 48],
}
LOG_RANGES = {
    "learning_rate": (1e-3, 5e-2),
    "weight_decay": (0.01, 3.0),
    "own_spread": (0.02, 0.3),
    "feature_spread": (0.03, 0.3),
    "user_spread": (0.2, 1.5),
    "imitation_rate": (1e-5, 1e-3),
}


def main(data: str, *models: str) -> None:
    torch.set_num_threads(1)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    dataset = FitSettings().dataset(data)
    split = split_rows(dataset)
    catalogue = catalogue_of(dataset, split)
    for name in models or [name for name in FITTED if name != "posterior"]:  # It has no tuning.
        defaults = FITTED[name].settings_type().model_dump()
        sampler = optuna.samplers.TPESampler(n_startup_trials=6, seed=SEED)
        study = optuna.create_study(sampler=sampler)
        study.enqueue_trial(defaults)
        for _ in range(TRIALS):
            trial = study.ask()
            began = time.process_time()
            for key in defaults:
                if key in CHOICES:
                    trial.suggest_categorical(key, CHOICES[key])
                elif key in LOG_RANGES:
                    trial.suggest_float(key, *LOG_RANGES[key], log=True)
            recipe = FitConfig(model=name, settings=trial.params, seed=SEED)
            fit = fit_responses(dataset, split, catalogue, None, recipe)
            found = fit.validation
            study.tell(trial, found.loss)
            line = {
                "model": name,
                "loss": found.loss,
                "auc": found.auc[dataset.behaviours.primary],
            }
            line |= {"epoch": fit.epoch, "seconds": time.process_time() - began, **trial.params}
            print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
