"""What goes into a page, and the ways to ask for one."""

import gc
import json
import pickle
import weakref

import pytest
import torch

import logitcheck as lc
from logitcheck.report.blocks import Chart, ChartPoint, Heading, Passages, Text
from logitcheck.report.page.render import page
from logitcheck.runners.models.loading import token_decoder
from support import pages, replies
from support.commands import golden_records, run, write_json_lines
from support.dump_runs import Runs
from support.live_models import plain_pair
from support.model_like import model_like, noisy, true_kl
from support.pages import ACTUAL, EXPECTED, IDS
from support.replies import TOKENIZER, TOKENS
from support.stand_ins import serving

pytest_plugins = ["pytester"]


def texts(result):
    (block,) = (block for block in result.figures() if isinstance(block, Passages))
    return {passage.title.split()[1]: passage.words for passage in block.passages}


def test_nothing_is_decoded_for_a_page_before_it_is_asked_for_and_no_input_is_kept():
    actual, ids, asked = EXPECTED.clone(), IDS.clone(), set()
    result = lc.compare(actual, EXPECTED, input_ids=ids, decode=lambda token: asked.add(token) or "x")
    assert asked == {token.id for position in result.worst for token in position.tokens}
    logits = weakref.ref(actual.untyped_storage())
    del actual
    gc.collect()
    ids.zero_()
    assert logits() is None
    assert [word.id for word in texts(result)["1"]] == IDS[1].tolist()


def test_a_result_with_a_lambda_can_be_pickled_with_its_text(tmp_path):
    result = pages.compare(tmp_path, "name")
    assert pickle.loads(pickle.dumps(result)).to_html() == result.to_html(tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text(encoding="utf-8") == result.to_html()


@pytest.mark.parametrize("length", [20_000, 200_000])
def test_a_long_sequence_keeps_its_onset_and_its_worst(length):
    expected = model_like(length, 8)
    size = torch.linspace(0.5, 2, length).where(torch.arange(length) >= 4096, 0)[:, None]
    actual = noisy(expected, size)
    result = lc.compare(actual, expected, input_ids=torch.arange(length))
    words, kl = texts(result)["0"], true_kl(expected, actual)
    positions = [word.position for word in words]
    assert {4096, int(kl.argmax())} <= set(positions)
    assert [word.id for word in words] == positions == sorted(positions)
    assert [word.error for word in words] == pytest.approx(kl[positions].tolist(), rel=1e-3, abs=1e-7)
    assert [word.tokens[0].id for word in words] == expected[positions].argmax(-1).tolist()
    assert len(pickle.dumps(result)) < 60 * length + 3.5e6


def test_masked_rows_are_context_and_padding_is_left_out():
    ids, mask = IDS.clone(), torch.ones(2, 60, dtype=torch.bool)
    ids[0, 50:], mask[0, 50:], mask[0, :5] = 7, False, False
    words = texts(lc.compare(ACTUAL, EXPECTED, mask=mask, input_ids=ids))["0"]
    assert [(word.id, word.error is None) for word in words] == [(i, i < 5) for i in range(50)]


@pytest.mark.parametrize(
    "form", [torch.Tensor.tolist, torch.Tensor.numpy, list, lambda ids: ids.repeat(1, 2)[:, :61]]
)
def test_input_ids_come_in_any_form(form):
    words = texts(lc.compare(ACTUAL, EXPECTED, input_ids=form(IDS)))["1"]
    assert [word.id for word in words if word.error is not None] == IDS[1].tolist()


@pytest.mark.parametrize("ids", [IDS[0], IDS[:, 1:], IDS.T, IDS.float(), "text", [["a"] * 60] * 2])
def test_input_ids_that_do_not_fit_are_refused(ids):
    with pytest.raises((ValueError, TypeError), match="input_ids"):
        lc.compare(ACTUAL, EXPECTED, input_ids=ids)


def test_every_check_that_knows_its_tokens_shows_them(tmp_path):
    assert [word.id for word in texts(pages.golden(tmp_path, "x"))["1"]] == IDS[1].tolist()
    generation = pages.server(tmp_path, "x")
    words = texts(generation)["1"]
    assert [word.id for word in words] == replies.TOKENS[5:15] + generation.generated[1]
    assert [word.position for word in words if word.error is not None] == list(range(9, 29))
    inputs = [[5, 4, 3, 2] * 5, [9, 8] * 10]
    found = texts(lc.check_model(*plain_pair(), inputs=inputs, probes="inputs"))
    assert [[word.id for word in found[sequence]] for sequence in "01"] == inputs
    failed = pages.models(tmp_path, "activation")
    assert [word.error for word in texts(failed)["0"]] == pytest.approx(failed.logits.kl[0].tolist())
    assert "Probe: short sequence." in failed.to_html()


def test_a_sentencepiece_token_keeps_its_space():
    class Tokenizer:
        convert_ids_to_tokens = ("\u2581the", "re").__getitem__

        def decode(self, ids):
            return ("the", "re")[ids[0]]

    assert [*map(token_decoder(Tokenizer()), (0, 1))] == [" the", "re"]


def test_any_number_of_blocks_and_points_make_a_small_page():
    points = [ChartPoint(f"tensor {i}", i, 1.0 if i == 77_777 else 1e-6) for i in range(100_000)]
    report = lc.compare(ACTUAL, EXPECTED).as_report([Heading("All"), Text("\ud800" * 9999)] * 10_000)
    html = page(report._replace(figures=[Chart("Errors", "order", {"value": "error"}, points, {})]))
    assert len(html.encode()) < 1e6
    assert "tensor 77777: error 1" in html
    assert "The page ends here" in html


@pytest.fixture(params=["compare", "golden", "dumps", "models", "server", "rank"])
def command(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save({"a": ACTUAL, "e": EXPECTED, "input_ids": IDS + 9000}, "x.pt")
    records = golden_records()
    write_json_lines(tmp_path / "e.jsonl", records)
    write_json_lines(tmp_path / "a.jsonl", [one | {"logits": 2 * one["logits"]} for one in records])
    Runs(tmp_path).both("hidden", EXPECTED, ACTUAL)
    (tmp_path / "prompts.json").write_text(json.dumps([TOKENIZER.decode(TOKENS)]))
    (tmp_path / "paged.py").write_text("from support.live_models import Plain")
    with serving("sglang") as stand_in:
        yield {
            "compare": ("compare x.pt:a x.pt:e --input-ids x.pt", ">9061<"),
            "golden": ("golden --golden-logits-path e.jsonl --actual a.jsonl", "prompt 2"),
            "dumps": ("dumps --baseline-path baseline --target-path target", "hidden: rel_diff"),
            "models": ("models paged.py:Plain --probes causal --json", "body.1: relative error"),
            "server": (
                f"server {stand_in.url} --max-tokens 4 --api sglang --prompts prompts.json",
                "noisiest run",
            ),
            "rank": ("rank a.jsonl --reference e.jsonl", "95% interval"),
        }[request.param]


def test_every_command_writes_a_page_and_prints_the_same(command, tmp_path):
    arguments, mark = command[0].split(), command[1]
    plain, paged = run(*arguments), run(*arguments, "--html", "new/page.html")
    assert paged.status == plain.status < 2, paged.err
    html = (tmp_path / "new" / "page.html").read_text(encoding="utf-8")
    assert mark in html
    assert ("✕ FAILED" in html) == (paged.status == 1)
    assert "does not end in .html" in run(*arguments, "--html", "e.jsonl").refusal


def test_a_page_does_not_replace_an_input(tmp_path):
    (text := tmp_path / "book.html").write_text("words")
    assert "also an input" in run("rank", "a", "--reference", "b", "--text", text, "--html", text).refusal


TESTS = """
import pytest, torch, logitcheck as lc

X = torch.linspace(0, 9, 600).view(6, 100)

def check(name, **options):
    return lc.compare(2 * X, X, sequence_names=[name], **options)

def test_helper():
    lc.assert_logits_close(2 * X, X, sequence_names=["in_helper"])

def test_bare_assert():
    assert check("in_assert").passed

def test_fail():
    result = check("in_fail")
    pytest.fail(str(result))

def test_something_else():
    expected_to_fail = check("innocent")
    assert not expected_to_fail
    raise KeyError("<unrelated>")

def test_bad_decode():
    assert check("undecodable", input_ids=range(-1, 5), decode=lambda token: str(1 / (token - 2)))

@pytest.mark.xfail
def test_known():
    assert check("excused")

def test_passes():
    assert lc.compare(X, X)
"""


@pytest.mark.parametrize("workers", [0, 1])
def test_pytest_writes_one_page_for_a_run(pytester, monkeypatch, workers):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makepyfile(test_it=TESTS)
    options = ["-p", "logitcheck.testing.plugin", "--logitcheck-html"]
    parallel = ["-p", pytest.importorskip("xdist.plugin").__name__, "-n", workers] if workers else []
    outcome = pytester.runpytest_inprocess(*options, "out/run.html", "--junitxml", "j.xml", *parallel)
    outcome.assert_outcomes(failed=5, xfailed=1, passed=1)
    outcome.stdout.fnmatch_lines(["logitcheck's page: *run.html"])
    html = (pytester.path / "out" / "run.html").read_text(encoding="utf-8")
    assert html.count("<article") == 3
    assert all(words in html for words in ("5 failures in 7 tests", "in_helper", "in_assert", "in_fail"))
    assert all(words in html for words in ("&lt;unrelated&gt;", "no report: division by zero"))
    assert "<article" not in (pytester.path / "j.xml").read_text()

    pytester.runpytest_inprocess(*options, "out/run.html", "-k", "passes")
    assert "0 failures in 1 test" in (pytester.path / "out" / "run.html").read_text(encoding="utf-8")
    assert pytester.runpytest_inprocess(*options, "test_it.py").ret == pytest.ExitCode.USAGE_ERROR
