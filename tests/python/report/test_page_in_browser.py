"""The pages in a real Chromium. After each test, no page may have logged or requested anything."""

import copy
import math
import os
import shutil
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch

import logitcheck as lc
from support import pages
from support.live_models import plain_pair
from support.model_like import model_like, noisy, true_kl
from support.pages import ACTUAL, EXPECTED, IDS

pytest_plugins = ["pytester"]

MARKUP = "\"'></script><u>&lt;"


@pytest.fixture(scope="module")
def browser():
    if not (shutil.which("chromium") and find_spec("playwright")):
        stop = pytest.fail if os.environ.get("LOGITCHECK_REQUIRE_BROWSER") else pytest.skip
        stop("the pages are not opened without Chromium and Playwright: apt install chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def opened(browser, tmp_path):
    page, path, noise = browser.new_page(), tmp_path / "page.html", []
    page.on("console", lambda message: noise.append(message.text))
    page.on("pageerror", noise.append)
    page.on("request", lambda request: request.url == path.as_uri() or noise.append(request.url))

    def open_page(html):
        path.write_text(html, encoding="utf-8")
        page.goto(path.as_uri())
        return page

    yield open_page
    page.evaluate("new Promise(requestAnimationFrame)")  # so that late messages have arrived
    page.close()
    assert noise == []


def worded(actual=ACTUAL):
    return lc.compare(actual, EXPECTED, input_ids=IDS, decode=lambda token: f" w{token}")


@pytest.mark.slow
@pytest.mark.parametrize("kind", pages.KINDS, ids=lambda kind: kind.__name__)
def test_every_kind_leads_with_its_verdict_and_keeps_markup_as_text(kind, opened, tmp_path):
    result = kind(tmp_path, MARKUP)
    page = opened(result.to_html())
    lead = page.locator("article > :first-child").inner_text()
    assert lead.startswith(f"✕ FAILED {result.headline.removeprefix('FAILED: ')}")
    assert all(" ".join(cause.message.split()) in lead for cause in result.causes)
    for stop in page.locator("[tabindex]").all():
        stop.focus()
        for key in ("Home", "ArrowRight", "ArrowDown", "End", "ArrowUp"):
            page.keyboard.press(key)
    assert page.locator("u").count() == 0
    assert ("<u>&lt;" in page.locator("main").text_content()) == (kind not in (pages.ids_only, pages.monitor))
    assert page.locator("svg").count() >= (kind is not pages.monitor)


def test_hovering_shows_both_sides_as_float64_has_them(opened):
    page = opened(worded().to_html())
    page.get_by_text("w100", exact=True).first.hover()
    expected, actual = EXPECTED[1, 40].double(), ACTUAL[1, 40].double()
    title, error = page.locator(".card div p").all_inner_texts()
    assert title == 'Position 40 " w100"'
    assert float(error.split()[1].rstrip(",")) == pytest.approx(float(true_kl(expected, actual)), rel=0.05)
    rows = [row.split("\t") for row in page.locator(".card tr").all_inner_texts()[1:]]
    tokens = [int(row[0].strip('" w')) for row in rows]
    assert set(tokens) == {*expected.topk(4).indices.tolist(), *actual.topk(4).indices.tolist()}
    for column, side in enumerate((expected, actual), 1):
        shown = [float(row[column].strip("< %")) / 100 for row in rows]
        assert shown == pytest.approx(side.softmax(-1)[tokens].tolist(), rel=0.05, abs=1e-5)


def test_a_token_that_is_markup_stays_text_in_the_card(opened):
    page = opened(lc.compare(ACTUAL, EXPECTED, input_ids=IDS, decode=lambda _: MARKUP).to_html())
    page.locator(".text span").first.hover()
    assert set(page.locator(".card bdi").all_inner_texts()) == {f'"{MARKUP}"'}


def test_the_keyboard_reaches_every_token_and_the_chart(opened):
    page, kl = opened(worded().to_html()), true_kl(EXPECTED, ACTUAL)

    def after(key):
        page.keyboard.press(key)
        token = page.locator(":focus").inner_text()
        assert f'"{token}"' in page.locator(".card p").first.inner_text()
        return int(token.removeprefix(" w"))

    worst = int(kl.argmax())
    first = worst // 60 * 60
    assert [*map(after, ("Tab", "ArrowLeft", "Home", "ArrowRight"))] == [worst, worst - 1, first, first + 1]
    assert (after("ArrowDown") > first + 5, after("End")) == (True, first + 59)
    assert after("Tab") == 60 - first + kl[1 - first // 60].argmax()
    for key in ("Tab", "Home", "ArrowRight"):
        page.keyboard.press(key)
    assert page.locator(".readout").inner_text().startswith("position 1: largest KL")


def test_the_chart_of_modules_marks_the_faulty_one(opened, tmp_path):
    result = pages.models(tmp_path, "activation")
    page = opened(result.to_html())
    assert page.locator("text.marked").text_content() == result.module == "body.activation"
    marks = page.locator("section.chart").first.locator("rect")
    assert marks.count() == len(result.modules)
    marks.first.hover()
    assert page.locator(".readout").first.inner_text().startswith("table: relative error 0, rounding noise")


class Gain(torch.nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    def forward(self, x):
        return x * self.gain  # </code><u>&lt;


def test_the_faulty_line_follows_the_verdict_with_its_text(opened):
    models = plain_pair()
    for model, gain in zip(models, (1.5, 1.25), strict=True):
        model.body.append(Gain(gain))
    result = lc.check_model(*models, probes="short")
    first = opened(result.to_html()).locator("article > :nth-child(2) .code li").first
    file, line = result.source[0]
    assert first.locator("span").get_attribute("title") == file == __file__
    assert first.locator("span").inner_text() == f"test_page_in_browser.py:{line}"
    assert first.locator("code").inner_text() == "return x * self.gain  # </code><u>&lt;"


def test_an_incomplete_page_lists_what_was_not_seen_and_differs_in_more_than_colour(opened):
    def look(result):
        page = opened(result.to_html())
        pattern = page.locator(".verdict").evaluate("x => getComputedStyle(x).backgroundImage")
        return pattern, page.locator(".verdict .unseen li").all_inner_texts(), page.inner_text("main")

    incomplete = lc.compare(torch.zeros(4, 50), torch.zeros(4, 50))
    pattern, listed, text = look(incomplete)
    assert (pattern != "none", listed) == (True, incomplete.unseen)
    assert text.count(incomplete.unseen[0]) == 1
    assert "PASSED" not in text
    assert look(worded(EXPECTED))[:2] == look(worded())[:2] == ("none", [])


def test_a_step_shows_its_phases_and_the_rank_at_fault(opened):
    def step(model, scale=1, runs_backward=True):
        loss = model(EXPECTED[0, :8]).square().mean()
        if runs_backward:
            (scale * loss).backward()
        return loss

    def check(*steps):
        model = torch.nn.Linear(200, 32)
        return lc.check_step(copy.deepcopy(model), model, *steps)

    def boxes(result):
        rows = opened(result.to_html()).locator(".boxes").all()
        return [row.locator("b").all_inner_texts() for row in rows]

    failed = check(lambda model: step(model, 2), step)
    phases, ranks = boxes(replace(failed, ranks=1000, fault=replace(failed.fault, rank=900)))
    assert phases == ["✓ data", "✓ forward", "✓ loss", "✕ backward", "reduce", "clip", "update"]
    assert (ranks[0], ranks[-1], len(ranks)) == ("rank 0", "✕ rank 900", 65)
    text = opened(failed.to_html()).inner_text("main")
    assert text.count("FAILED") == text.count(failed.fault.finding) == text.count("Phases") == 1
    assert boxes(replace(check(step), ranks=2))[1] == ["✓ rank 0", "✓ rank 1"]
    (phases,) = boxes(replace(check(step, lambda model: step(model, runs_backward=False)), ranks=2))
    assert "✓ backward" not in phases


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("actual", [ACTUAL, EXPECTED], ids=["failed", "passed"])
def test_shades_are_legible_and_differ_in_more_than_colour(opened, scheme, actual):
    def luminance(colour):
        channels = (float(part) / 255 for part in colour[4:-1].split(","))
        linear = (((c + 0.055) / 1.055) ** 2.4 if c > 0.04045 else c / 12.92 for c in channels)
        return sum(c * weight for c, weight in zip(linear, (0.2126, 0.7152, 0.0722), strict=True))

    page = opened(worded(actual).to_html())
    page.emulate_media(color_scheme=scheme)
    styles = page.locator(".legend :is(.s1, .s2, .s3, .s4)").evaluate_all(
        "all => all.map(x => getComputedStyle(x)).map(s => [s.color, s.backgroundColor, s.borderBottomWidth])"
    )
    assert len({bar for *_, bar in styles}) == 4
    for *colours, _ in styles:
        ink, paper = (luminance(colour) + 0.05 for colour in colours)
        assert (paper / ink if scheme == "light" else ink / paper) > 4.5  # WCAG's AA


@pytest.mark.slow
def test_a_million_tokens_show_the_worst_and_say_so(opened):
    expected = model_like(2000, 500, 8)
    actual = noisy(expected, 0.01)
    actual[1234, 77] = expected[1234, 77].neg()
    ids = torch.arange(10**6).view(2000, 500)
    html = lc.compare(actual, expected, top_k=4, input_ids=ids, decode=lambda i: f"<{i}{'🙂' * 30}").to_html()
    assert len(html.encode()) < 5e6
    page = opened(html)
    shown = page.locator(".text span").count()
    assert (
        f"Only the worst are shown: {shown:,} of 1,000,000 tokens"
        in page.locator(".passages b").first.inner_text()
    )
    assert page.locator("h3").first.inner_text().startswith("sequence 1234")
    assert page.locator(".card p").first.inner_text().startswith(f'Position 77 "<{ids[1234, 77]}')


def test_rows_that_are_not_finite_or_only_bounded_are_shown_as_such(opened):
    top = ACTUAL.log_softmax(-1).topk(3)
    page = opened(lc.compare(lc.TopLogprobs(top.indices, top.values), EXPECTED).to_html())
    assert "≤" in page.locator(".card table").inner_text()
    page = opened(worded(torch.full_like(ACTUAL, math.nan)).to_html())
    assert "not finite" in page.locator(".card").inner_text()
    assert page.locator(".text .broken").count() == 120


def test_the_notebook_view_works_in_its_frame(opened, tmp_path):
    page = opened(f"<meta charset=utf-8><h1>Notebook</h1>{pages.compare(tmp_path, MARKUP)._repr_html_()}")
    frame = page.frame_locator("iframe")
    frame.get_by_text("w61", exact=True).first.hover()
    assert frame.locator(".card p").first.inner_text() == 'Position 1 " w61"'
    assert page.locator("h1").evaluate("x => getComputedStyle(x).fontSize") == "32px"


def test_each_failure_of_a_run_has_its_own_card(opened, pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makepyfile(f"""
        import pytest, logitcheck as lc
        from support.pages import *

        @pytest.mark.parametrize("name", [{MARKUP!r}, "second"])
        def test_port(name):
            lc.assert_logits_close(ACTUAL, EXPECTED, decode=lambda _: name)
    """)
    pytester.runpytest_inprocess("-p", "logitcheck.testing.plugin", "--logitcheck-html", "run.html")
    page = opened((pytester.path / "run.html").read_text(encoding="utf-8"))
    for summary in page.locator(".test > summary").all():
        summary.press("Enter")
    cards = [card.locator("bdi").first.inner_text() for card in page.locator(".card").all()]
    assert (cards, page.locator("u").count()) == ([f'"{MARKUP}"', '"second"'], 0)
