import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import logitcheck as lc
from logitcheck.formats.fingerprint import FINGERPRINT_FILE
from support.model_like import model_like, noisy, true_kl

LOGITS = model_like(3, 8, 2048)
TARGETS = LOGITS.argsort(-1)[..., -30]


def assert_same(first, second):
    for name, value in vars(first).items():
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(getattr(second, name), value, rtol=0, atol=0, equal_nan=True)
        else:
            assert getattr(second, name) == value


def test_it_holds_what_float64_gives(device):
    logits = LOGITS.to(device, copy=True).requires_grad_()
    taken, truth = lc.fingerprint(logits, targets=TARGETS), LOGITS.double().log_softmax(-1)
    assert (taken.shape, taken.dtype, taken.top_k) == (LOGITS.shape, torch.float32, 20)
    assert torch.equal(taken.top_ids, truth.topk(20).indices)
    for value, exact in [
        (taken.top_logprobs, truth.topk(20).values),
        (taken.logsumexp, LOGITS.double().logsumexp(-1)),
        (taken.entropy, -(truth.exp() * truth).sum(-1)),
        (taken.range_logprobs, truth.unflatten(-1, (128, 16)).logsumexp(-1)),
        (taken.target_logprobs, truth.gather(-1, TARGETS[..., None])[..., 0]),
    ]:
        assert not value.requires_grad
        torch.testing.assert_close(value.double(), exact, rtol=1e-6, atol=1e-5)


def test_a_token_takes_at_most_900_bytes(tmp_path):
    logits = model_like(16, 151936).bfloat16()
    taken = replace(lc.fingerprint(logits, targets=logits.argmax(-1)), tokens=torch.arange(16))
    taken.save(tmp_path / "f")
    assert taken.nbytes <= (tmp_path / "f").stat().st_size <= 900 * 16


def test_one_stored_token_and_a_tail_give_a_labelled_lower_bound():
    p, q = torch.tensor([0.5, 0.3, 0.2]).log(), torch.tensor([0.8, 0.1, 0.1]).log()
    for actual in (q, lc.fingerprint(q, top_k=1)):
        result = lc.compare(actual, lc.fingerprint(p, top_k=1))
        assert result.mean_kl == pytest.approx(0.223144, abs=1e-6)
        assert result.covered_mass == pytest.approx(0.5)
        assert result.is_lower_bound
        assert "lower bound" in str(result)
    assert lc.compare(q, p).mean_kl == pytest.approx(0.233211, abs=1e-6)
    assert not lc.compare(q, p).is_lower_bound


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(
    vocab_size=st.sampled_from([1, 2, 7, 40, 1031]),
    top_ks=st.tuples(st.integers(1, 24), st.integers(1, 24)),
    sharpness=st.sampled_from([0.05, 1, 4, 30]),
    noise=st.sampled_from([0, 1e-5, 1e-2, 1, 10]),
    temperature=st.sampled_from([1, 1, 0.5, 3]),
    masked=st.booleans(),
    stored=st.sampled_from(["a", "e", "ae"]),
    seed=st.integers(0, 1000),
)
def test_the_bound_lies_between_the_tail_bucket_and_the_truth(
    vocab_size, top_ks, sharpness, noise, temperature, masked, stored, seed
):
    expected = model_like(6, vocab_size, seed=seed) * sharpness
    if masked:
        expected[:, 1 + vocab_size // 2 :] = -math.inf
    actual = noisy(expected, noise, seed + 1) / temperature
    a, e = (
        lc.fingerprint(logits, top_k=k) if side in stored else logits
        for side, logits, k in zip("ae", (actual, expected), top_ks, strict=True)
    )
    bound = lc.compare(a, e).kl.double()
    assert (
        bound <= true_kl(expected, actual) * 1.001 + 2e-6 * min(1, 1e-3 + noise + abs(temperature - 1))
    ).all()

    known = torch.ones_like(expected, dtype=torch.bool)
    for side in (a, e):
        if isinstance(side, lc.Fingerprint):
            known &= torch.zeros_like(known).scatter(-1, side.top_ids, True)
    p, q = (
        torch.cat([x.where(known, -math.inf), x.where(~known, -math.inf).logsumexp(-1, keepdim=True)], -1)
        for x in (expected.double(), actual.double())
    )
    # Mass below the rounding of a stored logprob cannot be seen, so the truth is floored likewise.
    p, q = ((x.softmax(-1) + 2e-5).log() for x in (p, q))
    assert (bound >= true_kl(p, q) * 0.9 - 1e-4).all()


def test_top_tokens_with_no_id_in_common_fail():
    expected = torch.full((16, 64), -9.0)
    actual = expected.clone()
    expected[:, :2], actual[:, 2:4] = torch.tensor([5.0, 1]), torch.tensor([5.0, 1])  # all in one range
    result = lc.compare(lc.fingerprint(actual, top_k=2), lc.fingerprint(expected, top_k=2), mean_kl=1)
    assert not result.passed
    assert result.covered_mass == 0
    assert result.worst[0].tokens[0].at_most == "actual"


@pytest.mark.parametrize("damage", ["moved", "smoothed"])
def test_damage_that_keeps_the_top_tokens_and_the_tails_mass_shows(damage):
    expected = model_like(16, 2048).clamp(max=9)
    expected[:, :32] = torch.linspace(10.5, 9.5, 32)
    actual, tail = expected.clone(), expected[:, 32:].unflatten(-1, (-1, 16))
    smoothed = (tail.logsumexp(-1, keepdim=True) - math.log(16)).expand_as(tail)
    actual[:, 32:] = (tail.flip(1) if damage == "moved" else smoothed).flatten(1)
    result = lc.compare(lc.fingerprint(actual), lc.fingerprint(expected), profile="float16")
    assert result.logprob_gap.max() < 1e-4
    assert not result.passed


def test_a_profile_tightens_as_the_bound_sees_less():
    flat = model_like(32, 4096) / 4
    taken = lc.fingerprint(flat.bfloat16())
    assert lc.compare(taken, flat).passed
    result = lc.compare(lc.fingerprint((flat / 1.2).bfloat16()), flat)
    assert result.mean_kl < 3e-3 < true_kl(flat, flat / 1.2).mean()
    assert not result.passed
    assert any(f"hold {result.covered_mass:.1%} of the mass" in line for line in result.resolution)


@pytest.mark.parametrize("stored", ["a", "e", "b", "ae", "ab", "eb", "aeb"])
def test_it_stands_in_for_any_side(stored, device):
    expected = model_like(128, 4096) / 4  # so flat that a bound is far below the exact KL

    def verdict(noise):
        sides = {"a": noisy(expected, noise, 1), "e": expected, "b": noisy(expected, 0.01, 2)}
        a, e, b = (
            lc.fingerprint(x.to(device)) if name in stored else x.to(device) for name, x in sides.items()
        )
        return lc.compare(a, e, baseline=b).passed

    assert verdict(0.012)
    assert not verdict(0.03)


def test_stored_targets_give_perplexities():
    actual = noisy(LOGITS, 0.1)
    exact = lc.compare(actual, LOGITS, targets=TARGETS).targets
    for a in (actual, lc.fingerprint(actual, targets=TARGETS)):
        result = lc.compare(a, lc.fingerprint(LOGITS, targets=TARGETS))
        assert vars(result.targets) == pytest.approx(vars(exact), rel=1e-4)


def test_fingerprints_of_different_data_are_refused():
    taken = lc.fingerprint(LOGITS, targets=TARGETS)
    with pytest.raises(ValueError, match=r"targets of actual and of expected differ, first at \[0, 0\]"):
        lc.compare(lc.fingerprint(LOGITS, targets=TARGETS // 2), taken)
    with pytest.raises(ValueError, match="input tokens"):
        lc.compare(replace(taken, tokens=TARGETS), replace(taken, tokens=TARGETS + 1))
    with pytest.raises(ValueError, match="without targets="):
        lc.compare(LOGITS, lc.fingerprint(LOGITS), targets=TARGETS)


def test_slices_and_joins_equal_those_of_the_logits():
    whole = lc.fingerprint(LOGITS, targets=TARGETS)
    for index in (1, slice(1, None), (slice(None), slice(None, -1)), (..., 2), (0, 0), TARGETS % 2 == 0):
        rows = (*index, slice(None)) if isinstance(index, tuple) else index
        assert_same(lc.fingerprint(LOGITS[rows], targets=TARGETS[index]), whole[index])
    assert_same(whole.flatten(), lc.Fingerprint.concat([whole[0], whole[1][:0], whole[1], whole[2]]))
    with pytest.raises(ValueError, match="different kinds"):
        lc.Fingerprint.concat([whole, lc.fingerprint(LOGITS)])


@pytest.fixture
def saved(tmp_path):
    lc.fingerprint(LOGITS).save(tmp_path / "golden.safetensors")
    return tmp_path / "golden.safetensors"


@pytest.mark.parametrize("index", [slice(None), slice(0), (0, 0)], ids=["batch", "empty", "one row"])
def test_a_file_gives_back_everything(tmp_path, index):
    logits = LOGITS.half()
    logits[1, 2, 3] = math.nan
    taken = replace(lc.fingerprint(logits, targets=TARGETS), tokens=TARGETS, metadata={"prompt": "é\n\x00"})
    assert (~taken.finite).nonzero().tolist() == [[1, 2]]
    taken[index].save(tmp_path / "new" / "f")
    assert FINGERPRINT_FILE.matches(tmp_path / "new" / "f")
    assert_same(taken[index], lc.Fingerprint.load(tmp_path / "new" / "f"))


def test_a_file_of_format_1_still_opens():
    stored = lc.Fingerprint.load(Path(__file__).parent / "fingerprint-v1.safetensors")
    logits = (torch.arange(2 * 100) * 37 % 101 / 8).reshape(2, 100).bfloat16()
    assert (stored.dtype, stored.tokens.tolist(), stored.metadata) == (
        torch.bfloat16,
        [5, 6],
        {"prompt": "hi"},
    )
    assert lc.compare(logits, stored, targets=[1, 99], max_kl=1e-10).passed


def test_every_damaged_byte_is_noticed(saved):
    whole = saved.read_bytes()
    header_end = 8 + int.from_bytes(whole[:8], "little")
    for place in [*range(header_end), *range(header_end, len(whole), 997)]:
        saved.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(ValueError, match=r"golden\.safetensors: "):
            lc.Fingerprint.load(saved)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "damaged"),
        (lambda data: data[:-1], "damaged"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_cut_or_replaced_file_is_refused(saved, change, message):
    saved.write_bytes(change(saved.read_bytes()))
    assert not FINGERPRINT_FILE.matches(saved)
    with pytest.raises(ValueError, match=message):
        lc.Fingerprint.load(saved)


def test_newer_and_foreign_files_are_told_apart(saved, tmp_path):
    with safe_open(saved, "pt") as file:
        save_file(load_file(saved), tmp_path / "newer", file.metadata() | {"version": "2"})
    with pytest.raises(ValueError, match=r"format 2 is newer.*upgrade"):
        lc.Fingerprint.load(tmp_path / "newer")
    save_file({"logits": LOGITS}, tmp_path / "plain")
    assert not FINGERPRINT_FILE.matches(tmp_path / "plain")
    with pytest.raises(ValueError, match="but not a fingerprint"):
        lc.Fingerprint.load(tmp_path / "plain")
    with pytest.raises(FileNotFoundError):
        lc.Fingerprint.load(tmp_path / "missing")


def test_a_failed_save_keeps_the_old_file(saved, monkeypatch):
    def fill_the_disk(tensors, path, header):
        path.write_bytes(b"half")
        raise OSError("no space left")

    before = saved.read_bytes()
    monkeypatch.setattr("logitcheck.formats.checked_file.save_file", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        lc.fingerprint(LOGITS * 2).save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]
