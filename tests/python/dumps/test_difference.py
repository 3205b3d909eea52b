"""The difference kernel against float64 and Python's integers, on every back end."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from logitcheck.ops.difference import Difference, difference
from support.model_like import noise

FLOATS = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.int16, torch.int32, torch.int64]
UNSIGNED = [torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64]


def values(shape, dtype, seed):
    tensor = (20 * noise(*shape, seed=seed)).clamp(-100, 100)
    return (tensor.abs().floor() if dtype in UNSIGNED else tensor).to(dtype)


def check(backend, x, y, token_axis=None):
    found = difference(backend(x), backend(y), token_axis)
    x, y = x.double(), y.double()
    for moments, side in (found.x, x), (found.y, y):
        finite = side[side.isfinite()]
        assert moments[:3] == (side.isnan().sum(), side.isposinf().sum(), side.isneginf().sum())
        if len(finite) > 1:
            truth = [finite.mean(), finite.abs().mean(), finite.std(), finite.min(), finite.max()]
            assert moments[3:] == pytest.approx([value.item() for value in truth], rel=1e-11, abs=1e-12)
    both = x.isfinite() & y.isfinite()
    mismatched = ~both & (x != y) & ~(x.isnan() & y.isnan())
    gaps, squares = (x - y).abs().where(both, 0), (x * x + y * y).where(both, 0)
    severity = gaps.where(~mismatched, math.inf)
    counts = found.finite_pairs, found.unequal, found.non_finite_mismatches
    assert counts == (both.sum(), gaps.count_nonzero(), mismatched.sum())
    rel_diff = severity.square().sum() / squares.sum().clamp(min=1e-300)
    assert found.rel_diff == pytest.approx(rel_diff.item(), rel=1e-11)
    assert found.mean_gap == pytest.approx(gaps.sum().item() / max(found.finite_pairs, 1), rel=1e-11)
    assert found.max_gap == severity.max() == severity[found.worst_place]
    if token_axis is not None:
        sums = torch.stack([severity.square(), squares], -1).movedim(token_axis, 0)
        expected = sums.reshape(len(sums), -1, 2).sum(1)
        torch.testing.assert_close(found.token_sums.cpu(), expected, rtol=1e-11, atol=0)


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS + UNSIGNED, ids=str)
def test_every_dtype_on_either_side(backend, dtype):
    x, y = values((3, 531), dtype, 0), values((3, 531), torch.bfloat16, 1)
    check(backend, x, y, 0)
    check(backend, y, x)


@given(st.data())
def test_any_shape_layout_and_non_finite_values(backend, data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 7]), max_size=2))
    shape.insert(data.draw(st.integers(0, len(shape))), data.draw(st.sampled_from([1, 9, 64, 257])))
    sides = []
    for seed in range(2):
        offset = data.draw(st.integers(0, 3))
        flat = values((math.prod(shape) + offset,), data.draw(st.sampled_from(FLOATS)), seed)[offset:]
        for value in data.draw(st.lists(st.sampled_from([math.nan, math.inf, -math.inf]), max_size=2)):
            flat[:: data.draw(st.sampled_from([1, 2, 5, 1000]))] = value
        transposed = flat.view(shape[::-1]).permute(*reversed(range(len(shape))))
        sides.append(transposed if data.draw(st.booleans()) else flat.view(shape))
    check(backend, *sides, data.draw(st.none() | st.integers(0, len(shape) - 1)))


@pytest.mark.large
@pytest.mark.parametrize("shape", [(300, 50257), (1, 36_000_001), (300_000, 3)])
def test_large_tensors(backend, shape):
    pattern = noise(99_991).bfloat16()
    x = pattern.repeat(math.prod(shape) // len(pattern) + 1)[: math.prod(shape)].view(shape)
    y = x.clone()
    y[-1, -1] = 64
    found = difference(backend(x), backend(y), 0)
    assert (found.unequal, found.worst_place) == (1, (shape[0] - 1, shape[1] - 1))
    assert found.token_sums[:, 0].tolist() == [0] * (shape[0] - 1) + [(64 - x[-1, -1].item()) ** 2]
    repeats, rest = divmod(x.numel(), len(pattern))
    total = repeats * pattern.double().abs().sum() + pattern[:rest].double().abs().sum()
    assert found.x.abs_mean == pytest.approx(total.item() / x.numel(), rel=1e-11)


@pytest.mark.parametrize(
    ("x", "y"),
    [
        ((2**63 - 1, torch.int64), (2**63 - 2, torch.int64)),
        ((-(2**63), torch.int64), (1 - 2**63, torch.int64)),
        ((2**64 - 1, torch.uint64), (2**64 - 2, torch.uint64)),
        ((2**63 - 1, torch.int64), (2**63, torch.uint64)),
        ((2**53 + 1, torch.int64), (2**53, torch.float64)),
        ((2**62 + 1, torch.int64), (2**62, torch.bfloat16)),
    ],
)
def test_wide_integers_keep_their_last_bit(backend, x, y):
    x, y = (backend(torch.tensor([value] * 19, dtype=dtype)) for value, dtype in (x, y))
    found = difference(x, y)
    assert (found.unequal, found.max_gap, found.mean_gap, found.rel_diff > 0) == (19, 1, 1, True)
    assert difference(x, x).max_gap == 0


@pytest.mark.parametrize("scale", [2.0**511, 2.0**1020, 2.0**-600, 2.0**-1070])
def test_float64_values_whose_squares_are_out_of_range(backend, scale):
    x = backend(torch.full((20,), scale, dtype=torch.float64))
    found = difference(x, backend(3 * x.cpu()))
    assert (found.rel_diff, found.max_gap, found.unequal) == (pytest.approx(0.4), 2 * scale, 20)


def test_a_large_offset_does_not_cancel_the_variance(backend):
    x = noise(1000).double() + 1e9
    assert difference(backend(x), backend(x)).x.std == pytest.approx((x - 1e9).std().item(), rel=1e-12)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_bit_pattern_of_the_narrow_floats(backend, dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    found = difference(backend(x), backend(x.float()))
    assert (found.unequal, found.non_finite_mismatches, found.x.nan) == (0, 0, x.isnan().sum())


def test_the_first_of_equal_gaps_is_the_worst(backend):
    x = torch.zeros(9, 5000)
    y = x.clone()
    y[2, 4500:] = y[8] = 1
    assert difference(backend(x), backend(y), 0).worst_place == (2, 4500)


def test_scalars_and_empty_tensors(backend):
    found = difference(backend(torch.tensor(1.0)), backend(torch.tensor(3.0)))
    assert (found.rel_diff, found.worst_place, found.y.std) == (0.4, (), 0)
    assert difference(backend(noise(0, 4)), backend(noise(0, 4)), 0) == Difference()


def test_threads_and_addresses_do_not_change_a_bit(device):
    x, y = noise(40, 5001).to(device), noise(40, 5001, seed=1).bfloat16().to(device)
    shifted = torch.cat([y.new_zeros(1), y.flatten()])[1:].view_as(y)
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = difference(x, y)
        torch.set_num_threads(3)
        assert difference(x, shifted) == alone
    finally:
        torch.set_num_threads(before)


def test_bad_arguments(backend):
    x = backend(noise(2, 3))
    with pytest.raises(TypeError, match=r"cannot compare torch\.complex64"):
        difference(x, x.cfloat())
    with pytest.raises(ValueError, match=r"x has shape \[2, 3\], but y \[3, 2\]"):
        difference(x, x.T)
    for y, cause in (x[:1], "x has shape"), (x.T, "contiguous"), (x.cfloat(), "reads bool"):
        with pytest.raises((ValueError, RuntimeError), match=cause):
            torch.ops.logitcheck.difference(x, y, False)


@pytest.mark.parametrize("by_row", [False, True])
def test_the_fake_operator_has_the_real_ones_shapes(device, by_row):
    x = noise(3, 5).to(device)
    checks = ("test_schema", "test_faketensor")
    outcome = torch.library.opcheck(torch.ops.logitcheck.difference, (x, x.half(), by_row), test_utils=checks)
    assert set(outcome.values()) == {"SUCCESS"}


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    x = torch.ones(2**15 + 1, 2**16, dtype=torch.bfloat16, device="cuda")
    y = x.clone()
    y[-1, -3] = 3
    found = difference(x, y, 0)
    assert (found.finite_pairs, found.unequal, found.worst_place) == (x.numel(), 1, (2**15, 2**16 - 3))
    assert found.token_sums[-1, 0] == found.token_sums[:, 0].sum() == 4
