"""The probes go where users go."""

import copy

import pytest
import torch
from benchmarks.models.families import FAMILIES, on_output, wrap
from benchmarks.models.tiny import VOCABULARY, tiny_model

import logitcheck as lc
from support.live_models import plain_pair

ATTENTION = "model.layers.1.self_attn"


def llama():
    parts, expected = FAMILIES["llama"].pair(torch.float32)
    return parts, parts.model, expected


def found(*models, **options):
    result = lc.check_model(*models, **options)
    return result.module, result.probe


def test_right_padding():
    _, actual, expected = llama()

    def padding_taken_to_be_on_the_left(forward, *args, attention_mask=None, **others):
        return forward(
            *args, attention_mask=None if attention_mask is None else attention_mask.sort().values, **others
        )

    wrap(actual.model, padding_taken_to_be_on_the_left)
    for other in (expected, None):
        assert "right-padded" in lc.check_model(actual, other, probes="padded", skip="left*").headline


def test_packed_documents():
    parts, actual, expected = llama()
    assert lc.check_model(actual, probes="packed").probes[0].status == "passed"
    parts.attention.change = lambda a: a.reveal(a.distance >= 0)
    for other in (expected, None):
        assert found(actual, other, probes="packed") == (ATTENTION, "packed")


def test_a_model_that_never_parts_documents_does_not_offer_it():
    actual = FAMILIES["port"].pair(torch.float32)[0].model
    wrap(actual, lambda forward, ids, attention_mask=None, **rest: forward(ids, torch.ones_like(ids), **rest))
    result = lc.check_model(actual, probes=["causal", "packed"])
    assert (result.passed, result.probes[1].status) == (True, "not run")


@pytest.mark.parametrize(
    "wrong",
    [lambda ids: torch.arange(ids.shape[1])[None], lambda ids: ids % 512, lambda ids: ids.clamp(max=2040)],
)
def test_position_ids_with_gaps_up_to_the_far_end(wrong):
    parts, actual, expected = llama()
    wrap(parts.rotary, lambda forward, x, position_ids: forward(x, wrong(position_ids)))
    assert found(actual, expected, probes=["short", "positions"]) == ("model.rotary_emb", "positions")


@pytest.mark.slow
def test_without_position_ids_the_whole_context_is_run():
    expected = tiny_model("llama", max_position_embeddings=400)
    actual = copy.deepcopy(expected)
    wrap(actual.model.rotary_emb, lambda forward, x, position_ids: forward(x, position_ids % 390))
    result = lc.check_model(actual, expected, call=lambda model, ids: model(ids), probes="positions")
    assert (result.module, result.position) == ("model.rotary_emb", 390)


@pytest.mark.parametrize("token", [0, 2, VOCABULARY - 1])
def test_special_and_last_ids(token):
    parts, actual, expected = llama()
    wrap(parts.embedding, lambda forward, ids: forward(ids) * (ids != token)[..., None])
    assert found(actual, expected, probes="special") == ("model.embed_tokens", "special")


@pytest.mark.parametrize("model_type", ["llama", "mamba"])
def test_a_reordered_cache(model_type):
    expected = tiny_model(model_type)
    actual = copy.deepcopy(expected)
    assert lc.check_model(actual, expected, probes="reordered")
    actual._reorder_cache = lambda cache, order: cache
    for other in (expected, None):
        result = lc.check_model(actual, other, probes="reordered")
        assert (result.status, "reordering the cache" in result.headline) == ("failed", True)


def test_a_second_call():
    actual, expected = plain_pair()

    def into_a_workspace(forward, hidden):
        held = vars(actual.body).setdefault("spaces", {})
        return held.setdefault(hidden.shape, torch.zeros_like(hidden)).add_(forward(hidden)).clone()

    wrap(actual.body, into_a_workspace)
    for other in (expected, None):
        assert found(actual, other, probes="repeated") == ("body", "repeated")


def test_a_second_backward_pass():
    actual, expected = plain_pair()

    def never_cleared(gradient):
        return vars(actual.body).setdefault("workspace", torch.zeros_like(gradient)).add_(gradient).clone()

    on_output(actual.body[1], lambda y: [y.requires_grad and y.register_hook(never_cleared), y.clone()][1])
    assert found(actual, expected, probes="backward") == ("body.1", "backward")


def test_backward_across_a_window():
    parts, expected = FAMILIES["phi3"].pair(torch.float32)

    def window_only_forward(a):
        windowed = a.attended().detach()
        a.reveal(a.distance >= 0)
        return windowed + (a.attended() - a.attended().detach())

    parts.attention.change = window_only_forward
    result = lc.check_model(parts.model, expected, probes="backward")
    assert (result.module, "backward across position 48" in result.headline) == (ATTENTION, True)


@pytest.mark.slow
def test_an_image_with_positions_of_one_dimension():
    import transformers

    torch.manual_seed(0)
    rotary = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e4}
    text = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rope_parameters": rotary}
    vision = {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 2}
    config = transformers.Qwen2VLConfig(
        text_config=text, vision_config=vision, image_token_id=5, vision_start_token_id=4
    )
    expected = transformers.Qwen2VLForConditionalGeneration(config).eval()
    ids = torch.tensor([[7, 4, *[5] * 6, *range(20, 31)]])
    inputs = {
        "input_ids": ids,
        "pixel_values": torch.randn(24, 24),
        "image_grid_thw": torch.tensor([[1, 4, 6]]),
    }
    inputs["mm_token_type_ids"] = (ids == 5).int()
    actual = copy.deepcopy(expected)
    assert lc.check_model(actual, expected, inputs=inputs, probes=[])
    flat = torch.arange(ids.shape[1]).expand(3, 1, -1)
    wrap(actual.model.language_model.rotary_emb, lambda forward, x, _: forward(x, flat))
    assert found(actual, expected, inputs=inputs, probes=[]) == ("model.language_model.rotary_emb", "inputs")


def test_a_beam_search_in_a_trace_is_refused_and_not_blamed(tmp_path):
    _, actual, expected = llama()
    with lc.trace(actual, tmp_path):
        actual.generate(torch.arange(3, 12)[None], num_beams=3, max_new_tokens=3)
    with pytest.raises(lc.InputError, match="as beam search does"):
        lc.check_model(lc.Trace.load(tmp_path), expected)


@pytest.mark.slow
def test_a_fault_at_one_position_of_a_batch_is_placed():
    parts, actual, expected = llama()
    on_output(parts.mlp, lambda y: y * (1 + 0.01 * (torch.arange(y.shape[1]) == 20))[:, None])
    assert lc.check_model(actual, expected, probes="batched").position == 20


class WithoutPositions(torch.nn.Module):
    """A port that takes a mask and no position ids."""

    def __init__(self, model, counts_padding=True, uses_mask=True):
        super().__init__()
        self.model, self.counts_padding, self.uses_mask = copy.deepcopy(model), counts_padding, uses_mask

    def forward(self, input_ids, attention_mask=None):
        is_counted = self.counts_padding or attention_mask is None
        positions = None if is_counted else (attention_mask.cumsum(-1) - 1).clamp(min=0)
        mask = attention_mask if self.uses_mask else torch.ones_like(input_ids)
        return self.model(input_ids, attention_mask=mask, position_ids=positions).logits


@pytest.mark.parametrize("counts_padding", [True, False])
def test_a_port_without_position_ids_must_neither_count_its_padding_nor_attend_to_it(counts_padding):
    reference = tiny_model("gpt2")
    result = lc.check_model(WithoutPositions(reference, counts_padding), reference, probes="padded")
    assert result.passed != counts_padding, str(result)
    assert ("skip='left-padded batch'" in " ".join(result.hints)) == counts_padding
    result = lc.check_model(WithoutPositions(reference, counts_padding, False), reference, probes="padded")
    assert result.module == "model.transformer.h.0.attn"
