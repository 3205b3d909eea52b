import gzip
import json
import math
import os
import pickle
import tracemalloc

import numpy as np
import pytest
import torch

from logitcheck.errors import InputError
from logitcheck.formats import json_stream
from logitcheck.formats.golden import read_golden
from logitcheck.formats.golden_jsonl import write_jsonl_records
from support.commands import golden_records, json_lines
from support.model_like import peaked_logits

RECORDS = golden_records((2, 3), width=4)
RECORDS[0]["logits"][0, :3] = torch.tensor([math.nan, -math.inf, math.inf])
TEXT = json_lines(RECORDS)
PLAIN = [json.loads(line) for line in TEXT.splitlines()]
ARRAYS = [
    {**record, "logits": record["logits"].numpy(), "tokens": np.array(record["tokens"])} for record in RECORDS
]


def changed(records, **changes):
    return [
        {**record, **{key: change(record.get(key)) for key, change in changes.items()}} for record in records
    ]


def read(tmp_path, content, name="golden.jsonl", **options):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return list(read_golden(tmp_path / name, **options))


def assert_same(found, records=RECORDS):
    assert [(record.prompt, record.tokens) for record in found] == [
        (r["prompt"], r["tokens"]) for r in records
    ]
    for record, original in zip(found, records, strict=True):
        torch.testing.assert_close(record.logits, original["logits"], rtol=0, atol=0, equal_nan=True)


SAVED_FORMS = {
    "clean": TEXT,
    "byte-order mark": TEXT.encode("utf-8-sig"),
    "joined with cat": b"".join(line.encode("utf-8-sig") for line in TEXT.splitlines(keepends=True)),
    "UTF-16": TEXT.encode("utf-16"),
    "CRLF and blank lines": "\r\n" + TEXT.replace("\n", "\r\n \r\n"),
    "no last newline": TEXT.rstrip(),
    "array": json.dumps(PLAIN),
    "indented array": json.dumps(PLAIN, indent=4, sort_keys=True),
    "gzip": gzip.compress(TEXT.encode()),
    "extra keys": json_lines(
        changed(RECORDS, pixel_values=lambda _: [[[0.5], [1]], []], meta=lambda _: {"logits": "]"})
    ),
    "batch axis": json_lines(changed(RECORDS, logits=lambda x: x[None], tokens=lambda x: [x])),
    "non-finite as strings": TEXT.replace("NaN", '"NaN"').replace("-Infinity", '"-Infinity"'),
    **{f"pickle {protocol}": pickle.dumps(ARRAYS, protocol) for protocol in (2, 4, 5)},
    "pickle from NumPy 1": pickle.dumps(ARRAYS, 2).replace(b"numpy._core", b"numpy.core"),
    "pickled lists": pickle.dumps(PLAIN),
    "pickled rows and scalars": pickle.dumps(changed(ARRAYS, logits=list, tokens=list)),
    "a pickle for each record": b"".join(map(pickle.dumps, ARRAYS)),
    "gzipped pickle": gzip.compress(pickle.dumps(ARRAYS)),
    **{
        f"big-endian Fortran float64 pickle {protocol}": pickle.dumps(
            changed(ARRAYS, logits=lambda x: np.asfortranarray(x[None], ">f8")), protocol
        )
        for protocol in (4, 5)
    },
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_files_as_people_save_them(tmp_path, form):
    assert_same(read(tmp_path, SAVED_FORMS[form], "GOLDEN.JSON"))


@pytest.mark.parametrize("block", [1, 2, 3, 7, 19, 64])
def test_the_result_does_not_depend_on_where_the_text_is_cut(tmp_path, monkeypatch, block):
    monkeypatch.setattr(json_stream, "_BLOCK_CHARS", block)
    for form in ("clean", "indented array", "extra keys"):
        assert_same(read(tmp_path, SAVED_FORMS[form]))


@pytest.mark.parametrize("form", ["array", "gzip", "pickle 4"])
def test_a_file_cut_anywhere_is_refused(tmp_path, form):
    content = SAVED_FORMS[form]
    for length in range(2, len(content)):
        with pytest.raises(InputError, match=r"golden\.jsonl: .*truncated"):
            read(tmp_path, content[:length])


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ('{"tokens": [1, 2], "logits": [[1, 2], [3]]}', "ragged: row 1 has 1 values"),
        ('{"tokens": [1, 2], "logits": [[1, 2]]}', "2 tokens but the logits have shape"),
        ('{"tokens": [], "logits": []}', "list of rows"),
        ('{"tokens": [1], "logits": [[]]}', "empty"),
        ('{"tokens": [1], "logits": [[1, null]]}', "null"),
        ('{"tokens": [1], "logits": [[1, true]]}', "bool"),
        ('{"tokens": [1], "logits": [[1, "x"]]}', "not a number"),
        ('{"tokens": [1], "logits": [[1, 1e300]]}', "does not fit in float32"),
        ('{"tokens": [1], "logits": [[[1, 2]], [[1, 2]]]}', "batch of more than one"),
        ('{"tokens": [1.5], "logits": [[1, 2]]}', "1.5, which is not a token id"),
        ('{"logits": [[1, 2]]}', 'no "tokens"'),
        ('{"tokens": [1], "logprobs": [[1, 2]]}', 'no "logits"'),
        ('{"tokens": [1], "logits": [[1, 2]], "logits": [[3, 4]]}', "twice"),
        ("{'tokens': [1]}", "double quotes"),
        ('{"tokens": [1], "logits": [[1, nan]]}', "found 'nan"),
        ('{"tokens": [1], "logits": [[1, 2', "truncated"),
        ('{"x": ' + "[" * 5000 + "]", "nested too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_record_is_named_with_its_cause(tmp_path, second, cause):
    with pytest.raises(InputError, match=rf"golden\.jsonl: record 1 \(line 3\): .*{cause}"):
        read(tmp_path, f"{TEXT.splitlines()[0]}\n\n{second}")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"\n \n", "no records"),
        (b"[]", "no records"),
        (pickle.dumps([]), "no records"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\x93NUMPY", "logitcheck compare"),
    ],
)
def test_a_file_without_records_is_refused(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, content)


def test_a_pickle_cannot_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(InputError, match=r"would run code \(\w+\.mkdir\)"):
        read(tmp_path, pickle.dumps(changed(ARRAYS, extra=lambda _: MakesAFolder())))
    assert not (tmp_path / "made").exists()


def test_an_object_array_is_never_built(tmp_path):
    objects = np.array([[1.0, None]], dtype=object)
    assert_same(read(tmp_path, pickle.dumps(changed(ARRAYS, extra=lambda _: objects))))
    with pytest.raises(InputError, match="list of rows"):
        read(tmp_path, pickle.dumps([{"tokens": [1], "logits": objects}]))


def test_an_oversized_record_is_refused_at_its_first_row(tmp_path):
    start = json.dumps({"tokens": [0] * 2**16, "logits": [[0] * (2**15 + 1)]})[:-2]
    with pytest.raises(InputError, match="exceed the limit of 2,147,483,648"):
        read(tmp_path, start + ", and this is never read")


def test_an_endless_row_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(json_stream, "MAX_PIECE_CHARS", 2**20)
    with pytest.raises(InputError, match="longer than the limit"):
        read(tmp_path, '{"logits": [[' + "0," * 2**21)


def test_live_mode_output_holds_both_sides(tmp_path):
    content = '[{"mt_logits": [[1, 2]], "hf_logits": [[3, 4]]}]'
    assert read(tmp_path, content)[0].logits.tolist() == [[3, 4]]
    assert read(tmp_path, content, as_candidate=True)[0].logits.tolist() == [[1, 2]]


def test_a_dtype_label_is_believed_only_if_the_values_fit(tmp_path):
    records = [{"tokens": [0], "dtype": "bfloat16", "logits": [[value, math.nan]]} for value in (1.5, 1.001)]
    assert [record.logits.dtype for record in read(tmp_path, json_lines(records))] == [
        torch.bfloat16,
        torch.float32,
    ]


@pytest.mark.parametrize("name", ["golden.jsonl", "golden.jsonl.gz"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_written_logits_come_back_exactly_and_any_parser_reads_them(tmp_path, name, dtype):
    extremes = torch.tensor([torch.finfo(dtype).min, torch.finfo(dtype).tiny, math.nan, -math.inf, math.inf])
    logits = torch.cat([peaked_logits(3, 500), extremes.expand(3, -1)], dim=1).to(dtype)
    record = {"prompt": 'nan "inf"\n', "tokens": [4, 5, 6], "logits": logits}
    write_jsonl_records(tmp_path / name, [tuple(record.values())] * 2)
    assert_same(list(read_golden(tmp_path / name)), [record] * 2)
    with (gzip.open if name.endswith(".gz") else open)(tmp_path / name, "rt") as file:
        parsed = [json.loads(line) for line in file]
    np.testing.assert_array_equal(np.asarray(parsed[1]["logits"], np.float32), logits.float().numpy())


@pytest.mark.parametrize("layout", ["{0}\n", "[{0}]"], ids=["lines", "one array"])
def test_memory_follows_the_record_and_not_the_file(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(json_stream, "_BLOCK_CHARS", 2**12)
    line = json_lines(golden_records([100], width=250)).strip()
    (tmp_path / "golden.jsonl").write_text(layout.format(("," if "[" in layout else "\n").join([line] * 12)))
    tracemalloc.start()
    try:
        shapes = [record.logits.shape for record in read_golden(tmp_path / "golden.jsonl")]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert shapes == [(100, 250)] * 12
    assert peak < len(line)
