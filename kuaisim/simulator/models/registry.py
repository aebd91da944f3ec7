"""The response models, by name."""

from kuaisim.simulator.models.base import FittedModel
from kuaisim.simulator.models.ground_truth import GroundTruthModel
from kuaisim.simulator.models.label_matrix import LabelMatrixModel
from kuaisim.simulator.models.recogym import RecoGymModel
from kuaisim.simulator.models.recsim import RecSimModel
from kuaisim.simulator.models.recurrent import RecurrentModel
from kuaisim.simulator.models.rl4rs import RL4RSModel
from kuaisim.simulator.models.transformer import TransformerModel
from kuaisim.simulator.models.virtual_taobao import VirtualTaobaoModel
from kuaisim.simulator.response import ResponseModel

FITTED: dict[str, type[FittedModel]] = {
    kind.name: kind
    for kind in (
        RecurrentModel,
        TransformerModel,
        RL4RSModel,
        RecSimModel,
        RecoGymModel,
        VirtualTaobaoModel,
    )
}
"""The models that `fit` can train."""

MODELS: dict[str, type[ResponseModel]] = {
    **FITTED,
    GroundTruthModel.name: GroundTruthModel,
    LabelMatrixModel.name: LabelMatrixModel,
}
"""The models that a stored simulator can name."""
