"""GSPO (Zheng et al., 2025) in place of GRPO's loss: it clips whole slates, and not their items.

kuaisim run examples/gspo.yaml simulator=sims/kuairand
"""

import torch

from kuaisim.extend import GRPO, GRPOSettings


class GSPOSettings(GRPOSettings):
    epochs: int = 2  # Every ratio is 1 in a batch's first step, so only a second one can clip.
    clip: float = 0.05


class GSPO(GRPO):
    settings_type = GSPOSettings

    def loss(self, log_probs, old_log_probs, reference_log_probs, advantages):
        """Each argument is (R, K), for R slates of K items."""
        of_slates = (log_probs - old_log_probs).mean(1, keepdim=True).exp()
        # This has the slate's value and the item's gradient, so each item keeps its own advantage.
        ratios = of_slates.detach() * (log_probs - log_probs.detach()).exp()
        clipped = ratios.clamp(1 - self.settings.clip, 1 + self.settings.clip)
        return -torch.minimum(ratios * advantages, clipped * advantages).mean()
