"""The layers that the encoders and the algorithms share."""

from itertools import pairwise

import torch
from torch import Tensor, nn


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


class AttentionBlock(nn.Module):
    """Causal self-attention with one head, and then a feed-forward layer, as in SASRec.

    Unlike torch's layer, it can compute the last token alone, which halves the time of two blocks.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        # With one head, a projection of the keys would add nothing to that of the queries.
        self.query = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)
        )

    def forward(self, tokens: Tensor, is_present: Tensor, only_last: bool) -> Tensor:
        """Map (B, T, D) tokens to as many, or to (B, 1, D). The (B, T) absent ones are unread."""
        keys, (_, length, width) = self.norm(tokens), tokens.shape
        wanted = slice(length - 1 if only_last else 0, None)
        later = torch.ones(length, length, dtype=torch.bool, device=tokens.device).triu(1)[wanted]
        logits = (self.query(keys[:, wanted]) / width**0.5) @ keys.mT
        weights = logits.masked_fill(later | ~is_present[:, None], -1e4).softmax(2)
        tokens = tokens[:, wanted] + self.value(weights @ keys)
        outputs: Tensor = tokens + self.feed_forward(tokens)
        return outputs
