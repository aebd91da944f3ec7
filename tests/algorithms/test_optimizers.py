"""`FusedAdam` is torch's own Adam in all but what it imports."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from kuaisim.algorithms.common.optimizers import FusedAdam


@given(st.lists(st.integers(1, 9), min_size=3, max_size=6), st.integers(0, 99))
def test_it_gives_the_numbers_and_the_state_of_torchs_adam(sizes, seed):
    generator = torch.Generator().manual_seed(seed)
    ours = [torch.randn(size, generator=generator).requires_grad_() for size in sizes]
    theirs = [parameter.detach().clone().requires_grad_() for parameter in ours]
    optimizers = FusedAdam(ours[:1], 0.1), torch.optim.Adam(theirs[:1], 0.1, fused=True)
    for optimizer, parameters in zip(optimizers, (ours, theirs), strict=True):
        optimizer.add_param_group({"params": parameters[1], "weight_decay": 0.1})
        optimizer.add_param_group({"params": iter(parameters[2:]), "lr": 0.3})
    for _ in range(5):
        for pair in zip(ours, theirs, strict=True):
            is_used = torch.rand((), generator=generator) < 0.7
            gradient = torch.randn(pair[0].shape, generator=generator) if is_used else None
            for parameter in pair:
                parameter.grad = gradient
        for optimizer in optimizers:
            optimizer.step()
    assert all(map(torch.equal, ours, theirs))
    first, second = (optimizer.state_dict() for optimizer in optimizers)
    assert first["param_groups"] == second["param_groups"]
    torch.testing.assert_close(first["state"], second["state"], rtol=0, atol=0)
