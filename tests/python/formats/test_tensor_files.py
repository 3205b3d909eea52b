import argparse
import gzip
import io
import json
import math
import pickle
from contextlib import ExitStack
from itertools import product

import numpy as np
import pytest
import torch
from safetensors.torch import save, save_file

from logitcheck.errors import InputError
from logitcheck.formats import stored_tensor
from logitcheck.formats.arrays import narrow
from logitcheck.formats.locations import locate
from logitcheck.formats.safe_pickle import load_pickles
from logitcheck.formats.stored_tensor import open_tensor
from logitcheck.formats.streams import mappable_path
from logitcheck.formats.torch_file import UnsafeFileError, load_torch_file
from support.model_like import peaked_logits

LOGITS = peaked_logits(2, 5, 12).bfloat16().float()
ARRAY = LOGITS.numpy()


def unaligned_safetensors(file):
    header = json.dumps({"x": {"dtype": "F32", "shape": LOGITS.shape, "data_offsets": [0, LOGITS.nbytes]}})
    header += " " * ((1 - len(header)) % 4)
    file.write(len(header).to_bytes(8, "little") + header.encode() + ARRAY.tobytes())


WRITERS = {
    "safetensors": lambda file: file.write(save({"x": LOGITS})),
    "safetensors bfloat16 among others": lambda file: file.write(
        save({"ids": torch.arange(3), "logits": LOGITS.bfloat16()})
    ),
    "safetensors unaligned": unaligned_safetensors,
    "safetensors gzipped": lambda file: file.write(gzip.compress(save({"x": LOGITS}))),
    "pt": lambda file: torch.save(LOGITS, file),
    "pt with gradient": lambda file: torch.save(torch.nn.Parameter(LOGITS), file),
    "pt nested": lambda file: torch.save({"step": 3, "outputs": [{"x": LOGITS}]}, file),
    "pt of a slice": lambda file: torch.save(torch.cat([-LOGITS, LOGITS], dim=1)[:, 5:], file),
    "pt transposed": lambda file: torch.save(LOGITS.transpose(0, 1).contiguous().transpose(0, 1), file),
    "pt of NumPy": lambda file: torch.save({"logits": ARRAY, "loss": np.float32(1)}, file),
    "npy": lambda file: np.save(file, ARRAY),
    "npy Fortran float64": lambda file: np.save(file, np.asfortranarray(ARRAY, np.float64)),
    "npy big-endian": lambda file: np.save(file, ARRAY.astype(">f4")),
    "npy bfloat16 from JAX": lambda file: np.save(
        file, LOGITS.bfloat16().view(torch.int16).numpy().view("V2")
    ),
    "npz": lambda file: np.savez(file, other=np.arange(3), logits=ARRAY),
    "npz compressed": lambda file: np.savez_compressed(file, ARRAY),
}


@pytest.fixture
def opened(tmp_path):
    with ExitStack() as cleanup:

        def write_and_open(write, key=None, length=None):
            path = tmp_path / "LOGITS.BIN"
            with path.open("wb") as file:
                write(file)
                file.truncate(length and int(file.tell() * length))
            return open_tensor(mappable_path(path, cleanup), path.name, key, ["logits"], cleanup)

        yield write_and_open


@pytest.mark.parametrize("form", WRITERS)
def test_every_window_of_every_format(opened, monkeypatch, form):
    monkeypatch.setattr(stored_tensor, "_BAND_BYTES", 400)
    stored = opened(WRITERS[form])
    assert stored.shape == LOGITS.shape
    for start, stop in [(0, 10), (3, 8), (9, 10)]:
        window = stored.rows(start, stop)
        assert window.data_ptr() % window.element_size() == 0
        assert not window.requires_grad
        assert torch.equal(window.float(), LOGITS.view(10, 12)[start:stop])


@pytest.mark.parametrize("form", WRITERS)
@pytest.mark.parametrize("length", [0.05, 0.5, 0.97])
def test_a_truncated_file_is_refused(opened, form, length):
    with pytest.raises(InputError, match=r"LOGITS\.BIN: .*truncated"):
        opened(WRITERS[form], length=length)


def test_keys(opened):
    def write(file):
        torch.save({"a": {"b": LOGITS}, "c": [-LOGITS]}, file)

    assert torch.equal(opened(write, "c.0").whole(), -LOGITS)
    with pytest.raises(InputError, match=r"FILE:KEY; the file holds 'a\.b', 'c\.0'"):
        opened(write)
    with pytest.raises(InputError, match="no tensor 'logits'"):
        opened(write, "logits")


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda file: None, "empty"),
        (lambda file: file.write(b"1,2,3\n"), r"not a \.safetensors"),
        (lambda file: torch.save({"loss": 1.0}, file), "no tensor"),
        (lambda file: torch.save(torch.zeros(0, 5), file), "nothing to compare"),
        (lambda file: np.save(file, np.zeros((0, 5))), "nothing to compare"),
        (lambda file: torch.save(LOGITS.to_sparse(), file), "dense"),
        (lambda file: pickle.dump(ARRAY, file), "a plain pickle"),
        (lambda file: np.save(file, {"logits": ARRAY}), "would run code"),
        (lambda file: torch.save(argparse.Namespace(logits=LOGITS), file), r"would run code \(argparse"),
        (lambda file: torch.save(np.array([{}]), file), "would run code"),
    ],
)
def test_refusals(opened, write, cause):
    with pytest.raises(InputError, match=cause):
        opened(write)


def test_only_trust_lets_a_torch_file_run_code(tmp_path):
    torch.save(argparse.Namespace(step=3), tmp_path / "x.pt")
    with pytest.raises(UnsafeFileError):
        load_torch_file(tmp_path / "x.pt")
    assert load_torch_file(tmp_path / "x.pt", trust_pickle=True).step == 3


def test_narrowing_keeps_a_float64_mask_finite():
    row = torch.tensor([1.0, torch.finfo(torch.float64).min, -math.inf], dtype=torch.float64)
    assert narrow(row).tolist() == [1.0, torch.finfo(torch.float32).min, -math.inf]


@pytest.mark.parametrize("row", [[0.0, 1e39], [-1e39, -2e39]])
def test_narrowing_refuses_to_change_the_distribution(row):
    with pytest.raises(InputError, match="does not fit in float32"):
        narrow(torch.tensor(row, dtype=torch.float64))


def test_locations(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("rank2.pt", "rank10.pt", "odd,name:[1].pt"):
        save_file({}, name)
    assert locate("rank*.pt:a:b") == [("rank2.pt", "a:b"), ("rank10.pt", "a:b")]
    assert locate("rank10.pt:x,rank2.pt", "y") == [("rank10.pt", "x"), ("rank2.pt", "y")]
    assert locate("odd,name:[1].pt") == [("odd,name:[1].pt", None)]
    assert locate("odd,name:[1].pt:x") == [("odd,name:[1].pt", "x")]
    with pytest.raises(InputError, match=r"^rank3\.pt: No such file"):
        locate("rank2.pt,rank3.pt")


@pytest.mark.parametrize("form", ["pt", "npz", "npz compressed"])
def test_a_zip_with_any_field_of_its_directory_damaged_is_read_or_refused(opened, form):
    written = io.BytesIO()
    WRITERS[form](written)
    data, refusals = written.getvalue(), 0
    entry = data.rindex(b"PK\x01\x02") if form != "pt" else data.index(b"PK\x01\x02")
    for place, byte in product([*range(4, 30), *range(entry + 4, entry + 52)], [1, 12, 14, 0xFF]):
        damaged = data[:place] + bytes([byte]) + data[place + 1 :]
        try:
            assert opened(lambda file, damaged=damaged: file.write(damaged)).whole().numel()
        except InputError:
            refusals += 1
    assert refusals > 20


def test_too_many_axes_are_refused(opened):
    header = json.dumps({"x": {"dtype": "F32", "shape": [1] * 72, "data_offsets": [0, 4]}}).encode()
    with pytest.raises(InputError, match="72 axes"):
        opened(lambda file: file.write(len(header).to_bytes(8, "little") + header + bytes(4)))
    with pytest.raises(InputError, match="72 axes"):
        opened(lambda file: torch.save(torch.zeros([1] * 72), file))


def test_float8_in_safetensors(opened):
    rounded = LOGITS.to(torch.float8_e4m3fn)
    assert torch.equal(opened(lambda file: file.write(save({"x": rounded}))).whole().float(), rounded.float())


@pytest.mark.parametrize("kind", ["lists", "dicts", "tensors", "a circle"])
def test_containers_that_repeat_one_another_are_refused(opened, kind):
    value = [LOGITS] if kind == "tensors" else [0]
    for _ in range(2 if kind == "tensors" else 4):
        value = dict.fromkeys(range(300), value) if kind == "dicts" else [value] * 300
    if kind == "a circle":
        value = []
        value.append(value)
    with pytest.raises(InputError, match="its containers"):
        opened(lambda file: torch.save(value, file))
    if kind != "tensors":
        with pytest.raises(InputError, match="its containers"):
            next(load_pickles(io.BufferedReader(io.BytesIO(pickle.dumps(value)))))
