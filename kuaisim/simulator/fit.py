"""From a data set to a simulator."""

import torch

from kuaisim.data.dataset import Dataset
from kuaisim.data.prepare import check_learnable
from kuaisim.data.split import split_rows
from kuaisim.data.world import World
from kuaisim.determinism import generator, one_thread, seeded
from kuaisim.devices import CPU, moved, on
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
    """Fit the default models. The return model alone sees the test rows, and only their dates.

    The response model is trained on `device`, and all else on the CPU.
    """
    split = split_rows(dataset)
    training = dataset.select(split.train)
    check_learnable(training, "training row")
    catalogue = Catalogue.from_training(training)
    known, valid = dataset.select(~split.test), split.valid[~split.test]
    with seeded(seed, "fit", device=device):
        model = RecurrentModel(catalogue, RecurrentSettings()).to(device)
        with on(device):
            epoch = train(model, moved(known, device), valid.to(device), on_epoch)
    model.to(CPU).eval()
    returns, return_report = (
        fit_returns(dataset, catalogue, seed) if dataset.timed else (None, None)
    )
    report = {
        "seed": seed,
        "split": dataset.split,
        "rows": split.sizes(),
        "days": {part: dataset.select(mask).date_range() for part, mask in vars(split).items()},
        "epoch": epoch,
        **fidelity.on_test_rows(model, dataset, split, catalogue, generator(seed, "test rows")),
        "unbiased": fidelity.on_unbiased_rows(model, dataset),
        "drift": fidelity.drift(model, dataset, generator(seed, "drift")),
        "returns": return_report,
        "notes": dataset.notes,
    }
    return Simulator.assemble(dataset.name, catalogue, dataset.rows, model, returns, report)


@one_thread()
def true_simulator(dataset: Dataset, world: World) -> Simulator:
    """The simulator that a perfect fit of the responses in `world`'s synthetic log would be."""
    catalogue = Catalogue.from_training(dataset.select(split_rows(dataset).train))
    model = TruthModel.of(world, catalogue)
    returns, _ = fit_returns(dataset, catalogue, seed=0)
    return Simulator.assemble(dataset.name, catalogue, dataset.rows, model, returns, {})
