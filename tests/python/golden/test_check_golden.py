import weakref
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import logitcheck as lc
from logitcheck.formats import golden as golden_format
from support.commands import golden_records, write_json_lines
from support.model_like import peaked_logits

TABLE = peaked_logits(128, 64)
ASCII = SimpleNamespace(encode=lambda text: list(text.encode()))


@pytest.fixture(params=["golden.jsonl", "golden.safetensors"])
def golden(request, tmp_path):
    path = tmp_path / request.param
    assert lc.record_golden(path, TABLE.__getitem__, ASCII, ["a short one", "and a longer one"]) == [11, 16]
    return path


@pytest.mark.parametrize(
    "wrap",
    [
        lambda logits: logits[None].requires_grad_(),
        lambda logits: np.asfortranarray(logits.numpy()),
        lambda logits: {"logits": logits},
        lambda logits: SimpleNamespace(logits=logits),
        lambda logits: torch.cat([logits, logits - 30], dim=-1),
        lambda logits: jnp.asarray(logits.numpy(), jnp.bfloat16),
    ],
)
def test_a_function_may_return_any_kind_of_array(golden, wrap):
    assert lc.check_golden(golden, lambda tokens: wrap(TABLE[tokens]))
    assert not lc.check_golden(golden, lambda tokens: wrap(TABLE[tokens].roll(1, 0)))


def test_a_module_runs_on_its_device_in_eval_mode_and_keeps_its_own(golden, device):
    module = torch.nn.Sequential(torch.nn.Embedding.from_pretrained(TABLE), torch.nn.Dropout(0.5)).to(device)
    result = lc.check_golden(golden, module, max_kl_div=1e-9)
    assert result.passed, result
    assert module[1].training


def test_a_fingerprint_cannot_be_cut(tmp_path):
    lc.record_golden(tmp_path / "golden.safetensors", TABLE.__getitem__, ASCII, ["text"])
    with pytest.raises(ValueError, match="fingerprint of 64 columns, which cannot be cut"):
        lc.check_golden(tmp_path / "golden.safetensors", lambda tokens: TABLE[tokens, :60])


def test_one_record_of_each_file_is_in_memory_at_a_time(tmp_path, monkeypatch):
    stack_rows, storages, alive = golden_format.stack_rows, [], []

    def watch(*arguments):
        alive.append(sum(storage() is not None for storage in storages))
        logits = stack_rows(*arguments)
        storages.append(weakref.ref(logits.untyped_storage()))
        return logits

    monkeypatch.setattr(golden_format, "stack_rows", watch)
    path = write_json_lines(tmp_path / "golden.jsonl", golden_records())
    assert lc.check_golden(path, write_json_lines(tmp_path / "actual.jsonl", golden_records()), atol=0)
    assert alive == [0, 1] * 3


def test_a_tokenizer_shows_the_tokens_as_text(golden):
    tokenizer = SimpleNamespace(decode=lambda ids: f"word{ids[0]}")
    top = lc.check_golden(golden, TABLE.__getitem__, tokenizer=tokenizer).records[0].top_tokens.golden[0]
    assert top.text == f"word{top.id}"
