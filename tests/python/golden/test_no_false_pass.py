import math

import pytest
import torch
import transformers

import logitcheck as lc
from support.commands import run, write_json_lines
from support.model_like import failed_gates, model_like, noisy
from support.stored_model import TOKENIZER

LOGITS = model_like(40, 800)


@pytest.fixture
def stored(tmp_path):
    def write(logits, name="golden", tokens=range(40), records=1):
        record = {"tokens": list(tokens), "logits": logits}
        return write_json_lines(tmp_path / f"{name}.jsonl", [record] * records)

    return write


def padded(value):
    return torch.nn.functional.pad(LOGITS, (0, 8), value=value)


def test_only_negligible_mass_may_be_cut(stored):
    assert lc.check_golden(stored(LOGITS), lambda _: padded(-20))
    for golden, actual in ((LOGITS, padded(15)), (padded(15), LOGITS), (LOGITS, padded(math.nan))):
        result = lc.check_golden(stored(golden), stored(actual, "actual"), max_kl_div=0.1)
        assert failed_gates(result) == {"cut_mass"}
        assert not result.records[0].passed
        assert ("hold NaN" if actual.isnan().any() else "--cut-mass") in str(result)
        assert "PASSED" not in str(result)
    assert lc.check_golden(stored(LOGITS), lambda _: padded(15), limits=lc.Limits(cut_mass=1))


def test_the_end_of_a_long_report_repeats_the_cause(stored):
    ending = str(lc.check_golden(stored(LOGITS), lambda _: LOGITS / 0.9)).rpartition("FAILED")[2]
    assert "temperature 0.9" in ending


def test_a_shard_of_the_vocabulary_is_not_the_whole(stored):
    peaked = LOGITS + 40 * (torch.arange(800) < 100)
    assert lc.check_golden(stored(peaked[:, :100]), lambda _: peaked).status == "incomplete"
    assert not lc.check_golden(stored(peaked[:, :100]), lambda _: peaked).records[0].passed
    both = stored(LOGITS[:, :100], tokens=range(0, 800, 20))
    assert lc.check_golden(both, lambda _: LOGITS[:, :100]).status == "incomplete"
    assert lc.check_golden(both, lambda _: LOGITS[:, :100], limits=lc.Limits(compared_values=0.1))


def test_top_values_without_their_ids_are_refused(stored):
    values = LOGITS.topk(20).values
    with pytest.raises(ValueError, match="top-k values"):
        lc.check_golden(stored(values, tokens=[0] * 40), lambda _: values)


@pytest.mark.parametrize("flags", [[], ["--clip_logits_epsilon", 1e-9]])
def test_a_baseline_sets_the_limits(stored, flags):
    def status(actual, baseline):
        files = ["--actual", stored(actual, "actual"), "--baseline", stored(baseline, "baseline")]
        return run("golden", "--golden_logits_path", stored(LOGITS), *files, *flags).status

    baseline = noisy(LOGITS, 0.01, seed=2)
    assert status(noisy(LOGITS, 0.01), baseline) == 0
    assert status(noisy(LOGITS, 0.05), baseline) == 1


def test_a_baseline_for_other_input_is_refused(stored):
    golden = stored(LOGITS, records=2)
    with pytest.raises(ValueError, match=r"record 0: the token ids differ.*the baseline has 1"):
        lc.check_golden(golden, lambda _: LOGITS, baseline=stored(LOGITS, "baseline", range(1, 41)))
    with pytest.raises(ValueError, match="record 1: the baseline lacks"):
        lc.check_golden(golden, lambda _: LOGITS, baseline=stored(LOGITS, "baseline"))
    assert lc.check_golden(golden, lambda _: LOGITS.half(), baseline=lambda _: noisy(LOGITS, 0.01))


def test_one_file_on_both_sides_warns_unless_it_holds_both(stored, tmp_path):
    assert (
        "same file" in run("golden", "--golden_logits_path", stored(LOGITS), "--actual", stored(LOGITS)).words
    )
    live = write_json_lines(tmp_path / "live.jsonl", [{"hf_logits": LOGITS, "mt_logits": LOGITS}])
    assert lc.check_golden(live, live).unseen == []


def mistral(window):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MistralConfig(
        vocab_size=16, num_hidden_layers=1, sliding_window=window, initializer_range=0.5, **sizes
    )
    return transformers.MistralForCausalLM(config)


class WordTokenizer:
    def encode(self, text):
        return [len(word) % 16 for word in text.split()]

    def decode(self, ids):
        return " ".join("x" * size for size in ids)


def test_the_default_prompts_cross_the_sliding_window(tmp_path):
    path = tmp_path / "golden.safetensors"
    assert max(lc.record_golden(path, mistral(1000), WordTokenizer())) == 1064
    assert lc.check_golden(path, mistral(1000))
    assert not lc.check_golden(path, mistral(None))


def test_prompts_that_end_before_the_window_say_so(tmp_path):
    path = tmp_path / "golden.safetensors"
    with pytest.warns(lc.WeakCheckWarning, match="window 1,000"):
        lc.record_golden(path, mistral(1000), TOKENIZER, ["a prompt that is far too short"])
    result = lc.check_golden(path, mistral(1000))
    assert result.status == "incomplete"
    assert "window 1,000" in result.unseen[0]
    assert "PASSED" not in str(result)
    assert lc.check_golden(path, mistral(1000), skip="window")
