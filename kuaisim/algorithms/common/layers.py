"""The layers that the encoders and the algorithms share."""

from itertools import pairwise

from torch import nn


def mlp(*widths: int) -> nn.Sequential:
    """Stack linear layers, with LayerNorm and ReLU between them and nothing after the last.

    Args:
        *widths: The widths of the input, of each hidden layer and of the output.

    Returns:
        The layers, as a `torch.nn.Sequential`.

    Example:
        ```python
        from kuaisim.extend import STATE, mlp

        assert mlp(STATE, 128, 1)(torch.zeros(4, STATE)).shape == (4, 1)
        ```
    """
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-2])


def transformer(width: int) -> nn.TransformerEncoder:
    """Build 2 layers with 4 heads each, for (B, length, width) tokens."""
    layer = nn.TransformerEncoderLayer(width, 4, 2 * width, 0, batch_first=True, norm_first=True)
    return nn.TransformerEncoder(layer, 2, nn.LayerNorm(width), enable_nested_tensor=False)
