"""The manual's code runs, its command lines parse, and its links lead somewhere.

Each `python` block runs alone, with the names that the pages take as given. A `py` block is only shown.
A page's opening program needs a real model, so it is only read here: `manual_check.py` runs it.
"""

import ast
import copy
import inspect
import re
import shlex
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist

import logitcheck as lc
from logitcheck.cli import _build_parser, _with_dashes
from support import replies
from support.manual import PAGES, QUESTIONS, ROOT, blocks, opening, shows
from support.model_like import model_like, noisy
from support.stand_ins import serving

VOCABULARY = 300


def pages_with(*languages):
    chosen = [page for page in PAGES if any(blocks(page, language) for language in languages)]
    if "python" in languages:
        chosen.remove(ROOT / "docs/tutorial.md")  # test_tutorial.py runs it on the real model
    return pytest.mark.parametrize("page", chosen, ids=lambda page: page.name)


class TinyModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding.from_pretrained(model_like(VOCABULARY, VOCABULARY))

    def forward(self, ids):
        return SimpleNamespace(logits=self.embedding(ids))

    def apply(self, params, ids):  # as Flax has it
        return self(torch.as_tensor(ids)).logits


class Tokenizer:
    def __len__(self):
        return VOCABULARY - 4

    def encode(self, text):
        return list(text.encode()[:40])

    def decode(self, token):
        return str(token)


def names_that_the_pages_take_as_given():
    torch.manual_seed(0)
    ids = torch.randint(VOCABULARY - 4, (2, 24))
    reference = TinyModel()
    logits = reference(ids).logits
    logprobs = lc.logprobs(logits, ids)
    wide = model_like(2, 24, 151936)
    return {
        **dict.fromkeys(("ids", "input_ids", "labels", "targets", "next_tokens"), ids),
        **dict.fromkeys(("attention_mask", "response_mask", "advantages"), torch.ones(2, 24)),
        **dict.fromkeys(("logits", "other_logits", "decode_logits", "reference_logits"), logits),
        "reference_fp32": logits,
        "reference_bf16": logits.bfloat16(),
        "port_bf16": logits.bfloat16(),
        **dict.fromkeys(("tp_group", "data_parallel_group"), dist.group.WORLD),
        "lc": lc,
        "torch": torch,
        "np": np,
        "jnp": torch,
        "params": None,
        "reference": reference,
        "port": copy.deepcopy(reference),
        "patched": copy.deepcopy(reference),
        "model": reference,
        "local_logits": wide,
        "local_reference": noisy(wide, 0.01),
        "tokenizer": Tokenizer(),
        "hidden": torch.randn(2, 24, 4),
        "lm_head": torch.nn.Linear(4, VOCABULARY),
        "kept_ids": ids[..., None],
        "trainer_logprobs": logprobs,
        "rollout_logprobs": noisy(logprobs, 0.01),
        "micro_batches": [0, 1],
        "logger": SimpleNamespace(log=print),
        "config": SimpleNamespace(max_target_length=32),
        "run_model": lambda padded: reference(torch.as_tensor(padded)[None]).logits,
    }


@pytest.fixture
def served():
    model, tokens = TinyModel(), replies.TOKENS

    def forward(ids):
        return model(torch.tensor(ids)).logits

    with serving("sglang", forward) as stand_in:
        response = replies.sglang(replies.Run(tokens, 0, 20, forward))
        yield {
            "url": stand_in.url,
            "server": lc.Server(stand_in.url),
            "token_ids": tokens,
            "response": response,
        }


@pages_with("python")
@pytest.mark.usefixtures("one_rank")
def test_the_code_runs(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    given = names_that_the_pages_take_as_given()
    if page.name == "servers.md":
        given |= request.getfixturevalue("served")
    for code in blocks(page, "python")[1 if opening(page) else 0 :]:
        names = dict(given)
        exec(compile(code, page.name, "exec"), names)
        for name in re.findall(r"^def (\w+)", code, re.MULTILINE):
            parameters = inspect.signature(names[name]).parameters
            if name == "forward":
                assert names[name]([1, 2, 3]).shape[-2:] == (3, VOCABULARY)
            elif "logit_golden" in parameters:
                golden = request.getfixturevalue("logit_golden")
                monkeypatch.setattr(golden, "_folder", tmp_path)
                monkeypatch.setattr(golden, "_update", True)
                names[name](golden)
            elif all(one.default is not one.empty for one in parameters.values()):
                names[name]()


def read_without_running(program):
    """Raises if `program` uses a name, a module's attribute or a keyword of ours that does not exist."""
    tree, imported = ast.parse(program), {}
    linter = [sys.executable, "-m", "ruff", "check", "--isolated", "--select", "F821", "-"]
    undefined = subprocess.run(linter, input=program, capture_output=True, text=True)
    if undefined.returncode != 0:
        raise NameError(undefined.stdout + undefined.stderr)
    for statement in tree.body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            exec(ast.unparse(statement), imported)

    def value_of(node):
        if isinstance(node, ast.Attribute) and inspect.ismodule(owner := value_of(node.value)):
            return getattr(owner, node.attr)
        return imported.get(node.id) if isinstance(node, ast.Name) else None

    for node in ast.walk(tree):
        function = value_of(node.func if isinstance(node, ast.Call) else node)
        if isinstance(node, ast.Call) and str(getattr(function, "__module__", "")).startswith("logitcheck"):
            keywords = {each.arg: None for each in node.keywords if each.arg}
            inspect.signature(function).bind_partial(*node.args, **keywords)


def test_each_question_opens_with_a_program_and_its_report():
    assert [name for name in QUESTIONS if not opening(ROOT / "docs" / f"{name}.md")] == []


@pytest.mark.parametrize("page", [page for page in PAGES if opening(page)], ids=lambda page: page.name)
def test_the_opening_program_uses_names_that_exist(page):
    read_without_running(opening(page).program)


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("lc.entropy(", SyntaxError),
        ("lc.entropy(logits)", NameError),
        ("lc.entropies(1)", AttributeError),
        ("lc.entropy(1, base=2)", TypeError),
        ("from logitcheck import entropies", ImportError),
    ],
)
def test_reading_finds_a_broken_program(line, error):
    with pytest.raises(error):
        read_without_running(f"import logitcheck as lc\n{line}\n")


@pytest.mark.parametrize(
    ("report", "same"),
    [
        ("FAILED: layers.3 is 20x off\n  at port.py:8\nKL 0.5", True),
        ("FAILED: layers.3 is\n20x off\n...\nKL 0.5", True),
        ("...\nat port.py:8\n...", True),
        ("PASSED: layers.3 is 20x off\n...", False),
        ("FAILED: layers.4 is 20x off\n...", False),
        ("FAILED: layers.3 is 20x off\n  at other.py:8\n...", False),
        ("FAILED: layers.3 is 20x off\nKL 0.5", False),
        ("FAILED: layers.3 is 20x off", False),
    ],
)
def test_a_shown_report_may_differ_only_in_figures_and_folders(report, same):
    assert shows(report, "FAILED: layers.3 is 1,204.5x off\n  at /work/port.py:12\nKL 3.1e-04\n") == same


@pages_with("sh", "console")
def test_the_command_lines_parse(page):
    text = "".join(blocks(page, "sh") + blocks(page, "console"))
    for line in re.findall(r"^(?:\$ )?logitcheck (.*)", text, re.MULTILINE):
        assert _build_parser().parse_args(_with_dashes(shlex.split(line, comments=True))).run
    for target in re.findall(r"^make ([\w-]+)", text, re.MULTILINE):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)# ]*)#?([^) ]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor and "<!--" not in target.read_text():  # `make docs` checks those of a generated page
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
