"""The lines that made a wrong value, the argument that a caller got wrong, and further faults."""

import linecache

import pytest
import torch
from benchmarks.models.families import FAMILIES, on_output
from torch import nn

import logitcheck as lc
from logitcheck.report.text import number
from support.live_models import plain_pair
from support.slow import mostly_slow


class Mixer(nn.Module):
    def __init__(self, body, fault=None):
        super().__init__()
        self.up, self.down, self.shift, self.fault = body[0], body[2], Shift(), fault

    def forward(self, hidden):
        wide = self.up(hidden)
        centred = wide - wide.mean(-1, keepdim=True)
        gate = torch.sigmoid(centred * (1.1 if self.fault == "slope" else 1))
        gated = wide * gate
        ramp = gated.cumsum(1) / (9 if self.fault == "argument" else 10)
        shifted = self.shift(gated, offset=ramp)
        return self.down(shifted)


class Shift(nn.Module):
    def forward(self, hidden, offset):
        return hidden + offset


def checked(fault, dtype=torch.float32):
    actual, expected = plain_pair(dtype)
    actual.body, expected.body = Mixer(actual.body, fault), Mixer(expected.body)
    return lc.check_model(actual, expected, probes="short")


def quoted(result):
    return [linecache.getline(*place).strip() for place in result.source]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_faulty_line_comes_first(dtype):
    result = checked("slope", dtype)
    assert (result.module, quoted(result)[0][:20]) == ("body", "gate = torch.sigmoid")
    assert len(result.source) <= 8
    assert f"test_source.py:{result.source[0][1]}" in str(result)
    assert result.to_dict()["source"][0] == [__file__, result.source[0][1]]


def test_the_caller_is_blamed_for_a_wrong_argument():
    result = checked("argument")
    assert (result.module, result.faults[0].argument) == ("body", "offset")
    assert quoted(result)[0].startswith("ramp = ")
    assert "shifted = self.shift(gated, offset=ramp)" in quoted(result)
    assert "What it passes to body.shift as `offset`" in result.details[0]


def test_a_pass_names_no_line():
    assert checked(None).source == []


@pytest.mark.parametrize("family", ["llama", "port"])
@pytest.mark.parametrize("first", mostly_slow([lambda y: 1.02 * y, lambda y: y.flip(-1)], 2))
def test_a_second_fault_is_found_behind_the_first(family, first):
    parts, expected = FAMILIES[family].pair(torch.float32)
    names = [name for name, _ in parts.model.named_modules() if name.endswith((".mlp", ".feed"))][:2]
    on_output(parts.model.get_submodule(names[0]), first)
    assert len(lc.check_model(parts.model, expected, probes="short").faults) == 1
    on_output(parts.model.get_submodule(names[1]), lambda y: 1.01 * y)
    result = lc.check_model(parts.model, expected, probes="short")
    assert [fault.module for fault in result.faults] == names, str(result)
    assert f"Another fault: {names[1]} is wrong" in str(result)
    assert result.expected_module == "model.layers.0.mlp"


def test_a_fault_of_every_layer_shows_its_lines_once_and_the_table_has_its_figures():
    parts, expected = FAMILIES["llama"].pair(torch.float32)
    for layer in parts.model.model.layers:
        on_output(layer.mlp, lambda y: y.flip(-1))
    result = lc.check_model(parts.model, expected, probes="short")
    first, second, *_ = result.faults
    assert first.lines == second.lines != []
    assert str(result).count(f".py:{first.lines[0].line}:") == 1
    row = next(module for module in result.modules if not module.passed)
    assert row.name == result.module
    assert f"gives {number(row.floor)}." in result.details[0]


def test_an_activation_before_a_layer_of_zeros_is_blamed_and_not_that_layer():
    actual, expected = plain_pair()
    for model in (actual, expected):
        nn.init.zeros_(model.body[2].weight)
    actual.body[1] = nn.Tanh()
    assert lc.check_model(actual, expected).module == "body.1"


def test_older_weights_are_not_called_a_multiple():
    actual, expected = plain_pair()
    actual.body[0].weight.data += 1e-3 * torch.randn(32, 16)
    result = lc.check_model(actual, expected, probes="short")
    assert (result.module, result.weights[0].kind, result.causes[0].kind) == ("body.0", "values", "weights")


def test_weights_that_differ_are_no_cause_unless_they_explain_the_error():
    actual, expected = plain_pair()
    actual.body[0].weight.data *= 1.001
    on_output(actual.body[0], lambda y: y + 0.05)
    result = lc.check_model(actual, expected, probes="short")
    assert (result.module, result.causes) == ("body.0", [])
