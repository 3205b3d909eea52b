"""Dims strings, and the rules that override them."""

import pytest

from logitcheck.checks.dumps.read.dims import Split, parse_dims
from logitcheck.checks.dumps.read.overrides import read_override_config
from support.dump_runs import is_exact
from support.model_like import noise


@pytest.mark.parametrize(
    ("spellings", "splits"),
    [
        (["t h(tp)", "t h[tp]", "t h[tp:sharded]", " t  h(natural,tp) "], [Split(1, "tp")]),
        (["t h(tp,partial)", "t h(partial,tp)", "t h[tp:partial+sharded]"], [Split(1, "tp", partial=True)]),
        (["b s(cp,zigzag) h", "b s[cp:zigzag] h", "b s(cp:zigzag) h"], [Split(1, "cp", zigzag=True)]),
        (["s[cp:zigzag,sp] h", "s(cp:zigzag,sp) h"], [Split(0, "sp"), Split(0, "cp", zigzag=True)]),
        (["t h", "t h # tp:replicated", "t(natural) h"], []),
    ],
)
def test_both_grammars_mean_the_same(spellings, splits):
    for text in spellings:
        assert list(parse_dims(text).splits) == splits


def test_fused_axes_and_declarations():
    dims = parse_dims("1 t (n*d)[attn_tp] 1 # cp:replicated dp:=attn_dp")
    assert (dims.axes, dims.replicated, dims.dp_axis) == (((), ("t",), ("n", "d"), ()), ("cp",), "attn_dp")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "names no axis"),
        ("t t", "'t' occurs twice"),
        ("n (n*d)", "'n' occurs twice"),
        ("t h(tp, partial)", "without spaces"),
        ("1(tp)", "cannot read"),
        ("h[]", "not a parallel axis"),
        ("h(xp)", "not a parallel axis"),
        ("h[tp:sum]", "'sum' is not one of"),
        ("h[tp,tp]", "'tp' occurs twice"),
        ("s(cp,sp,zigzag)", "several parallel axes"),
        ("s(cp,zigzag,natural)", "neither natural"),
        ("h(cp,zigzag)", "only s and t"),
        ("h[tp] # tp:replicated", "'tp' occurs twice"),
        ("h # tp", "neither AXIS:replicated"),
        ("h # dp:=edp dp:=attn_dp", "occurs twice"),
    ],
)
def test_bad_dims_name_their_fault(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_dims(text)


def test_overrides_apply_in_a_fixed_order(runs, tmp_path):
    for name in ("mlp_up", "down", "q"):
        runs.baseline.dump(name, noise(4, 8))
        runs.target.spread(name, noise(4, 8).chunk(2, 1), "t h(tp,partial)")
    config = tmp_path / "rules.yaml"
    config.write_text(
        "overrides:\n- {match: '.', dims: 'h t', side: baseline}\n- {match: '.', dims: 't h(tp)'}"
    )
    status, records = runs.records(
        *("--override-config", config, "--override-target-dims", "up:t h(tp,partial)"),
        *("--override-baseline-dims", "down:t h", "--override-dims", " up : t h[tp:sharded] "),
    )
    verdicts = {record["name"]: record["verdict"] for record in records if "tags" in record}
    assert (status, verdicts) == (1, {"mlp_up": "passed", "down": "passed", "q": "failed"})
    assert is_exact(runs.named("q", override_dims="q:t h(tp)"))


RULES = (
    'overrides:\n  - match: no  # a name, not a boolean\n    dims: "t h # dp:=attn_dp"\n    side: target\n'
)


@pytest.mark.parametrize(
    "data",
    [RULES.encode(), RULES.encode("utf-8-sig"), RULES.encode("utf-16"), RULES.replace("\n", "\r\n").encode()],
)
def test_yaml_as_people_save_it(tmp_path, data):
    (path := tmp_path / "rules.yaml").write_bytes(data)
    [rule] = read_override_config(path)
    assert (rule.pattern.pattern, rule.dims.dp_axis, rule.side) == ("no", "attn_dp", "target")


@pytest.mark.parametrize("text", ["", "# nothing yet\n", "---\n", "overrides:\n", "overrides: []", "{}"])
def test_yaml_may_be_empty(tmp_path, text):
    (path := tmp_path / "rules.yaml").write_text(text)
    assert read_override_config(path) == []


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("override: []", "line 1: unknown key 'override'"),
        ("- match: a", "line 1: expected a mapping"),
        ("overrides: x", "must be a list"),
        ("overrides:\n- match: a\n  dim: t", "line 3: unknown key 'dim'"),
        ("overrides:\n- match: a", "line 2: this rule has no dims"),
        ("overrides:\n- match: a\n  dims: t\n  dims: s", "line 4: dims is given twice"),
        ("overrides:\n- match: a\n  dims: [t, h]", "line 3: dims must be text"),
        ("overrides:\n- match: a\n  dims: t h # dp:=attn_dp", "line 3: YAML reads the # as a comment"),
        ("overrides:\n- {match: a, dims: t, side: left}", "side must be one of"),
        ("overrides:\n- {match: '(', dims: t}", "not a regular expression"),
        ("overrides:\n- {match: a, dims: t t}", "occurs twice"),
        ("overrides:\n\t- match: a", "line 2: not valid YAML"),
        ("overrides: \0", "not valid YAML"),
        pytest.param("#" * (1 << 21), "larger than 1 MiB", id="huge"),
    ],
)
def test_bad_yaml_is_refused_with_its_line(runs, tmp_path, text, cause):
    (path := tmp_path / "rules.yaml").write_text(text)
    assert cause in runs.command("--override-config", path).refusal
