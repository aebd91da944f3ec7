"""The response models that a saved simulator can name."""

from kuaisim.simulator.recurrent import RecurrentModel
from kuaisim.simulator.response import ResponseModel
from kuaisim.simulator.truth import TruthModel

MODELS: dict[str, type[ResponseModel]] = {
    RecurrentModel.name: RecurrentModel,
    TruthModel.name: TruthModel,
}
