"""Saved responses, llama.cpp's files and MaxText's per-token goldens, in `compare` and `golden`."""

import gzip
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import logitcheck as lc
from support import replies
from support.base_files import write_base_file
from support.commands import run, write_json_lines
from support.model_like import model_like, noisy, true_kl
from support.replies import TOKENIZER, TOKENS, Run, as_json, model

PROMPTS = [TOKENS[:20], TOKENS[20:40]]
LOGITS = torch.stack([model(prompt) for prompt in PROMPTS])


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(name, logits):
    np.save(name, logits)
    return f"{name}.npy"


def saved_responses(path, make=replies.sglang, new_tokens=0):
    return write_json_lines(path, [as_json(make(Run(prompt, new_tokens, 5))) for prompt in PROMPTS])


@pytest.mark.parametrize("rows", [19, 20], ids=["without the last row", "with it"])
def test_saved_responses_line_up_with_logits(tmp_path, rows):
    responses = saved_responses(tmp_path / "responses.jsonl")
    outcome = run("compare", responses, saved("right", LOGITS[:, :rows]), "--profile", "float32", "--json")
    assert (outcome.status, outcome.json["tokens"], outcome.json["is_lower_bound"]) == (0, 38, True)
    wrong = LOGITS[:, :rows].clone()
    wrong[1, 18] = 0
    assert "sequence 1, position 18" in run("compare", saved("wrong", wrong), responses).words
    assert "has 38 rows but" in run("compare", responses, saved("short", LOGITS[:, :18])).refusal


def test_responses_read_the_same_however_they_are_saved(tmp_path):
    plain = saved_responses(tmp_path / "plain.jsonl", replies.vllm_completion)
    items = [json.loads(line) for line in plain.read_text().splitlines()]
    forms = {
        "array.json": json.dumps(items, indent=2, sort_keys=True).encode("utf-16"),
        "packed": gzip.compress(b"\xef\xbb\xbf\r\n" + plain.read_bytes()),
        "choices.json": json.dumps({"choices": [item["choices"][0] for item in items]}).encode(),
        "batch.jsonl": "\n".join(
            json.dumps({"response": {"body": item}, "error": None}) for item in items
        ).encode(),
    }
    for name, content in forms.items():
        (tmp_path / name).write_bytes(content)
        found = run("compare", name, plain, "--json").json
        assert (found["tokens"], found["max_kl"]) == (38, 0)
    (tmp_path / "cut.jsonl").write_bytes(plain.read_bytes()[:-50])
    assert "cut.jsonl: record 1 (line 2): the file ends" in run("compare", "cut.jsonl", plain).refusal


def test_the_generated_part_is_chosen_by_key_and_never_dropped_in_silence(tmp_path):
    responses = saved_responses(tmp_path / "responses.jsonl", new_tokens=9)
    generated = torch.stack([Run(prompt, 9, 5).logits_of("generated") for prompt in PROMPTS])
    assert run("compare", f"{responses}:generated", saved("new", generated)).status == 0
    assert "FILE:generated has the others" in run("compare", responses, saved("all", LOGITS)).words


def test_responses_to_other_prompts_are_refused(tmp_path):
    other = write_json_lines(
        tmp_path / "other.jsonl", [replies.sglang(Run([7, *p[1:]], 0, 5)) for p in PROMPTS]
    )
    assert (
        "different tokens in sequence 0"
        in run("compare", other, saved_responses(tmp_path / "a.jsonl")).refusal
    )


@pytest.mark.parametrize(
    "make", [replies.sglang, replies.tgi, replies.vllm_completion, replies.openai_legacy]
)
def test_a_response_is_a_golden_record_with_both_its_parts(tmp_path, make):
    golden = saved_responses(tmp_path / "golden.json", make, new_tokens=9)
    result = lc.check_golden(golden, model, profile="float32", tokenizer=TOKENIZER)
    assert (result.passed, [record.positions for record in result.records]) == (True, [28, 28])
    late = lc.check_golden(
        golden, lambda ids: torch.cat([model(ids)[:25], -model(ids)[25:]]), tokenizer=TOKENIZER
    )
    assert (late.passed, late.records[0].worst_position >= 25) == (False, True)


def test_a_response_without_its_prompt_cannot_be_run_again(tmp_path):
    golden = saved_responses(tmp_path / "golden.json", replies.llama_cpp, new_tokens=9)
    with pytest.raises(lc.InputError, match="no token ids to run it on"):
        lc.check_golden(golden, model)
    assert lc.check_golden(golden, golden).comparison.tokens == 18


def test_maxtexts_per_token_goldens(tmp_path):
    tokens = TOKENS[:30]
    values = lc.logprobs(model(tokens)[:-1], torch.tensor(tokens[1:])).tolist()
    sft = {
        "data": {},
        "tokens": tokens,
        "attention_mask": [1] * 25 + [0] * 5,
        "token_log_probs": values[:24] + [-1] * 5,
    }
    grpo = {
        "input_ids": tokens,
        "maxtext_per_token_logps_no_ckpt_loading": [-0.0] * 6 + values[6:26] + [-0.0] * 3,
    }
    golden = write_json_lines(tmp_path / "golden.jsonl", [sft, grpo])
    result = lc.check_golden(golden, model)
    assert (result.passed, [record.positions for record in result.records]) == (True, [24, 20])
    assert not lc.check_golden(golden, lambda ids: noisy(model(ids), 0.01))
    assert lc.check_golden(golden, lambda ids: noisy(model(ids), 0.01), profile="bfloat16")
    with pytest.raises(lc.InputError, match="a value for each token but the first: 30 for 30"):
        lc.check_golden(write_json_lines(golden, [sft | {"token_log_probs": [-1.0, *values]}]), model)


# Peaked, so that most ids lie below the floor; of an odd width, which the file pads.
PEAKED = 1.6 * model_like(3, 24, 20001)
CHUNKS = torch.randint(100, (3, 24), generator=torch.Generator().manual_seed(0))
SCORED = PEAKED[:, 12:-1]


@pytest.mark.parametrize("size", [1e-3, 0.1])
@pytest.mark.parametrize("stored", ["expected", "actual", "both"])
def test_the_floor_of_a_base_file_adds_no_kl(tmp_path, size, stored):
    sides = {"actual": noisy(PEAKED, size), "expected": PEAKED}
    files = [
        write_base_file(tmp_path / role, CHUNKS, logits)
        if stored in (role, "both")
        else saved(role, logits[:, 12:-1])
        for role, logits in sides.items()
    ]
    found = run("compare", *files, "--json").json
    truth = float(true_kl(SCORED, sides["actual"][:, 12:-1]).mean())
    assert found["mean_kl"] == pytest.approx(truth, rel=0.05 if size < 0.1 else 0.005)
    assert (found["passed"], found["inputs"]["expected"]["shape"]) == (size < 0.1, [3, 11, 20001])


def test_mass_that_moves_to_ids_below_the_floor_is_seen(tmp_path):
    base, wrong = write_base_file(tmp_path / "base", CHUNKS, PEAKED), SCORED.clone()
    wrong.scatter_(-1, SCORED.argmin(-1, keepdim=True), SCORED.amax(-1, keepdim=True) - 3)
    found = run("compare", saved("wrong", wrong), base, "--json").json
    assert (found["passed"], found["mean_kl"]) == (
        False,
        pytest.approx(float(true_kl(SCORED, wrong).mean()), rel=0.01),
    )


@pytest.mark.parametrize("baseline_is_stored", [False, True])
def test_a_wrong_tail_does_not_lift_the_noise_floor(tmp_path, baseline_is_stored):
    base, trusted = write_base_file(tmp_path / "base", CHUNKS, PEAKED), noisy(PEAKED, 1e-3, seed=2)
    baseline = (
        write_base_file(tmp_path / "b", CHUNKS, trusted)
        if baseline_is_stored
        else saved("b", trusted[:, 12:-1])
    )
    is_hidden = SCORED.amax(-1, keepdim=True) - SCORED > 16
    for size, status in ((1e-3, 0), (1e-2, 1)):
        actual = noisy(SCORED, size) - 20 * is_hidden * status
        assert run("compare", saved("actual", actual), base, "--baseline", baseline).status == status


def test_a_base_file_meets_a_fingerprint_as_a_list(tmp_path):
    base = write_base_file(tmp_path / "base", CHUNKS, 3 * PEAKED)  # where even the top 20 reach the floor
    for scale, status in ((3, 0), (2.8, 1)):
        lc.fingerprint(scale * SCORED).save("print.safetensors")
        assert run("compare", "print.safetensors", base).status == status


class WithBos(torch.nn.Module):
    config = SimpleNamespace(bos_token_id=TOKENS[0])

    def forward(self, ids):
        return model(ids[0].tolist()) + 0.01 * model(ids[0, :1].tolist())


def test_as_a_golden_a_base_file_brings_its_tokens_with_bos_put_back(tmp_path):
    seen = [[TOKENS[0], *prompt[1:]] for prompt in PROMPTS]
    base = write_base_file(tmp_path / "base", PROMPTS, [WithBos()(torch.tensor([ids])) for ids in seen])
    result = lc.check_golden(base, WithBos())
    assert (result.passed, result.comparison.tokens, result.records[1].worst_position >= 10) == (
        True,
        18,
        True,
    )
    without = lc.check_golden(base, lambda ids: WithBos()(torch.tensor([ids])))
    assert (without.records[0].passed, without.passed, "BOS" in str(without)) == (True, False, True)
    assert lc.check_golden(base, lambda ids: WithBos()(torch.tensor([ids])), bos_token_id=TOKENS[0])


def test_a_damaged_base_file_is_refused(tmp_path):
    whole = write_base_file(tmp_path / "base", PROMPTS, LOGITS).read_bytes()
    for content, message in [(whole[:-2], "truncated"), (whole + b"x", "damaged"), (whole[:12], "header")]:
        (tmp_path / "broken").write_bytes(content)
        assert message in run("compare", "broken", "base").refusal
    write_base_file(tmp_path / "other", PROMPTS[::-1], LOGITS)
    assert "different tokens" in run("compare", "other", "base").refusal


def test_raw_logits_and_their_tokens():
    for name, row in (
        ("llamacpp-a", LOGITS[0, -1]),
        ("pytorch-a", LOGITS[0, -1] + 1e-6),
        ("pytorch-b", LOGITS[1, -1]),
    ):
        row.numpy().tofile(f"{name}.bin")
        np.array(PROMPTS[name.endswith("b")], np.int32).tofile(f"{name}-tokens.bin")
    assert run("compare", "llamacpp-a.bin", "pytorch-a.bin").status == 0
    assert "different tokens" in run("compare", "llamacpp-a.bin", "pytorch-b.bin").refusal
    assert "token ids" in run("compare", "llamacpp-a-tokens.bin", "pytorch-b-tokens.bin").refusal
    result = lc.check_golden("llamacpp-a.bin", model)
    assert (result.passed, result.records[0].worst_position) == (True, 19)
    torch.save(LOGITS[0, -1], "torch.bin")
    assert run("compare", "torch.bin", "llamacpp-a.bin").status == 0
