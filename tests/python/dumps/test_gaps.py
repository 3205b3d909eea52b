"""What was not compared makes a run incomplete, unless what follows from it was compared."""

import inspect
import re
import shlex
import subprocess

import pytest
import torch
import transformers
from torch import nn

import logitcheck as lc
from support.environments import installed
from support.model_like import noise

HIDDEN = noise(32, 64)


def cut_tokens(runs):
    runs.both("h", HIDDEN, HIDDEN[:30], "t h")


def later_steps(runs):
    runs.both("h", 1)
    runs.target.dump("h", 2, step=1)


def shards_without_dims(runs):
    runs.baseline.dump("h", HIDDEN)
    runs.target.spread("h", HIDDEN.chunk(2, 1))
    runs.both("after", HIDDEN)


def a_lone_shard(runs):
    runs.both("h", HIDDEN, dims="t h[tp]", at={"tp": (0, 2)})


def a_last_value_of_the_target(runs):
    runs.target.dump("layers.1.output", HIDDEN)


def a_last_value_of_the_baseline(runs):
    runs.baseline.dump("layers.1.output", HIDDEN)


GAPS = [
    cut_tokens,
    later_steps,
    shards_without_dims,
    a_lone_shard,
    a_last_value_of_the_target,
    a_last_value_of_the_baseline,
]


@pytest.mark.parametrize("write", GAPS)
def test_a_gap_is_incomplete_and_gives_the_flags_that_leave_it_out(runs, write):
    runs.both("first", HIDDEN)
    write(runs)
    result = runs.compare()
    [gap] = result.unseen
    assert (result.status, bool(result), result.warnings) == ("incomplete", False, [])
    assert result.headline.startswith("INCOMPLETE")
    status, records = runs.records()
    assert (status, records[-1]["verdict"], records[-1]["unseen"]) == (3, "incomplete", [gap])
    ways = re.fullmatch(".*to leave it out, give (.*) or (.*)", gap).groups()
    assert [runs.command(*shlex.split(way)).status for way in ways] == [0, 0]
    assert runs.command("--strict").status == 1
    assert runs.compare(limits=lc.Limits(rel_diff=1e-3)).status == "incomplete"
    assert runs.compare(diff_threshold=1e-3).resolution[-1].startswith("left out on purpose")


def test_a_difference_outranks_a_gap(runs):
    runs.both("h", HIDDEN, -HIDDEN[:30], "t h")
    outcome = runs.command()
    assert (outcome.status, "Not seen" in outcome.words) == (1, True)


@pytest.mark.parametrize("side", ["baseline", "target"])
@pytest.mark.parametrize(
    ("lone", "follower", "value", "is_covered"),
    [
        ("mlp.up", {"name": "mlp"}, HIDDEN, True),
        ("grad__mlp", {"name": "grad__attention"}, HIDDEN, True),
        ("output.hidden_states.0", {"name": "output.logits"}, HIDDEN, True),
        ("output.loss", {"name": "output.logits"}, HIDDEN, False),
        ("grad__param__w", {"name": "grad__attention"}, HIDDEN, False),
        ("mlp.up", {"name": "grad__first"}, HIDDEN, False),
        ("mlp.up", {"name": "param__w"}, HIDDEN, False),
        ("mlp.up", {"name": "loss"}, torch.tensor(2.5), False),
        ("mlp.up", {"name": "ids"}, torch.arange(32), False),
        ("mlp.up", {"name": "mlp", "step": 1}, HIDDEN, False),
    ],
)
def test_a_lone_value_is_covered_only_by_what_can_follow_from_it(
    runs, side, lone, follower, value, is_covered
):
    runs.both("first", HIDDEN)
    getattr(runs, side).dump(lone, HIDDEN)
    runs.both(x=value, **follower)
    assert runs.compare().status == ("passed" if is_covered else "incomplete")
    assert runs.compare(strict=True).passed == is_covered


def test_a_follower_that_may_fail_covers_nothing(runs):
    runs.both("first", HIDDEN)
    runs.baseline.dump("lone", HIDDEN)
    runs.both("last", HIDDEN, -HIDDEN)
    assert runs.compare(allow_failed_pattern="last").status == "incomplete"


class Opaque:
    def __init__(self, value):
        self._value = value


class Boxing(nn.Module):
    def forward(self, x):
        return Opaque(x)


class Unboxing(nn.Module):
    def forward(self, box):
        return 2 * box._value


@pytest.mark.parametrize(
    ("modules", "options", "words"),
    [
        ([Boxing(), Unboxing()], {}, None),
        ([Boxing()], {}, "1.output, output: the baseline's Dumper could not record this"),
        ([], {"gradients": True}, "grad__all"),
        ([], {"parameter_gradients": True}, "grad__param__all"),
    ],
)
def test_what_the_dumper_could_not_record_is_a_gap_unless_it_is_covered(tmp_path, modules, options, words):
    model = nn.Sequential(nn.Linear(64, 8), *modules)
    for name in "ab":
        with pytest.warns(lc.WeakCheckWarning), lc.Dumper(model, tmp_path / name, **options):
            model(HIDDEN)
    result = lc.compare_dumps(tmp_path / "a", tmp_path / "b")
    assert result.status == ("incomplete" if words else "passed")
    assert all(gap.startswith(words) for gap in result.unseen)
    assert lc.compare_dumps(tmp_path / "a", tmp_path / "b", allow_skipped_pattern=".*all|.*output")


def run_llama(folder, name):
    """As a Dumper does it, in an environment that need not have ours."""
    import itertools
    import os

    import torch
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=128, **sizes)).eval()
    torch.manual_seed(0)
    for _, weight in sorted(model.named_parameters()):
        weight.data.normal_(0, 0.1)
    os.mkdir(f"{folder}/{name}")
    numbers = itertools.count(1)

    def save(path, value):
        if isinstance(value, torch.Tensor):
            tags = f"step=0___rank=0___dump_index={next(numbers)}___name=non_intrusive__{path.lstrip('.')}"
            torch.save({"value": value.detach(), "meta": {}}, f"{folder}/{name}/{tags}.pt")
        elif isinstance(value, dict | tuple):
            for key, part in value.items() if isinstance(value, dict) else enumerate(value):
                save(f"{path}.{key}", part)

    for own, module in model.named_modules():
        module.register_forward_hook(lambda _, __, output, own=own: save(f"{own}.output", output))
    model(torch.arange(48).view(2, 24))


@pytest.mark.slow
def test_a_llama_passes_under_two_releases_of_transformers(tmp_path):
    script = f"{inspect.getsource(run_llama)}\nrun_llama({str(tmp_path)!r}, 'old')"
    subprocess.run([installed("old-transformers") / "bin/python", "-c", script], check=True)
    run_llama(tmp_path, "new")
    assert transformers.__version__ != "4.42.3"
    for sides in ("old", "new"), ("new", "old"):
        result = lc.compare_dumps(*(tmp_path / side for side in sides), strict=True)
        assert result.passed, str(result)
        assert "rotary_emb" in result.resolution[-1]


@pytest.mark.parametrize("options", [{}, {"diff_threshold": 1e-3}, {"compared_values": 0}])
def test_one_directory_on_both_sides_shows_nothing(runs, options):
    runs.baseline.dump("h", torch.ones(4, 8))
    result = lc.compare_dumps(runs.baseline.path, runs.target.path / ".." / "baseline", **options)
    assert result.status == "incomplete"
    assert "one directory" in result.unseen[0]
