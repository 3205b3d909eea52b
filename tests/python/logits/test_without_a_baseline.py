"""What logits alone can show: their rounding, a temperature, flatness, and values that are no logits."""

import math

import pytest
import torch

import logitcheck as lc
from logitcheck.logits.lists import as_list
from support.commands import run, write_json_lines
from support.model_like import failed_gates, kinds, model_like, noise, noisy, true_kl

EXPECTED = model_like(192, 500)


@pytest.fixture(params=["compare", "fingerprints", "stream", "running", "golden"])
def check(request, tmp_path):
    def compare(actual, expected, **options):
        return lc.compare(actual, expected, **options)

    def fingerprints(actual, expected, **options):
        return lc.compare(lc.fingerprint(actual), lc.fingerprint(expected), **options)

    def in_chunks(judge, actual, expected):
        for chunks in zip(actual.split(50), expected.split(50), strict=True):
            judge.add(*chunks)
        return judge

    def stream(actual, expected, **options):
        return in_chunks(lc.ComparisonStream(**options), actual, expected).finish()

    def running(actual, expected, **options):
        return in_chunks(lc.RunningComparison(**options), actual, expected).result()

    def golden(actual, expected, **options):
        path, ids = tmp_path / "golden.safetensors", [1] * len(expected)
        lc.record_golden(path, lambda _: expected, type("Tokenizer", (), {"encode": lambda _: ids}), ["x"])
        return lc.check_golden(path, lambda _: actual, **options)

    return locals()[request.param]


@pytest.mark.parametrize("offset", [-100, 70, -200])
def test_no_port_is_asked_to_be_nearer_than_its_dtype_can_be(check, offset):
    expected = EXPECTED + offset
    assert true_kl(expected, expected.bfloat16()).mean() > 5e-3
    assert check(expected.bfloat16(), expected)
    assert not check(noisy(expected, 0.8).bfloat16(), expected)


@pytest.mark.parametrize(("dtype", "offset"), [(torch.bfloat16, -100), (torch.float16, 700)])
def test_the_floor_is_what_rounding_really_gives(dtype, offset):
    expected = EXPECTED + offset
    result = lc.compare(expected.to(dtype), expected)
    truth = true_kl(expected, expected.to(dtype)).mean().item()
    assert result.limits["mean_kl"] == pytest.approx(3 * truth, rel=0.2)


def test_rounding_that_would_hide_anything_is_no_excuse():
    assert not lc.compare((EXPECTED + 3000).bfloat16(), EXPECTED + 3000)


@pytest.mark.parametrize(
    ("dtype", "temperature"), [(torch.bfloat16, 0.98), (torch.bfloat16, 1.02), (torch.float16, 1.004)]
)
def test_a_temperature_fails_although_its_kl_is_within_the_profile(check, dtype, temperature):
    result = check((EXPECTED / temperature).to(dtype), EXPECTED)
    assert failed_gates(result) == {"scale_error"}
    assert result.tightest.value == pytest.approx(abs(1 / temperature - 1), rel=0.15)
    assert check(EXPECTED.to(dtype), EXPECTED)


def test_a_temperature_is_named_and_shows_below_a_baselines_noise_and_in_lists():
    actual, baseline = noisy(EXPECTED / 0.97, 0.06).bfloat16(), noisy(EXPECTED, 0.06, seed=2).bfloat16()
    assert failed_gates(lc.compare(actual, EXPECTED, baseline=baseline)) == {"scale_error"}
    assert failed_gates(lc.compare(as_list(actual, 20, None), EXPECTED)) == {"scale_error"}
    assert kinds(lc.compare((EXPECTED / 0.98).bfloat16(), EXPECTED)) == ["scale"]
    assert lc.compare(actual, EXPECTED, baseline=noisy(EXPECTED / 0.97, 0.06, seed=2).bfloat16())


@pytest.mark.parametrize("rows", [2, 4, 8, 32, 192])
def test_noise_is_not_taken_for_a_temperature(rows):
    for seed in range(20):
        truth = model_like(rows, 200, seed=seed)
        # Either side may be the noisy one, and a row's errors may go together.
        ours = noisy(truth * (1 + 0.01 * noise(rows, 1, seed=seed + 50)), 0.1, seed + 100)
        for sides in ((ours, truth), (truth, ours)):
            assert lc.compare(*sides, scale_error=2**-7)


def test_the_stated_resolution_for_a_temperature_is_true():
    noisy_port = noisy(EXPECTED, 0.05)
    (line,) = (x for x in lc.compare(noisy_port.bfloat16(), EXPECTED).resolution if "temperature" in x)
    size = float(line.split()[-1].removesuffix("%.")) / 100
    for scale in (1 + 1.1 * size, 1 - 1.1 * size):
        assert "scale_error" in failed_gates(lc.compare((scale * noisy_port).bfloat16(), EXPECTED))


def test_two_unrelated_flat_models_do_not_agree(check):
    first, second = (0.04 * noise(64, 300, seed=seed) for seed in (1, 2))
    assert true_kl(first, second).mean() < 5e-3
    assert check(second.bfloat16(), first).status == "failed"
    assert check(first.bfloat16(), first)


@pytest.mark.parametrize("rows", [1, 192])
@pytest.mark.parametrize("width", [5, 20, 500])
def test_sorted_values_without_their_ids_are_incomplete(check, rows, width):
    ours, theirs = (side[:rows].topk(width).values for side in (EXPECTED.flip(-1), EXPECTED))
    try:
        result = check(ours, theirs)
    except lc.InputError:
        assert check.__name__ == "golden"  # which refuses them
        return
    assert result.status == "incomplete"
    assert result.unseen[0].endswith('skip="ids" to compare only the values.')
    assert check(ours, theirs, skip="ids")


def test_logits_that_were_never_written_are_incomplete(check):
    assert check(torch.zeros(20, 50), torch.zeros(20, 50)).status == "incomplete"


def test_logprobs_that_are_all_zero_are_incomplete():
    chosen = lc.TopLogprobs(None, None, targets=torch.arange(20), target_logprobs=torch.zeros(20))
    monitor = lc.MismatchMonitor()
    monitor.update(torch.zeros(2, 20), torch.zeros(2, 20))
    assert lc.compare(chosen, chosen).status == monitor.result().status == "incomplete"
    with pytest.raises(AssertionError, match="INCOMPLETE"):
        monitor.check()


def test_a_misspelt_skip_is_refused():
    with pytest.raises(ValueError, match="cannot skip 'id'; the choices are baseline, ids"):
        lc.compare(EXPECTED, EXPECTED, skip="id")


def test_a_command_exits_with_3_and_every_report_says_incomplete(tmp_path):
    first, second, page = (tmp_path / name for name in ("a.pt", "b.pt", "report.html"))
    for path in (first, second):
        torch.save(EXPECTED.topk(20).values, path)
    outcome = run("compare", first, second, "--json", "--html", page, "--plot", tmp_path / "kl.svg")
    assert (outcome.status, outcome.json["status"], outcome.json["passed"]) == (3, "incomplete", False)
    assert 'class="verdict incomplete"' in page.read_text()
    assert "swapped tokens" in page.read_text()
    assert run("compare", first, second, "--skip", "ids").status == 0


def test_one_file_on_both_sides_is_incomplete_under_any_name(tmp_path):
    path, link = tmp_path / "a.pt", tmp_path / "link.pt"
    torch.save(EXPECTED, path)
    link.symlink_to(path)
    assert run("compare", link, path).status == 3
    golden = write_json_lines(tmp_path / "golden.jsonl", [{"tokens": [1, 2], "logits": EXPECTED[:2]}])
    assert run("golden", "--golden-logits-path", golden, "--actual", golden).status == 3


def test_padding_columns_hide_no_temperature(check):
    padded = torch.nn.functional.pad(EXPECTED, (0, 12), value=-math.inf)
    assert check(padded.bfloat16(), padded)
    assert not check((padded / 0.98).bfloat16(), padded)
