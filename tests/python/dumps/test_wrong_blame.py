"""Failures that are not the fault of the module in which they first show."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn

import logitcheck as lc
from support.dump_runs import Run
from support.live_models import plain_pair
from support.model_like import noise, noisy

IDS = torch.arange(24).view(2, 12)
HIDDEN = noise(32, 64)


@pytest.fixture
def dump(tmp_path):
    def write(name, model, *steps, **options):
        with lc.Dumper(model, tmp_path / name, **options):
            for ids in steps:
                model(ids)
        return tmp_path / name

    return write


@pytest.mark.parametrize("modules", ["", "body"])
def test_another_text_is_the_cause_and_not_the_embedding(dump, modules):
    port, reference = plain_pair()
    other = IDS.clone()
    other[0, 9], other[1, 4] = 50, 51
    result = lc.compare_dumps(
        dump("a", reference, IDS, modules=modules), dump("b", port, other, modules=modules)
    )
    [cause] = result.causes
    assert (cause.kind, cause.evidence) == (
        "inputs",
        {"place": [1, 4], "baseline_id": 16, "id": 51, "step": 0},
    )
    assert "likely cause: the target read other tokens" in str(result)


def test_generated_tokens_that_part_ways_name_the_step_to_stop_at(dump):
    port, reference = plain_pair()
    runs = (
        dump("a", reference, *IDS.split([10, 1, 1], 1)),
        dump("b", port, IDS[:, :10], IDS[:, 10:11], IDS[:, :1]),
    )
    assert "--end-step 1" in lc.compare_dumps(*runs).causes[0].message
    assert lc.compare_dumps(*runs, end_step=1, strict=True)


def test_renumbered_ids_do_not_take_the_blame_for_a_later_fault(dump):
    port, reference = plain_pair()
    port.table.weight.data = port.table.weight.data.roll(1, 0)
    port.body[1] = nn.ReLU()
    result = lc.compare_dumps(dump("a", reference, IDS), dump("b", port, IDS + 1))
    assert result.first_divergence.label == "body.1.output"
    assert "inputs" not in [cause.kind for cause in result.causes]


def test_a_wild_noise_run_is_no_divergence_of_the_target(dump):
    port, reference = plain_pair(torch.bfloat16)
    runs = dump("a", reference, IDS), dump("b", port, IDS)
    result = lc.compare_dumps(*runs, noise_path=dump("c", port, IDS.flip(1)))
    assert (result.passed, result.causes) == (False, [])
    assert "the noise run read other tokens" in result.unseen[0]
    assert result.unseen[1].startswith("table.output, ")
    assert (result.status, result.first_divergence) == ("incomplete", None)


@pytest.mark.parametrize(
    ("sizes", "options", "status"),
    [
        ((0.01, 0.02, 0.04), {}, "passed"),
        ((0.01, 0.02, 0.04, 0.05), {}, "incomplete"),
        ((0.01, 0.02, 0.04, 0.05), {"diff_threshold": 1e-3}, "failed"),
        ((0.01, 0.02, 0.04, 0.1), {}, "failed"),
        ((0.04, 0.07, 0.12, 0.2), {}, "failed"),
    ],
)
def test_an_error_that_creeps_over_the_limit_asks_for_a_noise_run(runs, sizes, options, status):
    for layer, size in enumerate(sizes):
        runs.both(f"layers.{layer}", HIDDEN, noisy(HIDDEN, size).bfloat16())
    result = runs.compare(**options)
    assert result.status == status
    if status == "incomplete":
        assert result.unseen[0].startswith("layers.3: the error creeps past the limit")


@pytest.mark.parametrize("prefix", ["non_intrusive__", "grad__non_intrusive__"])
@pytest.mark.parametrize("with_weights", ["baseline", "target"])
def test_an_output_beside_attention_weights_keeps_its_partner(runs, tmp_path, prefix, with_weights):
    alone = runs.target if with_weights == "baseline" else runs.baseline
    floor = Run(tmp_path / "noise")
    for run in alone, floor:
        run.dump(f"{prefix}attn.output", HIDDEN)
    getattr(runs, with_weights).dump(f"{prefix}attn.output.0", -HIDDEN)
    getattr(runs, with_weights).dump(f"{prefix}attn.output.1", noise(4, 4))
    assert runs.compare().first_divergence.rel_diff == 2
    assert runs.compare(noise_path=floor.path).bundles[0].tensors.noise is not None


def test_the_page_shows_the_text_that_was_read(dump, monkeypatch):
    tokenizer = SimpleNamespace(decode=lambda ids: f" w{ids[0]}")
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda *_, **__: tokenizer)
    port, reference = plain_pair()
    result = lc.compare_dumps(dump("a", reference, IDS), dump("b", port, IDS), tokenizer="words")
    texts = [[word.text for word in passage.words] for passage in result.figures()[1].passages]
    assert sorted(texts) == [[f" w{token}" for token in ids] for ids in IDS.tolist()]
