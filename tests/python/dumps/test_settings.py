"""A comparison neither depends on the process's settings nor changes them."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from support.dump_runs import packed_zigzag, said
from support.model_like import model_like, noise, noisy


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_the_default_dtype_and_device_change_nothing(runs, dtype):
    x, logits = 30 + noise(16, 32), model_like(16, 200)
    runs.both("input_ids", list(range(16)))
    runs.both("seq_lens", [8, 8])
    runs.baseline.dump("h", x, "t h")
    runs.target.spread("h", packed_zigzag(noisy(x, 0.3), [8, 8], 2), "t[cp:zigzag] h", "cp")
    runs.both("router", x - 30, x.flip(1) - 30, "t e")
    runs.both("head", logits, logits / 1.2, "t v")
    expected = runs.compare(token_aligner="smart").records()
    torch.set_default_dtype(dtype)
    try:
        with torch.device("meta"):
            found = runs.compare(token_aligner="smart").records()
    finally:
        torch.set_default_dtype(torch.float32)
    assert [record.get("errors") for record in found] == [record.get("errors") for record in expected]
    assert found == expected


def test_four_threads_lose_nothing_and_leave_nothing_changed(runs, tmp_path):
    for index in range(12):
        runs.both(f"層{index}", noise(8, 8).numpy(), dims="t h", meta={"layer": np.int64(index)})
    drawn = {"visualize_per_token": tmp_path / "tokens.png"} if find_spec("matplotlib") else {}
    runs.compare(**drawn)  # imports may add filters of their own
    before = list(warnings.filters), set(torch.serialization.get_safe_globals())
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda turn: runs.compare(**drawn if turn < 2 else {}), range(12)))
    assert [result.summary["passed"] for result in results] == [12] * 12
    assert (list(warnings.filters), set(torch.serialization.get_safe_globals())) == before


@pytest.mark.parametrize("where", ["value", "meta"])
def test_a_file_of_repeated_lists_is_refused(runs, where):
    bomb = [[[[0] * 300] * 300] * 300] * 300
    runs.both("x", bomb if where == "value" else noise(4), meta={"dims": bomb} if where == "meta" else {})
    assert "its containers repeat one another" in said(runs.only())
