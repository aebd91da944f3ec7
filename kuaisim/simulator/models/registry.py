"""The response models, by name."""

from kuaisim.core.errors import InputError
from kuaisim.core.plugins.interactive import name_of
from kuaisim.core.plugins.loading import PluginKind, is_plugin
from kuaisim.simulator.models.base import FittedModel, FittedSettings
from kuaisim.simulator.models.choice import ChoiceModel
from kuaisim.simulator.models.known_truth import GroundTruthModel, LabelMatrixModel
from kuaisim.simulator.models.posterior.model import PosteriorModel
from kuaisim.simulator.models.recogym import RecoGymModel
from kuaisim.simulator.models.recsim import RecSimModel
from kuaisim.simulator.models.recurrent import RecurrentModel
from kuaisim.simulator.models.rl4rs import RL4RSModel
from kuaisim.simulator.models.transformer import TransformerModel
from kuaisim.simulator.models.virtual_taobao import VirtualTaobaoModel
from kuaisim.simulator.response import ResponseModel

FITTED: dict[str, type[PosteriorModel | FittedModel]] = {
    kind.name: kind
    for kind in (
        PosteriorModel,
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
    ChoiceModel.name: ChoiceModel,
    GroundTruthModel.name: GroundTruthModel,
    LabelMatrixModel.name: LabelMatrixModel,
}
"""The built-in models that a stored simulator can name."""

_LOOKUP = PluginKind("model", FittedModel, FITTED)


def fitted_model(name: str) -> type[PosteriorModel | FittedModel]:
    """Find a built-in model that can be fitted, or a plug-in."""
    kind: type[PosteriorModel | FittedModel] = _LOOKUP.class_of(name)
    if is_plugin(name) and not issubclass(kind.settings_type, FittedSettings):
        raise InputError(f"{name} must set settings_type to FittedSettings or a subclass of it.")
    return kind


def stored_model(name: str) -> type[ResponseModel]:
    """Find the model that a stored simulator names, which need not be one that can be fitted."""
    if is_plugin(name):
        return fitted_model(name)
    if name not in MODELS:
        raise InputError(f"unknown response model {name!r}. Upgrade kuaisim.")
    return MODELS[name]


def model_name(kind: type[ResponseModel]) -> str:
    """Return the name under which a simulator stores its model."""
    return kind.name if kind in MODELS.values() else name_of(kind)
