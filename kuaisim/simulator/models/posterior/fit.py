"""Fitting the posterior in three stages.

The fit takes in the training rows, then the validation rows and then the test rows, and predicts
each part before it learns from it. The last posterior is the one that is saved.
"""

from dataclasses import replace

import torch
from torch import Tensor

from kuaisim.core.devices import CPU, moved, on
from kuaisim.data.dataset import Dataset, Split
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.models.posterior.inference import Inference
from kuaisim.simulator.models.posterior.model import PosteriorSettings
from kuaisim.simulator.models.posterior.results import (
    model_of,
    predictions,
    repeat_model,
    taste_report,
)
from kuaisim.simulator.models.results import OnEpoch, ResponseFit

_LATER_ROWS = 20_000_000


def fit_posterior(
    dataset: Dataset,
    split: Split,
    catalogue: Catalogue,
    settings: PosteriorSettings,
    audiences: Tensor | None,
    on_epoch: OnEpoch,
    device: torch.device = CPU,
) -> ResponseFit:
    """Fit the model on `device`. Call this under `seeded`.

    `audiences` are the exposure model's (N, D) item vectors, if the logging policy personalised.
    """
    logged = dataset.rows.feedback[split.valid]
    split = moved(split, device)
    with on(device), torch.no_grad():
        audiences = moved(audiences, device)
        inference = Inference(moved(dataset, device), split.test, audiences, settings)
        for epoch in inference.learn(split.train, settings.epochs):
            on_epoch(epoch, predictions(inference, split.valid).loss(logged.float()))
        validation = predictions(inference, split.valid).report(logged, dataset.behaviours.names)
        # The later parts start from a good posterior, so a very large log can do with less.
        epochs = min(settings.epochs, max(3, _LATER_ROWS // len(dataset.rows)))
        for _ in inference.learn(~split.test, epochs):
            pass
        # That a row repeats an item which got a response would give that response away.
        for_ranking = predictions(inference, split.test, knows_repeats=False)
        test = replace(for_ranking, scores=predictions(inference, split.test).scores)
        checked = model_of(inference, catalogue)
        for _ in inference.learn(torch.ones_like(split.test), epochs):
            pass
        return ResponseFit(
            model=model_of(inference, catalogue),
            checked_model=checked,
            validation=validation,
            test=test,
            test_for_ranking=for_ranking,
            repeats=repeat_model(inference),
            taste=taste_report(inference),
        )
