"""A program that follows the released manual keeps working. What the manual did not show may change."""

import argparse
import inspect
import json
import pkgutil
from importlib.metadata import distribution
from pathlib import Path

import pytest
import torch

import logitcheck as lc
from logitcheck.cli import _build_parser
from support.commands import run
from support.model_like import model_like
from support.stored_model import PROMPTS, TOKENIZER, StoredModel, dump

RELEASED = Path(__file__).parent / "e24748a"
CALLS = [line for line in (RELEASED / "calls.txt").read_text().splitlines() if line[:1] not in ("", "#")]

VERDICT = "passed gates causes warnings hints coverage"
COMPARISON = (
    f"{VERDICT} mean_kl median_kl p99_kl max_kl top1_agreement worst targets is_lower_bound covered_mass"
)
RECORD = (
    "index prompt passed problem positions mean_kl max_kl worst_position worst_input_token top_tokens gaps "
    "cut coverage"
)
METRICS = (
    "kl k3_kl chi2_token rollout_probs_diff_mean rollout_probs_diff_max rollout_is_eff_sample_size "
    "token_mult_prob_error gen_kl_error policy_kl_error logprob_abs_diff_mean logprob_abs_diff_max "
    "train_rollout_logprob_abs_diff sequence_k3_kl sequence_kl token_count sequence_count "
    "outside_support_count outside_support_share sentinel_count sentinel_share non_finite_count"
)


def lacks(value, names):
    """The keys or attributes that are missing."""
    has = value.__contains__ if isinstance(value, dict) else lambda name: hasattr(value, name)
    return [name for name in names.split() if not has(name)]


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.partition("(")[0])
def test_each_call_takes_what_the_manual_showed(call):
    name, _, parameters = call.removesuffix(")").partition("(")
    shown = inspect.signature(eval(f"lambda {parameters}: None", {"torch": torch})).parameters.values()
    today = inspect.signature(pkgutil.resolve_name(f"logitcheck.{name}"))
    named = [each for each in shown if each.kind != each.VAR_KEYWORD]
    by_place = [each for each in named if each.kind != each.KEYWORD_ONLY]
    by_name = [each for each in named if each.kind != each.POSITIONAL_ONLY]

    def bind(given):
        keywords = {each.name: each for each in given if each not in by_place}
        return today.bind(*(each for each in given if each in by_place), **keywords).arguments

    bind([each for each in named if each.default is each.empty])
    bound = bind(named)
    for each in by_name:
        assert bound[each.name] is each
        assert each.default in (..., each.empty, today.parameters[each.name].default)
    if len(named) < len(shown):
        today.bind(*by_place, any_other_keyword=None)


def test_the_classes_that_programs_name_or_catch():
    assert not lacks(lc, "Result Gate Cause Comparison ModelResult GoldenResult DumpComparison")
    assert issubclass(lc.InputError, ValueError)
    assert issubclass(lc.WeakCheckWarning, Warning)
    assert issubclass(lc.Limits, dict)


def test_results_keep_their_fields():
    logits, ids = model_like(2, 16, 50), torch.zeros(2, 16, dtype=torch.int64)
    result = lc.compare(2 * logits, logits, targets=ids)
    top = lc.topk_logprobs(logits, 3)
    for value, names in [
        (lc.token_stats(logits), "logsumexp entropy logprob rank top_logprobs top_ids"),
        (top, "values indices"),
        (lc.pair_stats(logits, logits), "kl p q"),
        (result, f"{COMPARISON} headline summary tightest limits kl logprob_gap baseline_kl mask notes"),
        (result.gates[0], "name value limit passed"),
        (result.causes[0], "kind message evidence"),
        (result.coverage, "rows limits values cut_mass"),
        (lc.fingerprint(logits), "top_ids top_logprobs logsumexp entropy range_logprobs"),
        (lc.fingerprint(logits), "targets target_logprobs tokens"),
        (lc.TopLogprobs(top.indices, top.values), "left_out target_known"),
        (lc.MismatchMonitor().compute(), METRICS),
        (lc.build_info(), "cpu_isa cpu_isas_available cuda_archs cuda_toolkit"),
    ]:
        assert not lacks(value, names)


def test_the_flags_keep_their_arguments_and_choices():
    """The manual refers to --help for the flags, so these are all that it listed."""
    (commands,) = (each for each in _build_parser()._actions if isinstance(each, argparse._SubParsersAction))
    for line, (count, choices) in json.loads((RELEASED / "flags.json").read_text()).items():
        command, flag = line.split()
        today = commands.choices[command]._option_string_actions[flag]
        assert today.nargs == count, line
        assert set(choices) <= set(today.choices or choices), line


@pytest.mark.parametrize(("scale", "status"), [(1, 0), (2, 1)])
def test_compare_and_golden_keep_their_statuses_and_json_keys(scale, status, tmp_path):
    actual, stored = tmp_path / "actual.safetensors", RELEASED / "golden.safetensors"
    lc.record_golden(actual, StoredModel(scale), TOKENIZER, PROMPTS)
    compared = run("compare", actual, stored, "--json")
    checked = run("golden", "--golden_logits_path", stored, "--actual", actual, "--json")
    assert (compared.status, checked.status) == (status, status)
    assert not lacks(compared.json, f"{COMPARISON} inputs notes")
    assert not lacks(checked.json, f"{VERDICT} comparison records")
    assert not lacks(checked.json["comparison"], COMPARISON)
    assert not lacks(checked.json["records"][0], RECORD)
    assert run("compare", tmp_path / "absent", stored).status == 2


@pytest.mark.parametrize(("scale", "status"), [(1, 0), (2, 1)])
def test_dumps_keeps_its_statuses_and_records(scale, status, tmp_path):
    paths = ["--baseline-path", RELEASED / "dumps", "--target-path", dump(StoredModel(scale), tmp_path)]
    outcome = run("dumps", *paths, "--output-format", "json")
    config, *_, bundle, summary = map(json.loads, outcome.out.splitlines())
    assert outcome.status == status
    assert not lacks(config, "type config")
    assert not lacks(bundle, "type name baseline target diff paired_by logits")
    assert not lacks(bundle["target"], "shape dtype stats")
    assert not lacks(bundle["diff"], "rel_diff max_abs_diff mean_abs_diff passed")
    assert not lacks(summary, "type total passed failed skipped")


def test_the_entry_points_load():
    points = distribution("logitcheck").entry_points
    assert {point.value for point in points} == {"logitcheck.cli:main", "logitcheck.testing.plugin"}
    assert all(point.load() for point in points)
