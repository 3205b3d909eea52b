"""Decoding logprobs that are stored as codes above a floor, against float64."""

import math

import pytest
import torch

from logitcheck.ops.native import operators
from logitcheck.ops.quantized import QuantizedLogprobs

WIDTHS = [2, 7, 64, 1003]


def stored(width):
    """Rows with gaps between them, as in a file; their values; and which of those are hidden."""
    codes = torch.randint(-9000, 9000, (3, width + 5), generator=torch.manual_seed(width)).clamp(min=0)
    codes[:, 4], codes[:, 5] = 0, 65535
    steps, floors = torch.tensor([[2.4e-4], [2.3e-4], [1e-5]]), torch.tensor([[-16.5], [-17.0], [-9.0]])
    rows = QuantizedLogprobs(
        codes.to(torch.uint16)[:, 4:-1], steps, floors, torch.tensor([[True], [True], [False]])
    )
    return rows, floors.double() + codes[:, 4:-1] * steps.double(), (codes[:, 4:-1] == 0) & rows.hides


def around_the_floor(rows, width):
    return rows.floors + torch.randn(3, width, generator=torch.manual_seed(1))


def assert_close(found, truth):
    torch.testing.assert_close(found.double(), truth, rtol=0, atol=2e-6)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("one_a_row", [False, True])
def test_a_hidden_logprob_follows_its_guess_up_to_the_floor(width, one_a_row):
    rows, values, is_hidden = stored(width)
    guesses = around_the_floor(rows, 1 if one_a_row else width)
    assert_close(rows.nearest_to(guesses), values.minimum(guesses).where(is_hidden, values))
    assert_close(rows.known(), values.masked_fill(is_hidden, -math.inf))


def test_a_guess_of_nan_stays_on_its_own_side():
    rows, values, _ = stored(64)
    assert_close(rows.nearest_to(torch.full((3, 64), math.nan)), values)


def test_a_spread_tail_makes_the_mass_up_to_one():
    codes = torch.tensor([[0, 60000, 0, 0], [0, 65535, 65535, 0]]).to(torch.uint16)
    rows = QuantizedLogprobs(
        codes, torch.full((2, 1), 1e-5), torch.full((2, 1), -1.0), torch.ones(2, 1, dtype=torch.bool)
    )
    short, overfull = rows.with_tail_spread().double().exp()
    share = (1 - math.exp(-0.4)) / 3
    assert short.tolist() == pytest.approx([share, math.exp(-0.4), share, share], rel=1e-5)
    assert 0 < overfull[0] < 1e-29


@pytest.mark.parametrize("width", WIDTHS)
def test_only_what_both_would_hide_is_copied(width):
    rows, _, is_hidden = stored(width)
    values = around_the_floor(rows, width)
    values[0, 0], values[1, 0] = math.nan, rows.floors[1, 0]
    truth = (values - 5).where(is_hidden & (values <= rows.floors), values)
    torch.testing.assert_close(rows.copy_unseen(values, values - 5), truth, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "guesses", [torch.zeros(3, 6), torch.zeros(2, 7), torch.zeros(7, 3).T, torch.zeros(3, 7).bfloat16()]
)
def test_guesses_that_do_not_fit_are_refused(guesses):
    with pytest.raises((ValueError, RuntimeError), match="guesses"):
        stored(7)[0].nearest_to(guesses)


@pytest.mark.parametrize(("name", "inputs"), [("decode_quantized", 1), ("copy_unseen", 2)])
def test_opcheck(name, inputs):
    rows = stored(7)[0]
    arguments = (*rows, *(around_the_floor(rows, 7) for _ in range(inputs)))
    assert set(torch.library.opcheck(getattr(operators, name).default, arguments).values()) == {"SUCCESS"}
