import json
import math
import os

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import logitcheck as lc
from logitcheck.checks.files import comparison as compare_files
from support.commands import run
from support.model_like import peaked_logits, true_kl

EXPECTED = peaked_logits(2, 12, 48)


@pytest.fixture(autouse=True)
def _small_windows_in_a_folder_with_expected(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(compare_files, "_WINDOW_ROWS", 7)
    save_file({"logits": EXPECTED}, "expected.safetensors")


def compare(actual, *flags, expected="expected.safetensors"):
    if isinstance(actual, torch.Tensor):
        torch.save(actual, "actual.pt")
        actual = "actual.pt"
    return run("compare", actual, expected, *flags)


def test_a_rounded_copy_passes_with_the_kl_of_float64():
    outcome = compare(EXPECTED.bfloat16(), "--json")
    truth = true_kl(EXPECTED, EXPECTED.bfloat16())
    assert (outcome.status, outcome.json["profile"], outcome.json["tokens"]) == (0, "bfloat16", 24)
    assert outcome.json["mean_kl"] == pytest.approx(truth.mean().item(), rel=1e-4)
    assert outcome.json["max_kl"] == pytest.approx(truth.max().item(), rel=1e-4)


@pytest.mark.parametrize("damage", [30.0, math.nan])
def test_the_last_row_fails_with_its_position_unless_masked(damage):
    actual = EXPECTED.clone()
    actual[1, 11, 0] = damage
    outcome = compare(actual)
    assert outcome.status == 1
    assert "sequence 1, position 11" in outcome.words
    assert max(map(len, outcome.out.splitlines())) <= 80
    assert compare(actual, "--json").json["passed"] is False
    np.savez("batch.npz", input_ids=np.zeros((2, 12)), attention_mask=(np.arange(24) < 23).reshape(2, 12) * 1)
    assert compare(actual, "--mask", "batch.npz").status == 0


def test_a_batch_of_one_in_fortran_order_and_float64():
    np.save("expected.npy", np.asfortranarray(EXPECTED[:1].double().numpy()))
    outcome = compare(EXPECTED[0], expected="expected.npy")
    assert outcome.status == 0
    assert "expected was rounded from float64 to float32" in outcome.words


def test_shards_with_keys_and_padding():
    padded = torch.cat([EXPECTED, torch.zeros(2, 12, 7)], dim=-1)
    for rank, shard in enumerate(padded.split(5, dim=-1)):
        torch.save({"logits": -shard, "out": shard}, f"rank{rank}.pt")
    assert compare("rank*.pt:out", "--vocab_size=48").status == 0
    assert "--vocab-size" in compare("rank*.pt:out").refusal
    swapped = ",".join(f"rank{rank}.pt:out" for rank in (1, 0, *range(2, 11)))
    assert compare(swapped, "--actual-vocab-size", 48).status == 1


def test_reading_options_apply_to_their_side():
    torch.save(20 * torch.tanh(EXPECTED * 0.5 / 20) / 0.8, "capped.pt")
    flags = ["--actual-scale", 0.5, "--actual-softcap", 20, "--actual-temperature", 0.8]
    assert compare(EXPECTED, *flags, expected="capped.pt").status == 0
    assert compare(EXPECTED, *flags[:4], expected="capped.pt").status == 1
    assert compare(EXPECTED * 2, "--temperature", 3, "--actual-temperature", 6).status == 0


def test_a_baseline_sets_the_limits_and_targets_give_perplexity():
    torch.save(EXPECTED + 0.05 * peaked_logits(2, 12, 48, seed=1), "baseline.pt")
    torch.save(EXPECTED.argmax(-1), "targets.pt")
    actual = EXPECTED + 0.05 * peaked_logits(2, 12, 48, seed=2)
    assert compare(actual).status == 1
    outcome = compare(actual, "--baseline", "baseline.pt", "--targets", "targets.pt", "--json")
    assert outcome.status == 0
    perplexity = (-EXPECTED.double().log_softmax(-1).amax(-1).mean()).exp().item()
    assert outcome.json["targets"]["expected_perplexity"] == pytest.approx(perplexity, rel=1e-5)


def test_a_fingerprint_stands_in_for_either_side():
    lc.fingerprint(EXPECTED).save("expected.safetensors")
    assert compare(EXPECTED, "--json").json["is_lower_bound"] is True
    assert compare(EXPECTED).status == 0
    assert compare(EXPECTED / 2).status == 1
    assert run("compare", "expected.safetensors", "actual.pt", "--expected-scale", 2).status == 0
    assert "cannot be applied to a fingerprint" in compare(EXPECTED, "--scale", 2).refusal


def test_a_truncated_fingerprint_is_called_truncated():
    lc.fingerprint(EXPECTED).save("expected.safetensors")
    os.truncate("expected.safetensors", 5000)
    assert "expected.safetensors: the file is truncated" in compare(EXPECTED).refusal


@pytest.mark.parametrize(
    ("actual", "flags", "cause"),
    [
        ("absent.pt", [], "absent.pt: No such file"),
        (".", [], "Is a directory"),
        (
            EXPECTED[:, :11],
            [],
            "actual.pt has shape [2, 11, 48] but expected.safetensors:logits has [2, 12, 48]",
        ),
        (EXPECTED.transpose(0, 1), [], "has shape [12, 2, 48]"),
        (EXPECTED.long(), [], "not int64"),
        (EXPECTED.double() * 1e300, [], "does not fit in float32"),
        (EXPECTED, ["--vocab-size", 1], "vocabulary of 2 or more"),
        (EXPECTED, ["--temperature", 0], "temperature"),
        (EXPECTED, ["--max-kl", "nan"], "--max-kl"),
        (EXPECTED, ["--noise-factor", 2], "baseline"),
        (EXPECTED, ["--baseline-scale", 2], "need --baseline"),
        (EXPECTED, ["--mask", "rows.npz:none"], "selects no position"),
        (EXPECTED, ["--mask", "rows.npz:additive"], "only 0 and 1"),
        (EXPECTED, ["--mask", "rows.npz:short"], "must have shape [2, 12]"),
        (EXPECTED, ["--targets", "rows.npz:additive"], "must be integers"),
        (EXPECTED, ["--plot", "plot.txt"], "must end in"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(actual, flags, cause):
    np.savez("rows.npz", none=np.zeros((2, 12)), additive=np.full((2, 12), -1e9), short=np.ones(12))
    assert cause in compare(actual, *flags).refusal


def test_a_picture_is_written_but_never_over_an_input(tmp_path):
    torch.save(EXPECTED / 2, "actual.png")
    before = (tmp_path / "actual.png").read_bytes()
    assert "also an input" in compare("actual.png", "--plot", "./actual.png").refusal
    assert (tmp_path / "actual.png").read_bytes() == before
    outcome = compare("actual.png", "--plot", "out/plot.png", "--json")
    assert (outcome.status, outcome.json["causes"][0]["kind"]) == (1, "scale")
    assert (tmp_path / "out/plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_file_larger_than_memory_opens():
    rows = 4 * os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 4096
    header = json.dumps({"x": {"dtype": "F32", "shape": [rows, 1024], "data_offsets": [0, rows * 4096]}})
    with open("sparse.safetensors", "wb") as file:
        file.write((256).to_bytes(8, "little") + header.ljust(256).encode())
        file.truncate(264 + rows * 4096)
    try:
        assert f"has shape [{rows}, 1024]" in compare("sparse.safetensors").refusal
    finally:
        os.remove("sparse.safetensors")
