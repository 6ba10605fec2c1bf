"""How a GPU would copy a permuted tensor. The planner is a pure function, so this needs no GPU."""

import math
import random

import pytest
import torch

import torch_mmops  # noqa: F401  (registers the ops)


def plan(shape, dims, element_bytes, address=0):
    x = torch.empty(shape, device="meta").permute(dims)
    return torch.ops.mmops._plan_copy(x.shape, x.stride(), element_bytes, address)


def test_axes_merge():
    assert plan([3, 5, 7, 64], [0, 1, 2, 3], 2) == {"axes": 0, "row_bytes": 13440, "width": 16}
    assert plan([3, 1, 5, 7, 9, 11], [3, 4, 5, 0, 1, 2], 4)["axes"] == 2


@pytest.mark.parametrize(
    ("row", "address", "width"), [(16, 0, 16), (16, 8, 8), (16, 2, 2), (14, 0, 4), (7, 0, 2)]
)
def test_elements_widen_as_far_as_alignment_allows(row, address, width):
    assert plan([100, 100, row], [1, 0, 2], 2, address)["width"] == width


def test_long_rows_are_copied_directly():
    assert "tiles" not in plan([100, 100, 4096], [1, 0, 2], 2)
    assert "tiles" not in plan([100, 100, 40_001], [1, 0, 2], 1)
    assert "tiles" in plan([100, 100, 16], [1, 0, 2], 2)


def test_rows_past_32_bit_arithmetic_are_copied_in_tiles():
    assert "tiles" in plan([2**12, 2**12, 2**12], [1, 0, 2], 1)


def test_rows_along_more_than_eight_axes_are_copied_in_tiles():
    for axes in 8, 9:
        facts = plan([3] * axes + [4096], [*range(axes)[::-1], axes], 2)
        assert facts["axes"] == axes and ("tiles" in facts) == (axes > 8)


def test_a_matrix_gets_square_tiles():
    facts = plan([4096, 4096], [1, 0], 4)
    assert facts["source_runs"] == facts["target_runs"] == 64
    assert facts["source_run_bytes"] == facts["target_run_bytes"] == 256


def test_odd_sizes_stage_a_halo():
    """So that each tile writes whole sectors: up to 30 more bytes of every target run."""
    for rows, halo in (8192, 0), (8191, 15):
        facts = plan([rows, 8192], [1, 0], 2)
        assert facts["source_runs"] == facts["target_run_bytes"] // 2 + halo


def test_ragged_writes_get_a_larger_tile():
    facts = plan([296, 37, 9, 3, 2, 167], [5, 0, 3, 2, 4, 1], 1, address=1)
    assert facts["staged_bytes"] > 24 << 10 and facts["target_run_bytes"] > 100


def test_every_tile_fits_shared_memory_and_has_long_runs():
    rng = random.Random(0)
    for _ in range(2000):
        rank, element_bytes = rng.randint(2, 12), rng.choice([1, 2, 4, 8, 16])
        shape = [max(round(2 ** rng.uniform(0, 52 / rank)), 2) for _ in range(rank)]
        if not 2**20 <= math.prod(shape) <= 2**36:
            continue
        facts = plan(shape, rng.sample(range(rank), rank), element_bytes, rng.randrange(4) * element_bytes)
        if "tiles" not in facts:
            continue
        tables = 16 * (facts["source_runs"] + facts["target_runs"]) + 2 * facts["target_run_bytes"]
        assert facts["staged_bytes"] + tables <= 48 * 1024
        assert min(facts["source_run_bytes"], facts["target_run_bytes"]) >= 32
        covered = facts["tiles"] * facts["target_runs"] * facts["target_run_bytes"]
        assert 1 <= covered / (math.prod(shape) * element_bytes) <= 3
