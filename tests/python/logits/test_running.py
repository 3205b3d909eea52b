"""RunningComparison, against compare on the same rows and against float64."""

import json
import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import logitcheck as lc
from support import truth


@pytest.fixture
def steps():
    expected = truth.model_like(5, 2, 20, 3000)
    return expected.bfloat16(), expected


def run(actual, expected, masks=None, form=lambda x: x, **options):
    running = lc.RunningComparison(**options)
    for index in range(len(actual)):
        running.add(form(actual[index]), expected[index], mask=None if masks is None else masks[index])
    return running.result()


@pytest.mark.parametrize("form", [lambda x: x, lambda x: list(x.split(1100, -1))], ids=["whole", "shards"])
def test_it_measures_what_compare_does(device, steps, form):
    masks = (torch.arange(200) % 3 != 0).reshape(5, 2, 20)
    result = run(*(each.to(device) for each in (*steps, masks)), form, logprob_rtol=1e-3, profile="bfloat16")
    whole = lc.compare(*steps, mask=masks, logprob_rtol=1e-3, profile="bfloat16")
    kl = truth.kl_divergence(*steps[::-1])[masks]
    assert isinstance(result, lc.Result)
    assert (result.passed, result.steps, result.tokens) == (True, 5, len(kl))
    assert result.statistics["mean_kl"] == pytest.approx(float(kl.mean()), rel=1e-4)
    assert result.top1_agreement == pytest.approx(whole.top1_agreement)
    assert [(g.name, g.value, g.limit) for g in result.gates] == [
        (g.name, pytest.approx(g.value, rel=1e-3), g.limit) for g in whole.gates
    ]
    for name in ("median_kl", "p99_kl"):
        assert 0.9999 <= result.statistics[name] / getattr(whole, name) <= 17 / 16
    assert json.loads(json.dumps(result.to_dict()))["tokens"] == len(kl)


@pytest.mark.parametrize(
    ("value", "gate"), [(40, "max_kl"), (math.nan, "non_finite_rows"), (-math.inf, "infinite_kl_rows")]
)
def test_one_bad_row_of_an_early_step_fails_and_is_named(steps, value, gate):
    actual, expected = steps
    actual[1, 1, 3, 77] = value
    result = run(actual, expected)
    assert gate in [failure.name for failure in result.failures]
    assert "step 1, row 23" in str(result)
    masks = torch.ones(5, 2, 20)
    masks[1, 1, 3] = 0
    assert run(actual, expected, masks)


def test_it_cannot_pass_on_nothing(steps):
    actual, expected = steps
    with pytest.raises(ValueError, match="nothing to compare"):
        run(actual, expected, torch.zeros(5, 2, 20))
    assert not run(actual, expected, mean_kl=math.inf)
    assert not run(actual * math.nan, expected)
    assert not run(actual.float(), expected), "float32 sides get the float32 profile"
    assert "never written" in run(actual * 0, expected * 0).unseen[0]
    with pytest.raises(ValueError, match=r"mask must be a tensor of shape \[2, 20\]"):
        run(actual, expected, torch.ones(5, 40))


def test_reset_and_the_limits_of_a_baseline(steps):
    actual, expected = steps
    limits = lc.compare(actual, expected, baseline=(expected + 0.01).bfloat16()).limits
    running = lc.RunningComparison(limits=limits)
    with torch.inference_mode():
        running.add(actual[0] * 1.05, expected[0])
    assert not running.result()
    running.reset()
    running.add(actual[0].requires_grad_(), expected[0])
    assert running.result().passed
    assert running.result().steps == 1


@pytest.mark.parametrize("form", [lambda x: x, lambda x: list(x.split(1100, -1))], ids=["whole", "shards"])
def test_adding_reads_no_value(steps, form):
    """A meta tensor has none to read, and the mode sees any tensor that comes from the host."""

    class OnlyMeta(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            assert all(each.is_meta or each.ndim == 0 for each in arguments if isinstance(each, torch.Tensor))
            return operator(*arguments, **(options or {}))

    running, (actual, expected) = lc.RunningComparison(), (each.to("meta") for each in steps)
    with OnlyMeta():
        running.add(form(actual), expected, mask=expected[..., 0] > 0)


@pytest.mark.gpu
def test_a_captured_step_counts_at_every_replay(steps):
    actual, expected = (each.cuda() for each in steps)
    running, static, graph = (
        lc.RunningComparison(),
        [actual[0].clone(), expected[0].clone()],
        torch.cuda.CUDAGraph(),
    )
    running.add(*static)
    running.reset()
    with torch.cuda.graph(graph):
        running.add(*static)
    for step in zip(actual, expected, strict=True):
        torch._foreach_copy_(static, step)
        graph.replay()
    assert running.result().statistics == run(actual, expected).statistics
