"""Seeded draws of shapes, strides, dtypes, masks, shards, transforms and k, against float64."""

from dataclasses import dataclass

import torch
from hypothesis import given
from hypothesis import strategies as st

import logitcheck as lc
from logitcheck.ops import pair_stats
from support import truth

LEADING = st.lists(st.integers(1, 3), max_size=3).map(tuple)
WIDTHS = st.integers(1, 300) | st.sampled_from([2047, 2049, 4096, 8193, 16384, 16385, 25001])
LAYOUTS = [
    lambda x: x,
    lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    lambda x: torch.nn.functional.pad(x, (3, 2), value=torch.nan)[..., 3:-2],
    lambda x: x.movedim(0, -2).contiguous().movedim(-2, 0) if x.ndim > 1 else x,
]


@dataclass
class Case:
    data: torch.Tensor  # a leaf, with padding columns
    exact: torch.Tensor
    logits: lc.Logits
    options: dict

    @property
    def floor(self):
        """Four float32 ulp of the cap, at the lowest temperature drawn."""
        return 1e-6 * (self.options["softcap"] or 0)


def draw_case(draw, backend, values, transform=None):
    padding = draw(st.sampled_from([0, 0, 5]))
    data = torch.nn.functional.pad(values, (0, padding), value=torch.nan).to(
        draw(st.sampled_from(truth.DTYPES))
    )
    data = draw(st.sampled_from(LAYOUTS))(backend(data)).requires_grad_()
    cuts = sorted(draw(st.lists(st.integers(0, data.shape[-1]), max_size=3)))
    options = {**(transform or draw_transform(draw, backend, values)), "vocab_size": values.shape[-1]}
    logits = lc.Logits(list(data.tensor_split(cuts, -1)) if cuts else data, **options)
    return Case(data, truth.leaf(data), logits, options)


def draw_transform(draw, backend, values, softcaps=(None, None, 4.0, 30.0)):
    per_row = backend(0.5 + torch.rand(values.shape[:-1], generator=torch.Generator().manual_seed(0)))
    return {
        "scale": draw(st.sampled_from([1.0, 0.125, 1.3])),
        "softcap": draw(st.sampled_from(softcaps)),
        "temperature": draw(st.sampled_from([1.0, 0.7, per_row])),
    }


def draw_values(draw):
    width, seed = draw(WIDTHS), draw(st.integers(0, 99))
    values = truth.model_like(*draw(LEADING), width, seed=seed) * draw(st.sampled_from([1, 0.01, 8]))
    if draw(st.booleans()):
        values = values.round()
    # The first column is never masked, so that every row has mass.
    start = draw(st.integers(1, width))
    values[..., start : draw(st.integers(start, width))] = draw(st.sampled_from([-torch.inf, -6e4]))
    return values


def weighted_sum(*results):
    """With upstream gradients near 1 for each row, whatever the number of values that it has."""
    total = 0
    for result, count in results:
        weights = torch.linspace(-1, 1.5, result.numel(), device=result.device).view(result.shape) / count
        total = total + (result.nan_to_num(neginf=0) * weights).sum()
    return total


@given(st.data())
def test_token_stats(backend, data):
    values = draw_values(data.draw)
    case, width = draw_case(data.draw, backend, values), values.shape[-1]
    k = data.draw(st.integers(0, min(width, 300)))
    id_count = data.draw(st.sampled_from([(), (), (1,), (6,)]))
    ids = truth.random_ids(width + 1, *values.shape[:-1], *id_count) - 1
    stats = lc.token_stats(case.logits, backend(ids), top_k=k, rank=not id_count)
    expected = truth.token_stats(case.exact, ids, k, **case.options)
    truth.assert_stats(stats, expected, case.floor)
    for each in (stats, expected):
        top = [(each.top_logprobs, k)] if k else []
        weighted_sum((each.logsumexp, 1), (each.entropy, 1), (each.logprob, 3), *top).backward()
    truth.assert_gradient(case.data.grad, case.exact.grad)


@given(st.data())
def test_log_softmax(backend, data):
    values = draw_values(data.draw)
    case = draw_case(data.draw, backend, values)
    result, expected = lc.log_softmax(case.logits), truth.log_softmax(case.exact, **case.options)
    result = torch.cat(result, -1) if isinstance(result, list) else result
    truth.assert_values(result, expected, case.floor)
    for each in (result, expected):
        weighted_sum((each, values.shape[-1])).backward()
    truth.assert_gradient(case.data.grad, case.exact.grad)


@given(st.data())
def test_kl(backend, data):
    values = draw_values(data.draw)
    noise = data.draw(st.sampled_from([0, 1e-5, 1e-2, 2]))
    noisy = values + noise * torch.randn(values.shape, generator=torch.Generator().manual_seed(1))
    transform = draw_transform(data.draw, backend, values, softcaps=[None])
    p, q = (draw_case(data.draw, backend, each, transform) for each in (values, noisy))
    kl, expected = (
        lc.kl_divergence(p.logits, q.logits),
        truth.kl_divergence(p.exact, q.exact, p.options, q.options),
    )
    truth.assert_kl(kl, expected)
    for each in (kl, expected):
        weighted_sum((each, 1)).backward()
    truth.assert_gradient(p.data.grad, p.exact.grad)
    truth.assert_gradient(q.data.grad, q.exact.grad)


@given(st.data())
def test_pair_stats_with_unequal_transforms(backend, data):
    values = draw_values(data.draw).clamp(max=20)
    p, q = (draw_case(data.draw, backend, values) for _ in range(2))
    k = data.draw(st.integers(1, min(values.shape[-1], 40)))
    targets = truth.random_ids(values.shape[-1], *values.shape[:-1])
    both = pair_stats(p.logits, q.logits, backend(targets), top_k=k, rank=True)
    expected = truth.kl_divergence(p.exact, q.exact, p.options, q.options)
    # Rounding each value by e moves the KL by up to e * sqrt(2 KL) + e^2 / 2.
    rounding = 1e-5 + p.floor + q.floor
    truth.assert_kl(both.kl, expected, rounding * (2 * expected.max().item()) ** 0.5 + rounding**2)
    for case, stats, at_other, other in (
        (p, both.p, both.p_at_q_top, both.q),
        (q, both.q, both.q_at_p_top, both.p),
    ):
        truth.assert_stats(stats, truth.token_stats(case.exact, targets, k, **case.options), case.floor)
        logprobs = truth.log_softmax(case.exact, **case.options)
        truth.assert_values(at_other, logprobs.gather(-1, other.top_ids.cpu()), case.floor)
