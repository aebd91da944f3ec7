import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kuaisim import InputError
from kuaisim.core.seeding import generator
from kuaisim.ranking.semantic_ids import PrefixTree, residual_codes
from kuaisim.simulator.observation import PADDING


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 4), st.integers(2, 4), st.floats(0, 1), st.integers(1, 300))
def test_no_two_items_share_an_id_even_if_their_vectors_are_equal(levels, size, fill, distinct):
    n_items = max(1, round(size**levels * fill))
    vectors = torch.randn(distinct, 3, generator=generator(0))[torch.arange(n_items) % distinct]
    is_late = torch.rand(n_items, generator=generator(1)) < distinct % 3 / 2
    codes = residual_codes(vectors, levels, size, is_late=is_late)
    assert codes.unique(dim=0).shape == (n_items, levels)
    assert 0 <= codes.min() <= codes.max() < size


def test_the_levels_find_a_planted_hierarchy():
    planted = torch.cartesian_prod(*[torch.arange(4)] * 3)
    vectors = (torch.eye(4)[planted] * torch.tensor([100, 10, 1])[:, None]).flatten(1)
    codes = residual_codes(vectors, 3, 4)
    for found, known in zip(codes.T, planted.T, strict=True):
        assert torch.equal(found[:, None] == found, known[:, None] == known)


def test_only_the_seed_changes_the_codes():
    vectors = torch.randn(200, 8, generator=generator(0))
    assert torch.equal(residual_codes(vectors), residual_codes(vectors))
    assert not torch.equal(residual_codes(vectors), residual_codes(vectors, seed=1))


def test_a_codebook_that_is_too_small_is_refused():
    with pytest.raises(InputError, match="codebook_size of at least 4"):
        residual_codes(torch.zeros(10, 2), 2, 3)


def test_the_tree_leads_to_exactly_the_items_that_are_not_excluded():
    rng = generator(0)
    codes = residual_codes(torch.randn(40, 4, generator=rng))
    tree, excluded = PrefixTree(codes), torch.randint(PADDING, 40, (5, 60), generator=rng)
    nodes = torch.zeros(5, 40, dtype=torch.int64)  # Beam i writes item i.
    for level, column in enumerate(codes.T):
        allowed = tree.allowed(level, nodes, excluded)
        for user, skipped in enumerate(excluded.tolist()):
            left = codes[[item for item in range(40) if item not in skipped]]
            for item in range(40):
                expected = left[(left[:, :level] == codes[item, :level]).all(1), level].unique()
                assert torch.equal(allowed[user, item].nonzero()[:, 0], expected)
        nodes = tree.descend(level, nodes, column.expand(5, -1))
    assert torch.equal(nodes, torch.arange(40).expand(5, -1))
