import math
import pickle
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax.numpy as jnp
import pytest
import torch

import logitcheck as lc
from support.model_like import kinds, model_like, noise, noisy, top_k, top_p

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
        **dict.fromkeys(
            ("outside_support_count", "outside_support_share", "sentinel_count", "sentinel_share"), 0
        ),
        "kl": -d.mean(),
        "k3_kl": k3(d).mean(),
        "weight_bias": d.exp().mean() - 1,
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
        watched(torch.zeros(2), torch.tensor([0, -800.0])).check(rollout_is_eff_sample_size=0.3)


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


def sampled(rollout_logits, trainer_logits, greedy=False):
    """A monitor that has seen the trainer's and the rollout's logprobs of tokens that the rollout drew."""
    probs = rollout_logits.softmax(-1).flatten(0, 1)
    tokens = (
        probs.argmax(-1)
        if greedy
        else torch.multinomial(probs, 1, generator=torch.Generator().manual_seed(0))
    )
    return watched(*(lc.logprobs(x, tokens.view(x.shape[:2])) for x in (trainer_logits, rollout_logits)))


BATCH = model_like(48, 256, 200)
GROWING = BATCH + torch.linspace(0, 1.5, 256)[:, None] * noise(*BATCH.shape, seed=3)
NOISY = noisy(BATCH, 0.02)
CAUSES = {
    "rollout at 0.7": (NOISY / 0.7, BATCH, None),
    "trainer at 0.7": (NOISY, BATCH / 0.7, None),
    "rollout top-p": (top_p(NOISY, 0.9), BATCH, "filter"),
    "rollout top-k": (top_k(NOISY, 10), BATCH, "filter"),
    "trainer top-p": (NOISY, top_p(BATCH, 0.9), "filter"),
    "a rotary bug": (GROWING, BATCH, "position"),
    "plain noise": (noisy(BATCH, 0.5), BATCH, None),
}


@pytest.mark.parametrize("case", CAUSES)
def test_the_cause_of_a_mismatch(case):
    rollout, trainer, kind = CAUSES[case]
    result = sampled(rollout, trainer).result()
    assert not result.passed
    assert kinds(result)[:1] == ([kind] if kind else [])
    assert ("top-p" in str(result)) == (kind == "filter")
    assert ("at 0.7" in case) == any("temperature" in hint and "softcap" in hint for hint in result.hints)


def test_a_slight_filter_fails_for_its_bias():
    monitor = sampled(top_p(NOISY, 0.99), BATCH)
    result = monitor.result()
    assert [gate.name for gate in result.failures] == ["weight_bias"]
    assert kinds(result)[0] == "filter"
    assert monitor.result(k3_kl=5e-3).passed
    assert not monitor.result(k3_kl=5e-3, weight_bias=1e-3).passed


@pytest.mark.parametrize("greedy", [False, True])
@pytest.mark.parametrize("seed", range(10, 14))
def test_noise_is_no_bias(seed, greedy):
    assert sampled(noisy(BATCH, 0.03, seed=seed), BATCH, greedy).result().passed


def test_a_run_that_leaves_the_floor_of_its_first_steps_fails():
    monitor = lc.MismatchMonitor()
    for step, size in enumerate([0.004, 0.005, 0.004, 0.006, 0.004 * math.sqrt(14)]):
        monitor.reset()
        monitor.update(noisy(ROLLOUT, size, seed=step), ROLLOUT)
        assert [gate.name for gate in monitor.result().failures] == ["floor_ratio"] * (step == 4)
    assert monitor.result(floor_ratio=math.inf).passed


def test_steps_that_fail_do_not_become_the_floor():
    monitor = lc.MismatchMonitor()
    for step in range(6):
        monitor.update(noisy(ROLLOUT, 0.02 if step else 0.002, seed=step), ROLLOUT)
        assert monitor.result().passed == (step == 0)
        monitor.reset()


def test_a_run_whose_logits_grow_keeps_its_floor():
    monitor = lc.MismatchMonitor()
    for scale in (0.05, 0.05, 0.05, 0.1, 0.2, 0.4):
        logits = scale * BATCH[:8]
        ids = torch.multinomial(
            logits.softmax(-1).flatten(0, 1), 1, generator=torch.Generator().manual_seed(0)
        ).view(8, -1)
        monitor.update(lc.logprobs(logits, ids), lc.logprobs(logits.bfloat16(), ids))
        monitor.check()
        monitor.reset()


def test_rows_that_slip_are_named_with_ids_or_without():
    ids = SAMPLED.view(6, 40)
    is_late = torch.arange(40) >= torch.tensor([[5], [40], [20], [12], [30], [9]])
    trainer, other_ids = (one.roll(1, 1).where(is_late, one) for one in (ROLLOUT, ids))
    assert kinds(watched(noisy(trainer, 0.01), ROLLOUT).result()) == ["tokenization"]
    monitor = lc.MismatchMonitor()
    monitor.update(ROLLOUT, ROLLOUT, trainer_ids=other_ids, rollout_ids=ids)
    assert monitor.result(k3_kl=1).causes[0].evidence == {"sequences": 5}
    with pytest.raises(TypeError, match="both trainer_ids and rollout_ids"):
        monitor.update(ROLLOUT, ROLLOUT, trainer_ids=ids)


def test_the_worst_sequences_are_counted_across_micro_batches():
    monitor, trainer = lc.MismatchMonitor(), ROLLOUT - torch.tensor([0, 0.1, 0, 0, 0.5, 0])[:, None]
    for rows in (slice(0, 2), slice(2, 6)):
        monitor.update(trainer[rows], ROLLOUT[rows])
    assert [one.sequence for one in monitor.result().worst] == [4, 1]


def test_a_share_of_a_limit_is_measured_from_the_ideal():
    gates = {gate.name: gate for gate in watched(ROLLOUT + 0.01, ROLLOUT).result().gates}
    assert gates["token_mult_prob_error"].usage == pytest.approx(0.2, rel=0.01)


@pytest.mark.parametrize("greedy", [False, True])
@pytest.mark.parametrize("size", [1, 2, 4, 20])
def test_a_gross_bug_is_not_blamed_on_top_p_or_the_temperature(size, greedy):
    other = (BATCH + size * noise(*BATCH.shape, seed=3)) / math.hypot(1, size / 2.5)
    assert not {"filter", "scale"} & set(kinds(sampled(other, BATCH, greedy).result()))


def test_rounding_at_the_edge_of_a_shared_nucleus_passes():
    monitor = sampled(top_p(NOISY, 0.9), top_p(BATCH, 0.9))
    metrics = monitor.check()
    assert metrics["outside_support_count"] > 0 == metrics["non_finite_count"]
    with pytest.raises(AssertionError, match="outside the trainer's support"):
        monitor.check(outside_support_share=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sentinels_are_counted_and_never_averaged(dtype):
    trainer, rollout = noisy(ROLLOUT, 0.01), ROLLOUT.to(dtype, copy=True)
    rollout[:, 7] = -9999
    monitor = watched(trainer, rollout)
    assert monitor.compute()["k3_kl"] == watched(trainer, rollout, rollout > -9000).compute()["k3_kl"]
    with pytest.raises(AssertionError, match="6 tokens with a sentinel"):
        monitor.check()
    assert monitor.check(sentinel_share=0.1)["sentinel_count"] == 6
    rollout[:, 7:] = -9999
    assert watched(trainer, rollout).result(sentinel_share=1).status == "incomplete"


@pytest.mark.parametrize(
    ("trainer", "rollout", "kind"),
    [
        (ROLLOUT.exp(), ROLLOUT.exp(), "probabilities"),
        (ROLLOUT, ROLLOUT.exp(), "probabilities"),
        (-ROLLOUT, -ROLLOUT, "positive"),
        (ROLLOUT + 5, ROLLOUT + 5, "positive"),
        (ROLLOUT, ROLLOUT.index_fill(0, torch.tensor([1]), 0), "fill"),
    ],
)
def test_values_that_are_no_logprobs_are_named_whatever_the_limits(trainer, rollout, kind):
    result = watched(trainer, rollout).result(k3_kl=1e9)
    assert not result.passed
    assert set(kinds(result)) == {kind}


@pytest.mark.parametrize(
    "limit", [{"k3_kl": math.inf}, {"rollout_is_eff_sample_size": 0}, {"rollout_probs_diff_max": 1}]
)
def test_a_limit_that_cannot_be_broken_is_refused(limit):
    with pytest.raises(ValueError, match="nothing would be checked"):
        watched(ROLLOUT, ROLLOUT * 2).check(**limit)


def test_arrays_and_outputs_are_taken():
    trainer = noisy(ROLLOUT, 0.1).to(torch.float8_e4m3fn)
    truth = watched(trainer.float(), ROLLOUT, MASK).compute()
    assert watched(trainer, ROLLOUT.double().numpy(), jnp.asarray(MASK.numpy())).compute() == truth
    monitor = lc.MismatchMonitor()
    monitor.update(trainer, {"logits": LOGITS}, MASK, targets=SAMPLED.view(6, 40))
    generated = SimpleNamespace(sequences=torch.cat([SAMPLED.view(6, 40)] * 2, 1), scores=LOGITS.unbind(1))
    for found in (monitor, watched(trainer, generated, MASK)):
        assert found.compute() == pytest.approx(truth, rel=1e-3)
    with pytest.raises(TypeError, match="targets="):
        watched(ROLLOUT, {"logits": LOGITS})


def test_threads_lose_nothing_and_a_monitor_can_be_pickled():
    monitor = lc.MismatchMonitor()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: monitor.update(ROLLOUT, ROLLOUT), range(200)))
    assert pickle.loads(pickle.dumps(monitor)).compute()["token_count"] == 200 * ROLLOUT.numel()
