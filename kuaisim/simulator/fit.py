"""From a data set to a simulator."""

import torch

from kuaisim.data.dataset import Dataset
from kuaisim.data.split import split_by_days
from kuaisim.data.world import World
from kuaisim.determinism import generator, one_thread, seeded
from kuaisim.devices import CPU, moved, on
from kuaisim.errors import InputError
from kuaisim.simulator import fidelity
from kuaisim.simulator.catalogue import Catalogue
from kuaisim.simulator.recurrent import RecurrentModel, RecurrentSettings
from kuaisim.simulator.return_fitting import fit_returns
from kuaisim.simulator.simulator import Simulator
from kuaisim.simulator.training import OnEpoch, train
from kuaisim.simulator.truth import TruthModel


@one_thread()
def fit(
    dataset: Dataset,
    seed: int = 0,
    on_epoch: OnEpoch = lambda epoch, loss: None,
    device: torch.device = CPU,
) -> Simulator:
    """Fit the default models. The return model alone sees the test days, and only their dates.

    The response model is trained on `device`, and all else on the CPU.
    """
    split = split_by_days(dataset)
    training = dataset.select(split.train)
    _check_learnable(training)
    catalogue = Catalogue.from_training(training)
    known, valid = dataset.select(~split.test), split.valid[~split.test]
    with seeded(seed, "fit", device=device):
        model = RecurrentModel(catalogue, RecurrentSettings()).to(device)
        with on(device):
            epoch = train(model, moved(known, device), valid.to(device), on_epoch)
    model.to(CPU).eval()
    returns, return_report = fit_returns(dataset, catalogue, seed)
    report = {
        "seed": seed,
        "rows": split.sizes(),
        "days": {part: dataset.select(mask).date_range() for part, mask in vars(split).items()},
        "epoch": epoch,
        **fidelity.on_test_rows(model, dataset, split, catalogue, generator(seed, "test rows")),
        "drift": fidelity.drift(model, dataset, generator(seed, "drift")),
        "returns": return_report,
    }
    return Simulator.assemble(dataset.name, catalogue, dataset.rows, model, returns, report)


@one_thread()
def true_simulator(dataset: Dataset, world: World) -> Simulator:
    """The simulator that a perfect fit of the responses in `world`'s synthetic log would be."""
    catalogue = Catalogue.from_training(dataset.select(split_by_days(dataset).train))
    model = TruthModel.of(world, catalogue)
    returns, _ = fit_returns(dataset, catalogue, seed=0)
    return Simulator.assemble(dataset.name, catalogue, dataset.rows, model, returns, {})


def _check_learnable(training: Dataset) -> None:
    values = training.rows.feedback[:, training.behaviours.primary_index].unique()
    if len(values) < 2:
        raise InputError(
            f"{training.behaviours.primary} is {int(values)} in every training row of "
            f"{training.name}, so there is nothing to learn. Give a log of all items shown, "
            "with and without a response."
        )
