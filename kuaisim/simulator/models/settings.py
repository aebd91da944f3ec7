"""The settings that all fitted models have, and the types of their values."""

from typing import Annotated

from pydantic import Field

from kuaisim.core.settings import Settings

Width = Annotated[int, Field(ge=1, le=1024)]
Std = Annotated[float, Field(gt=0)]
"""The standard deviation of a Gaussian prior."""
Epochs = Annotated[int, Field(ge=1, le=1000)]
Rate = Annotated[float, Field(gt=0, le=1)]
Decay = Annotated[float, Field(ge=0, le=100)]
Dropout = Annotated[float, Field(ge=0, lt=1)]


class FittedSettings(Settings):
    """The settings of a fit. Each built-in model's subclass has defaults that were tuned for it.

    Example:
        ```python
        from kuaisim.extend import FittedSettings


        class Settings(FittedSettings):
            user_std: float = 0.4


        print(Settings(epochs=3))
        ```
    """

    width: Width = 32
    """D, the width of an item's vector."""
    hidden: Width = 64
    """The width of a profile's embedding, and of hidden layers."""
    own_spread: Std = 0.18
    """The prior standard deviation of an item's id embedding. If it is small, only many rows can
    move an embedding."""
    feature_spread: Std = 0.045
    """The prior standard deviation of the embeddings of item features."""
    epochs: Epochs = 6
    """The number of passes over the training rows."""
    learning_rate: Rate = 0.02
    """The optimizer's learning rate."""
    weight_decay: Decay = 1.0
    """The weight decay of the linear layers."""
