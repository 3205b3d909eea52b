import json
import shutil
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from logitcheck.formats.golden import read_golden
from support.commands import run

WORDS = ["?", "one", "two", "three", "[bold]\x1b"]


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    config = transformers.GPT2Config(
        vocab_size=8,
        n_positions=32,
        n_embd=16,
        n_layer=1,
        n_head=2,
        initializer_range=0.3,
        bos_token_id=0,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


@pytest.fixture
def model(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(model_folder, tmp_path / "model")


def test_json_lines_hold_the_models_own_logits(model, tmp_path):
    (tmp_path / "prompts.txt").write_text("two one\n")
    outcome = run(
        "record", "--model", model, "--prompt", "one two three", "--prompts", "prompts.txt", "-o", "g.jsonl"
    )
    assert "full logits of 2 prompts, 5 tokens" in outcome.out
    first, second = map(json.loads, (tmp_path / "g.jsonl").read_text().splitlines())
    assert (first["prompt"], first["tokens"], second["tokens"]) == ("one two three", [1, 2, 3], [2, 1])
    logits = transformers.GPT2LMHeadModel.from_pretrained(model)(torch.tensor([[1, 2, 3]])).logits[0]
    torch.testing.assert_close(torch.tensor(first["logits"]), logits)


def test_the_two_formats_check_against_each_other_and_against_the_model(model, device):
    for name in ("g.JSONL", "g.safetensors"):
        assert run("record", "--model", model, "-o", name, "--device", device).status == 0
    assert len(list(read_golden("g.safetensors"))[-1].tokens) == 32
    for golden, actual in (("g.JSONL", "g.safetensors"), ("g.safetensors", "g.JSONL")):
        assert run("golden", "--golden_logits_path", golden, "--actual", actual).status == 0
        outcome = run("golden", "--golden_logits_path", golden, "--model", model, "--device", device)
        assert outcome.status == 0
        assert r"'[bold]\x1b'" in outcome.out
    flags = ["--golden_logits_path", "g.safetensors", "--actual", "g.JSONL"]
    assert "need all logits" in run("golden", *flags, "--atol", 1).refusal


def test_recorded_fingerprints_go_through_compare_too(model):
    for name, prompt, dtype in (
        ("a", "one two", "bfloat16"),
        ("b", "one two", "float32"),
        ("c", "two two", "float32"),
    ):
        run(
            "record",
            "--model",
            model,
            "-o",
            f"{name}.safetensors",
            "--prompt",
            "three",
            prompt,
            "--dtype",
            dtype,
        )
    outcome = run("compare", "a.safetensors", "b.safetensors", "--json")
    assert (outcome.status, outcome.json["profile"]) == (0, "bfloat16")
    assert {position["sequence"] for position in outcome.json["worst"]} == {0, 1}
    assert "tokens" in run("compare", "c.safetensors", "b.safetensors").refusal


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-o", "golden.csv"], ".safetensors for fingerprints"),
        (["-o", "model/model.safetensors"], "also an input"),
        (["-o", "old.jsonl", "--prompts", "old.jsonl"], "also an input"),
        (["-o", "old.jsonl", "--prompt", "one", ""], "prompt 1 has no tokens"),
        (
            ["-o", "old.jsonl", "--prompt", "one", "two " * 33],
            "prompt 1: 33 tokens are more than the model's 32",
        ),
        (["-o", "old.jsonl", "--device", "abacus"], "abacus"),
        (["-o", "old.jsonl", "--model", "./absent"], "no such folder"),
    ],
)
def test_a_refusal_leaves_the_old_file(model, tmp_path, flags, cause):
    (tmp_path / "old.jsonl").write_text('"one"')
    assert cause in run("record", "--model", model, *flags).refusal
    assert (tmp_path / "old.jsonl").read_text() == '"one"'
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "old.jsonl"]


def test_a_checkpoint_with_missing_weights_is_refused(model):
    weights = load_file(model / "model.safetensors")
    save_file(
        {name: weight.clone() for name, weight in weights.items() if "ln_f" not in name},
        model / "model.safetensors",
    )
    assert "lacks 2 of the model's weights" in run("record", "--model", model, "-o", "g.jsonl").err


def test_a_model_without_a_tokenizer_can_be_checked_but_not_recorded(model):
    run("record", "--model", model, "-o", "g.jsonl")
    for file in model.glob("tokenizer*"):
        file.unlink()
    assert run("golden", "--golden_logits_path", "g.jsonl", "--model", model).status == 0
    assert "tokenizer" in run("record", "--model", model, "-o", "g.jsonl").refusal


def test_a_models_own_code_is_not_run_unasked(model, tmp_path):
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    (model / "config.json").write_text(json.dumps({"model_type": "custom", "auto_map": classes}))
    (model / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "--trust-remote-code" in run("record", "--model", model, "-o", "g.jsonl").err
    assert not (tmp_path / "ran").exists()


def test_missing_transformers_names_the_extra(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "logitcheck[hf]" in run("record", "--model", model, "-o", "g.jsonl").refusal


@pytest.mark.slow
@pytest.mark.pretrained
def test_a_pretrained_model_passes_its_other_attention_and_a_sabotaged_copy_fails(tmp_path):
    name, golden = "distilbert/distilgpt2", tmp_path / "golden.safetensors"
    assert run("record", "--model", name, "--attn_implementation", "eager", "-o", golden).status == 0
    check = ["golden", "--golden_logits_path", golden, "--model"]

    outcome = run(*check, name, "--attn_implementation", "sdpa", "--json")
    assert (outcome.status, outcome.json["comparison"]["profile"]) == (0, "float32")
    assert outcome.json["comparison"]["max_kl"] > 0, "the two implementations should round differently"

    sabotaged = transformers.AutoModelForCausalLM.from_pretrained(name)
    sabotaged.transformer.wpe.weight.data[300:] = sabotaged.transformer.wpe.weight.data[299]
    sabotaged.save_pretrained(tmp_path / "sabotaged")
    outcome = run(*check, tmp_path / "sabotaged", "--tokenizer", name)
    shutil.rmtree(tmp_path / "sabotaged")
    assert outcome.status == 1
    assert "of 4 records, 1 beyond the limits" in outcome.words
    assert "position 300" in outcome.words
