import math

import pytest
import torch

import logitcheck as lc
from support.model_like import model_like, noisy

LOGITS = model_like(6, 40, 64)
SAMPLED = torch.multinomial(LOGITS.softmax(-1).flatten(0, 1), 1, generator=torch.Generator().manual_seed(0))
ROLLOUT = LOGITS.log_softmax(-1).gather(-1, SAMPLED.view(6, 40, 1))[..., 0]
MASK = torch.arange(40) < torch.tensor([[40], [3], [0], [17], [39], [1]])


def watched(*batch):
    monitor = lc.MismatchMonitor()
    monitor.update(*batch)
    return monitor


def test_the_metrics_follow_their_formulas(device):
    trainer = noisy(ROLLOUT, 0.2)
    metrics = watched(trainer.to(device), ROLLOUT.to(device), MASK.long().to(device)).compute()

    t, r = trainer.double(), ROLLOUT.double()
    d, probs = (t - r)[MASK], (t.exp() - r.exp()).abs()[MASK]
    sequences = [row[live] for row, live in zip(t - r, MASK, strict=True) if live.any()]

    def k3(x):
        return x.exp() - 1 - x

    truth = {
        "token_count": 100,
        "sequence_count": 5,
        "non_finite_count": 0,
        "kl": -d.mean(),
        "k3_kl": k3(d).mean(),
        "chi2_token": (2 * d).exp().mean() - 1,
        "rollout_probs_diff_mean": probs.mean(),
        "rollout_probs_diff_max": probs.max(),
        "rollout_is_eff_sample_size": d.exp().mean() ** 2 / (2 * d).exp().mean(),
        "token_mult_prob_error": d.abs().exp().mean(),
        "gen_kl_error": k3(d).mean(),
        "policy_kl_error": k3(-d).mean(),
        "logprob_abs_diff_mean": d.abs().mean(),
        "logprob_abs_diff_max": d.abs().max(),
        "train_rollout_logprob_abs_diff": sum(s.abs().mean() for s in sequences) / 5,
        "sequence_kl": sum(-s.mean() for s in sequences) / 5,
        "sequence_k3_kl": sum(k3(s).mean() for s in sequences) / 5,
    }
    assert metrics == pytest.approx({name: float(value) for name, value in truth.items()}, rel=1e-10)
    assert {type(value) for value in metrics.values()} == {float}


def test_micro_batches_add_up_to_the_batch():
    trainer, monitor = noisy(ROLLOUT, 0.2).requires_grad_(), lc.MismatchMonitor()
    with torch.inference_mode():
        monitor.update(trainer[0], ROLLOUT[0])
    for rows in (slice(1, 2), slice(2, 3), slice(3, 3), slice(3, 6)):
        monitor.update(trainer[rows], ROLLOUT[rows], MASK[rows])
    assert monitor.compute() == pytest.approx(watched(trainer, ROLLOUT, MASK).compute(), rel=1e-13)


@pytest.mark.parametrize("log_ratio", [1e-5, -1e-5])
def test_k3_of_a_tiny_ratio_is_exact_and_positive(log_ratio):
    metrics = watched(torch.tensor([log_ratio - 2e-5]), torch.tensor([-2e-5])).compute()
    assert metrics["k3_kl"] == pytest.approx(5e-11, rel=1e-4, abs=0)


def test_nan_under_the_mask_is_ignored():
    metrics = watched(
        torch.tensor([-0.9, math.nan]), torch.tensor([-1.0, -1]), torch.tensor([1, 0])
    ).compute()
    assert metrics["k3_kl"] == pytest.approx(0.00517092, rel=1e-5)
    assert (metrics["token_count"], metrics["non_finite_count"]) == (1, 0)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("broken", [1, 40])
def test_a_live_non_finite_logprob_is_counted_and_fails(value, broken):
    logprobs = ROLLOUT[0].clone()
    logprobs[:broken] = value
    monitor = watched(logprobs, logprobs)
    assert monitor.compute()["non_finite_count"] == broken
    with pytest.raises(AssertionError, match="NaN or infinite"):
        monitor.check(k3_kl=1)


def test_an_overflowing_ratio_fails():
    with pytest.raises(AssertionError, match="rollout_is_eff_sample_size is nan"):
        watched(torch.zeros(2), torch.tensor([0, -1e9])).check(rollout_is_eff_sample_size=0.3)


def test_no_tokens_cannot_be_checked():
    monitor = watched(ROLLOUT, ROLLOUT)
    monitor.reset()
    monitor.update(ROLLOUT, ROLLOUT, torch.zeros_like(MASK))
    assert monitor.compute()["token_count"] == 0
    assert math.isnan(monitor.compute()["k3_kl"])
    with pytest.raises(ValueError, match="no tokens"):
        monitor.check()


def test_update_never_reads_a_value():
    """Meta tensors have none, so anything that would wait for a GPU raises here."""
    monitor = lc.MismatchMonitor()
    for _ in range(2):
        monitor.update(ROLLOUT.to("meta"), ROLLOUT.to("meta"), MASK.to("meta"))
    with pytest.raises(NotImplementedError, match="meta"):
        monitor.compute()


def test_limits_bound_the_size_but_the_sample_size_from_below():
    monitor = watched(noisy(ROLLOUT, 0.01) + 0.002, ROLLOUT)
    assert monitor.check() == monitor.check(kl=0.01, rollout_is_eff_sample_size=0.99) == monitor.compute()
    with pytest.raises(AssertionError, match="kl is -"):
        monitor.check(kl=1e-4)
    with pytest.raises(AssertionError, match="least allowed"):
        monitor.check(rollout_is_eff_sample_size=1)


@pytest.mark.parametrize(
    ("trainer", "words"),
    [
        (ROLLOUT.roll(1, 1), r"\(shift\).* 1 position late"),
        (ROLLOUT.roll(-2, 1), r"\(shift\).* 2 positions early"),
        (ROLLOUT + math.log(0.9), r"\(one-sided bias\): the rollout's"),
        (ROLLOUT * 0.8, r"\(one-sided bias\): the trainer's"),
        (noisy(ROLLOUT, 0.5), "neither a shift nor"),
        (ROLLOUT.roll(1, 0), "neither a shift nor"),
    ],
)
def test_a_failure_names_what_it_sees(trainer, words):
    with pytest.raises(AssertionError, match=words):
        watched(noisy(trainer, 0.01, seed=5), ROLLOUT, MASK).check()


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match=r"\[6, 39\].*\[6, 40\]"):
        watched(ROLLOUT, ROLLOUT[:, 1:])
    with pytest.raises(TypeError, match="must hold floats"):
        watched(ROLLOUT.long(), ROLLOUT)
    with pytest.raises(ValueError, match="other than 0 and 1"):
        watched(ROLLOUT, ROLLOUT, MASK.float().log()).compute()
    with pytest.raises(TypeError, match="did you mean 'k3_kl'"):
        watched(ROLLOUT, ROLLOUT).check(k3kl=1)
    with pytest.raises(ValueError, match="0 or more"):
        watched(ROLLOUT, ROLLOUT).check(k3_kl=math.nan)
