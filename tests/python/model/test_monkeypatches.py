"""A patch to a library's code changes both models of one process, so their agreement proves nothing."""

import copy
from unittest import mock

import pytest
import torch
from benchmarks.models.tiny import tiny_model
from transformers.models.llama import modeling_llama

import logitcheck as lc


def no_rotation(q, k, *_):
    return q, k


PATCHES = {
    "modeling_llama.apply_rotary_pos_emb": (modeling_llama, "apply_rotary_pos_emb", no_rotation),
    "LlamaRMSNorm.forward": (modeling_llama.LlamaRMSNorm, "forward", lambda self, x: x * self.weight),
    "functional.silu": (torch.nn.functional, "silu", lambda x, inplace=False: x.relu()),
}


@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_that_both_sides_run_is_not_passed(name):
    expected = tiny_model("llama")
    with mock.patch.object(*PATCHES[name]):
        result = lc.check_model(copy.deepcopy(expected), expected, probes="short")
        assert result.status == "incomplete"
        assert f"skip={name!r}" in result.unseen[0]
        assert lc.check_model(copy.deepcopy(expected), expected, probes="short", skip=name)


@torch.library.custom_op("test_monkeypatches::doubled", mutates_args=())
def doubled(rows: torch.Tensor) -> torch.Tensor:
    return 2 * rows


class Doubling(torch.nn.Module):
    def forward(self, rows):
        return doubled(rows)


def test_a_function_that_its_decorator_turns_into_an_object_is_no_patch():
    assert lc.check_model(Doubling(), Doubling(), inputs=(torch.randn(8, 40),), probes=[])


def test_a_patch_inside_call_is_checked():
    def call(model, input_ids, **arguments):
        with mock.patch.object(modeling_llama, "apply_rotary_pos_emb", no_rotation):
            return model(input_ids, **arguments)

    expected = tiny_model("llama")
    result = lc.check_model(copy.deepcopy(expected), expected, probes="short", call=call)
    assert result.module == "model.layers.0.self_attn"
