import math

import pytest
import torch

from logitcheck.replay.matching import RADIUS, Matcher, row_errors, signature


def matcher_of(tensors):
    matcher = Matcher()
    for index, tensor in enumerate(tensors):
        matcher.add(tensor.shape, signature(tensor), index)
    return matcher


def test_a_rounded_tensor_finds_its_original_among_close_ones():
    torch.manual_seed(0)
    stream = (torch.randn(37, 200) + 0.03 * torch.randn(12, 37, 200).cumsum(0)).unbind()
    matcher = matcher_of(stream)
    for index, tensor in enumerate(stream):
        found, distance = matcher.nearest(tensor.shape, signature(tensor.bfloat16()))
        assert (found, distance < 4e-3) == (index, True)


def test_a_few_wrong_rows_still_match_and_other_values_do_not():
    torch.manual_seed(0)
    recorded = torch.randn(40, 64)
    matcher, damaged = matcher_of([recorded]), recorded.clone()
    damaged[30:] = math.nan
    assert matcher.nearest(recorded.shape, signature(damaged)) == (0, 0)
    for other in (torch.randn(40, 64), torch.full((40, 64), math.nan), torch.zeros(40, 64)):
        assert matcher.nearest(recorded.shape, signature(other))[1] > RADIUS
    assert matcher.nearest((40, 65), signature(recorded)) == (None, math.inf)


def test_of_equal_tensors_the_first_allowed_one_is_found():
    tensor = torch.arange(6.0).view(2, 3)
    matcher = matcher_of([tensor] * 3)
    assert matcher.nearest(tensor.shape, signature(tensor))[0] == 0
    assert matcher.nearest(tensor.shape, signature(tensor), among=lambda index: index > 0)[0] == 1


def test_row_errors_are_relative_and_infinite_at_nan():
    torch.manual_seed(0)
    expected = torch.randn(3, 4096, dtype=torch.float64)
    actual = expected * torch.tensor([[1], [1.001], [1]], dtype=torch.float64)
    actual[2, 7] = math.nan
    assert row_errors(actual, expected).tolist() == pytest.approx([0, 1e-3, math.inf], rel=2e-3)
