import json
import math
import sys

import pytest
import torch

from support.commands import golden_records, json_lines, run, write_json_lines
from support.model_like import peaked_logits, true_kl

GOLDEN = golden_records()


@pytest.fixture
def actual():
    """A copy of the golden records, to damage."""
    return golden_records()


@pytest.fixture
def check(tmp_path):
    def write_and_check(actual, *flags, golden=GOLDEN):
        paths = (
            write_json_lines(tmp_path / "golden.jsonl", golden),
            write_json_lines(tmp_path / "actual.jsonl", actual),
        )
        return run("golden", "--golden_logits_path", paths[0], "--actual", paths[1], *flags)

    return write_and_check


def verdicts(outcome):
    assert outcome.json["passed"] == (outcome.status == 0)
    return [record["passed"] for record in outcome.json["records"]]


def one_record(*rows):
    return [{"prompt": "p", "tokens": [0] * len(rows), "logits": list(rows)}]


def test_equal_files_pass(check, actual):
    outcome = check(actual)
    assert outcome.status == 0
    assert outcome.out.endswith("PASSED: 3 records checked\n")


@pytest.mark.parametrize("flags", [[], ["--max_kl_div", 0.1], ["--atol", 0.1]])
def test_every_record_is_checked_and_each_failure_has_its_position(check, actual, flags):
    actual[0]["logits"][4, 7] = 25
    actual[2]["logits"][1, 7] = 15
    outcome = check(actual, "--json", *flags)
    assert verdicts(outcome) == [False, True, False]
    for index, position in ((0, 4), (2, 1)):
        record = outcome.json["records"][index]
        truth = true_kl(GOLDEN[index]["logits"], actual[index]["logits"])
        assert record["max_kl"] == pytest.approx(truth.max().item(), rel=1e-4)
        assert record["worst_position"] == record["gaps"]["largest_absolute"]["position"] == position


def test_the_kl_limit_is_strict_and_applies_alone(check, actual):
    actual[1]["logits"][3] *= 1.5
    largest = check(actual, "--json").json["comparison"]["max_kl"]
    assert check(actual, f"--max_kl_div={largest!r}").status == 1
    assert check(actual, f"--max-kl-div={largest * 1.000001!r}").status == 0


@pytest.mark.parametrize(
    ("golden", "actual", "flags", "status"),
    [
        ([0, 1], [5, 6], ["--max_kl_div", 1e-9], 0),
        ([0, 1], [5, 6], ["--max_kl_div", 1e-9, "--atol", 4.5], 1),
        ([0, 1], [5, 6], ["--atol", 5], 0),
        ([0, 4], [0, 2], ["--atol", 0, "--rtol", 0.5], 0),
        ([0, 2], [0, 4], ["--atol", 0, "--rtol", 0.5], 1),
        ([0, 1000], [0, 1000.005], ["--atol", 0], 0),
        ([0, 1000], [0, 1000.02], ["--atol", 0], 1),
        ([0, -math.inf], [0, -math.inf], ["--atol", 0, "--max_kl_div", 1e-9], 0),
        ([0, -math.inf], [0, -1e9], ["--atol", 1], 1),
        ([0, math.nan], [0, math.nan], ["--atol", 1], 1),
        ([0, math.nan], [0, math.nan], ["--max_kl_div", 1, "--clip_logits_epsilon", 1e-6], 1),
    ],
)
def test_the_allclose_rule_is_on_raw_logits(check, golden, actual, flags, status):
    assert verdicts(check(one_record(actual), "--json", *flags, golden=one_record(golden))) == [status == 0]


@pytest.mark.parametrize(
    ("position", "flags", "status"),
    [
        (0, ["--skip_first_token"], 0),
        (1, ["--skip_first_token"], 1),
        (9, ["--token_size", 9], 0),
        (9, ["--token_size", 10], 1),
        (9, ["--token_size", 9, "--skip-first-token"], 0),
        (19, ["--token_size", 0], 1),
        (6, ["--skip_token_ids", 6, 100], 0),
        (7, ["--skip_token_ids", 6, 100], 1),
    ],
)
def test_choosing_positions(check, actual, position, flags, status):
    actual[1]["logits"][position, 0] = math.nan
    outcome = check(actual, "--atol", 0.1, "--max_kl_div", 0.1, "--json", *flags)
    assert outcome.status == status
    assert status == 0 or outcome.json["records"][1]["worst_position"] == position


def test_clipping_floors_both_sides_and_renormalises(check, actual):
    actual[1]["logits"][:, :20] = -math.inf
    p, q = (side[1]["logits"].double().softmax(-1).clamp(min=1e-4) for side in (GOLDEN, actual))
    outcome = check(actual, "--clip_logits_epsilon", 1e-4, "--max_kl_div", 100, "--json")
    assert outcome.status == 0
    assert outcome.json["records"][0]["max_kl"] == 0
    assert outcome.json["records"][1]["max_kl"] == pytest.approx(
        true_kl(p.log(), q.log()).max().item(), rel=1e-4
    )


@pytest.mark.parametrize("flags", [[], ["--clip_logits_epsilon", 1e-8]])
def test_without_limits_the_profile_follows_the_dtype(check, flags):
    rounded = [{**record, "logits": record["logits"].bfloat16()} for record in GOLDEN]
    assert check(rounded, *flags).status == 1
    assert check(rounded, "--profile", "bfloat16", *flags).status == 0
    assert check([{**record, "dtype": "bfloat16"} for record in rounded], *flags).status == 0


def test_unequal_vocabularies_are_cut_and_the_mass_is_reported(check, actual):
    wider = [{**record, "logits": torch.nn.functional.pad(record["logits"], (0, 8))} for record in actual]
    mass = wider[1]["logits"].double().softmax(-1)[:, 40:].sum(-1).max().item()
    for side, outcome in (
        ("actual", check(wider, "--json", "--cut-mass", 0.5)),
        ("golden", check(actual, "--json", "--cut-mass", 0.5, golden=wider)),
    ):
        assert outcome.status == 0
        cut = {"side": side, "width": 48, "kept": 40, "largest_mass": pytest.approx(mass, rel=1e-4)}
        assert outcome.json["records"][1]["cut"] == cut
    assert "actual was cut from 48 columns to 40" in check(wider).words


def test_the_top_token_table(check):
    golden = [float(-token) for token in range(12)]
    actual = [-1.0, 0.0, *golden[2:9], -11.0, -10.0, -8.5]
    outcome = check(one_record(golden, actual), "--json", golden=one_record(golden, golden))
    top = outcome.json["records"][0]["top_tokens"]
    assert [(token["id"], token["logit"]) for token in top["actual"][::9]] == [(1, 0), (11, -8.5)]
    assert (top["position"], top["overlap_count"], top["rank_agreement_percentage"]) == (1, 9, 70)
    assert top["jaccard_similarity"] == 9 / 11


@pytest.mark.parametrize(
    ("change", "expected", "problem"),
    [
        (lambda records: records[:2], [True, True, False], "the actual file lacks this record"),
        (lambda records: records + records[:1], [True, True, True, False], "only the actual file"),
        (
            lambda records: [{**records[0], "tokens": [0, 1, 2, 9, 4]}, *records[1:]],
            [False, True, True],
            "position 3",
        ),
        (lambda records: records[1:] + records[:1], [False] * 3, "golden has 5 tokens, actual has 20"),
    ],
)
def test_other_inputs_never_pass(check, actual, change, expected, problem):
    assert verdicts(check(change(actual), "--json", "--token_size", 2)) == expected
    outcome = check(change(actual))
    assert outcome.status == 1
    assert problem in outcome.words
    assert outcome.out.splitlines()[-1].startswith("FAILED")
    assert "PASSED" not in outcome.out


def test_a_failure_beside_an_unmatched_record_keeps_its_number_and_is_drawn(check, actual, tmp_path):
    actual[0]["tokens"][0] = 9
    actual[1]["logits"][10:] *= -1
    outcome = check(actual, "--plot", tmp_path / "plot.png")
    assert 'sequence 1 "prompt 1", position 1' in outcome.words
    assert "of 3 records, 1 beyond the limits and 1 not comparable" in outcome.words
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_diagnosis_is_given(check):
    outcome = check([{**record, "logits": record["logits"] / 8} for record in GOLDEN], "--atol", 0.1)
    assert "Likely cause (scale)" in outcome.out


def test_maxtext_output_layouts(tmp_path):
    golden, output = write_json_lines(tmp_path / "golden.jsonl", GOLDEN), tmp_path / "output.jsonl"
    output.write_text(json_lines([GOLDEN]))
    assert run("golden", "--golden_logits_path", golden, "--actual", output).status == 0
    output.write_text(
        json_lines([[{"mt_logits": peaked_logits(4, 9), "hf_logits": peaked_logits(4, 9, seed=1)}]])
    )
    outcome = run("golden", "--golden_logits_path", output, "--actual", output, "--max_kl_div", 0.1)
    assert outcome.status == 1
    assert "has no token ids" in outcome.words


def test_prompts_are_printed_as_text_within_80_columns(check, actual):
    for record, prompt in zip(actual, ["\x1b[2J[/bold]\n", "東京" * 99, "\ud800"], strict=True):
        record["prompt"] = prompt
    outcome = check(
        [{**record, "logits": -record["logits"]} for record in actual], "--verbose", golden=actual
    )
    assert r"\x1b[2J[/bold]\n" in outcome.out
    assert all(
        line.isprintable() and len(line) + line.count("東") * 2 <= 80 for line in outcome.out.splitlines()
    )
    assert outcome.out.count("top tokens at position") == 3


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (
            ["--token_size", 1, "--skip_first_token"],
            "record 0: token_size, skip_first_token and skip_token_ids leave",
        ),
        (["--token_size", -1], "token_size must be"),
        (["--rtol", 0.1], "only together with atol"),
        (["--max_kl_div", 0], "strictly below"),
        (["--atol", "inf"], "finite"),
        (["--clip_logits_epsilon", 1], "not below 1"),
        (["--dtype", "bfloat16"], "need --model"),
    ],
)
def test_refusals(check, actual, flags, cause):
    assert cause in check(actual, *flags).refusal


def test_one_column_is_not_a_distribution(check, actual):
    assert "one column" in check([{**record, "logits": record["logits"][:, :1]} for record in actual]).refusal


PORT = """
import json, sys
import numpy as np

print("loading the port")
LOGITS = {{len(record["tokens"]): record["logits"] for record in map(json.loads, open("golden.jsonl"))}}

def forward(tokens):
    print("running")
    {body}
"""


@pytest.fixture
def check_port(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_json_lines(tmp_path / "golden.jsonl", GOLDEN)

    def write_and_check(body, spec="my_port:forward"):
        (tmp_path / "my_port.py").write_text(PORT.format(body=body))
        return run("golden", "--golden-logits-path", "golden.jsonl", "--callable", spec, "--json")

    yield write_and_check
    sys.modules.pop("my_port", None)


@pytest.mark.parametrize("spec", ["my_port:forward", "./my_port.py:forward"])
def test_a_callable_that_prints_leaves_the_json_whole(check_port, spec):
    outcome = check_port("return np.array([LOGITS[len(tokens)]])", spec)
    assert verdicts(outcome) == [True] * 3
    assert json.loads(outcome.out)["notes"] == ["actual was rounded from float64 to float32"]


@pytest.mark.parametrize(
    ("body", "spec", "cause"),
    [
        ("sys.exit(0)", "my_port:forward", "unexpected SystemExit"),
        ("raise ValueError('in the port')", "my_port:forward", "my_port.py"),
        ("return None", "my_port:forward", "returned a NoneType"),
        ("return np.ones((1, 40))", "my_port:forward", "5 tokens but the logits have shape"),
        ("pass", "my_port:backward", "no function 'backward'"),
        ("pass", "absent:forward", "No module named 'absent'"),
        ("pass", "my_port", "module:function"),
    ],
)
def test_a_broken_callable_is_not_a_verdict(check_port, body, spec, cause):
    outcome = check_port(body, spec)
    assert (outcome.status, outcome.out) == (2, "")
    assert cause in outcome.err
