"""Programs written against a released commit, and the files that it stored, keep working."""

import json
from importlib.metadata import distribution
from pathlib import Path

import pytest

import logitcheck as lc
from support import surface

RELEASED = Path(__file__).parent / "a40ed6b"


def released(part):
    return json.loads((RELEASED / f"{part}.json").read_text())


def positional(parameters):
    return [name for name, kind, _ in parameters if kind.startswith("POSITIONAL")]


def test_every_call_that_was_valid_still_is():
    today = surface.signatures()
    for name, before in released("signatures").items():
        assert name in today
        now = today[name]
        assert positional(now)[: len(positional(before))] == positional(before), name
        named, var_kinds = [p for p in before if "VAR" not in p[1]], {p[1] for p in before if "VAR" in p[1]}
        assert all(parameter in now for parameter in named), name
        assert var_kinds <= {kind for _, kind, _ in now}, name
        assert all("VAR" in p[1] or p[2] is not None for p in now if p not in before), name


def test_the_operators_keep_their_schemas():
    assert released("schemas").items() <= surface.schemas().items()


def test_the_flags_keep_their_arguments_defaults_and_choices():
    today = surface.flags()
    for flag, (count, default, choices) in released("flags").items():
        assert today[flag][:2] == [count, default], flag
        assert set(choices) <= set(today[flag][2]), flag


def test_the_commands_keep_their_statuses_and_json_keys(tmp_path):
    today = surface.outcomes(RELEASED, tmp_path)
    for case, (status, keys) in released("outcomes").items():
        assert today[case][0] == status, case
        assert set(keys) <= set(today[case][1]), case


def test_the_entry_points_load():
    points = distribution("logitcheck").entry_points
    assert {point.value for point in points} == {"logitcheck.cli:main", "logitcheck.testing.plugin"}
    assert all(point.load() for point in points)


@pytest.mark.parametrize("name", ["golden.jsonl", "golden.jsonl.gz", "golden.safetensors"])
def test_stored_goldens_open_whole(name):
    result = lc.check_golden(RELEASED / name, surface.StoredModel())
    assert result.passed
    assert [(record.prompt, record.positions) for record in result.records] == [
        (prompt, len(prompt)) for prompt in surface.PROMPTS
    ]
    assert not lc.check_golden(RELEASED / name, surface.StoredModel(1.01))


def test_stored_dumps_pair_up_with_new_ones(tmp_path):
    result = lc.compare_dumps(RELEASED / "dumps", surface.dump(surface.StoredModel(), tmp_path), strict=True)
    assert result.passed
    assert [bundle.rel_diff for bundle in result.bundles] == [0, 0]
