"""The rule that turns fp32 weights into half precision."""

import math

import pytest
import torch

from trainer.rounding import rounded

pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def grid(dtype):
    """Every number of this dtype but the NaNs."""
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    return values[~values.isnan()]


def test_values_on_the_grid_stay_bit_for_bit(dtype):
    for start in (0, 12345, 2**31 - 99, 2**40):
        assert torch.equal(rounded(grid(dtype).float(), dtype, start).view(torch.int16), grid(dtype).view(torch.int16))


def test_other_values_go_to_a_neighbour(dtype):
    points = grid(dtype).double().unique()[1:-1]
    shares = torch.rand(len(points) - 1, generator=torch.manual_seed(0), dtype=torch.float64)
    found = rounded(points[:-1].lerp(points[1:], shares).float(), dtype)
    assert ((found == points[:-1]) | (found == points[1:])).all()


def test_nan_and_overflow_are_those_of_a_plain_cast(dtype):
    nans = torch.tensor([0x7FFFFFFF, -1, 0x7F800001], dtype=torch.int32).view(torch.float32)
    assert rounded(nans.repeat(1000), dtype).isnan().all()
    largest = torch.finfo(dtype).max
    assert (rounded(torch.full((10_000,), largest * 1.0002), dtype) == largest).all()
    assert (rounded(torch.full((1000,), -torch.finfo(torch.float32).max), dtype) == -math.inf).all()


@pytest.mark.parametrize("weight", [0.0, 3e-6, -0.02, 1.0])
@pytest.mark.parametrize("share", [0.02, 0.6])
def test_a_small_update_survives_on_average_in_every_row_and_column(dtype, weight, share):
    before = torch.tensor(weight, dtype=dtype)
    step = torch.nextafter(before, torch.tensor(9, dtype=dtype)).double() - before
    master = (before + share * step).float().expand(512, 1024)
    moved = (rounded(master, dtype).double() - before) / step
    assert moved.mean().item() == pytest.approx(share, rel=0.03)
    for dim in (0, 1):  # no wider a spread than that of independent draws
        assert moved.mean(dim).std() < 1.2 * math.sqrt(share * (1 - share) / moved.shape[dim])


@pytest.mark.parametrize("start", [0, 2**30 - 1000, 2**31 - 300_000])
def test_shards_round_as_the_whole_does(dtype, start):
    master = torch.randn(601, 999, generator=torch.manual_seed(0))
    shards = [rounded(master[row : row + 201], dtype, start + row * 999) for row in (0, 201, 402)]
    assert torch.equal(torch.cat(shards), rounded(master, dtype, start))
    assert torch.equal(rounded(master.T, dtype), rounded(master.T.contiguous(), dtype))
