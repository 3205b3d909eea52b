import gzip

import pytest

from logitcheck.errors import InputError
from logitcheck.formats import prompts
from logitcheck.formats.prompts import read_prompts

TEXT = 'Où est le café?\n[1, 2] is a "list"\n'
PROMPTS = ["Où est le café?", '[1, 2] is a "list"']


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.rstrip().encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.encode("utf-32"),
        TEXT.encode("utf-16-le"),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("\n", " \n\n \n").encode(),
        gzip.compress(TEXT.encode()),
    ],
)
def test_text_as_people_save_it(tmp_path, content):
    (tmp_path / "prompts.txt").write_bytes(content)
    assert read_prompts(tmp_path / "prompts.txt") == PROMPTS


@pytest.mark.parametrize(
    ("name", "text"),
    [("p.json", '[" a\\nb ", "c"]'), ("P.JSONL", '{"prompt": " a\\nb ", "id": 1}\n\n"c"')],
)
def test_json_keeps_prompts_exactly(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read_prompts(tmp_path / name) == [" a\nb ", "c"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("p.txt", b"", "empty"),
        ("p.txt", b" \n\n", "no prompts"),
        ("p.txt", "fine\ncafé\n".encode("latin1"), r"not UTF-8 text near .*caf\\xe9"),
        ("p.txt", "cut".encode("utf-16")[:-1], "not UTF-8 text"),
        ("p.txt", b"fine\nbin\0ary", "line 2 has a NUL"),
        ("p.jsonl", b'"fine"\n{"question": "x"}', 'line 2: .*"prompt"'),
        ("p.json", b'["one", "tw', "truncated"),
        ("p.json", rb'["one", "a \"long\" text, which is cut far from its start', "truncated"),
        ("p.jsonl", b'{"prompt": "one" "a comma is missing": 1}', "expected valid JSON"),
        ("p.txt", b"x" * 101, "limit of 100"),
    ],
)
def test_refusals_name_the_file_and_the_cause(tmp_path, monkeypatch, name, content, cause):
    monkeypatch.setattr(prompts, "MAX_PROMPT_FILE_CHARS", 100)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}: .*{cause}"):
        read_prompts(tmp_path / name)
