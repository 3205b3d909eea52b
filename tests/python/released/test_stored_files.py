"""The files that each release stored keep opening. Each folder is named after the commit that wrote it."""

from pathlib import Path

import pytest

import logitcheck as lc
from support.stored_model import PROMPTS, StoredModel, dump

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    ("name", "unscored"),
    [
        ("a40ed6b/golden.jsonl", 0),
        ("a40ed6b/golden.jsonl.gz", 0),
        ("a40ed6b/golden.safetensors", 0),
        ("e24748a/golden.jsonl", 0),
        ("e24748a/golden.safetensors", 0),
        ("e24748a/top-logprobs.safetensors", 1),
    ],
)
def test_stored_goldens_open_whole(name, unscored):
    result = lc.check_golden(HERE / name, StoredModel())
    assert result.passed
    assert [(record.prompt, record.positions) for record in result.records] == [
        (prompt, len(prompt) - unscored) for prompt in PROMPTS
    ]
    assert not lc.check_golden(HERE / name, StoredModel(1.01))


@pytest.mark.parametrize("release", ["a40ed6b", "e24748a"])
def test_stored_dumps_pair_up_with_new_ones(release, tmp_path):
    result = lc.compare_dumps(HERE / release / "dumps", dump(StoredModel(), tmp_path / "same"), strict=True)
    assert result.passed
    assert [bundle.rel_diff for bundle in result.bundles] == [0, 0]
    assert not lc.compare_dumps(HERE / release / "dumps", dump(StoredModel(2), tmp_path / "faulty"))
